"""Kernels, libraries and graphs on memory that lies in RAM."""

import itertools
import re
import subprocess
import sys
import tempfile
import threading

import pytest
import torch
import torch._inductor.config
from torch import distributed, nn
from torch.nn import functional

import mmgp
from isolation import in_child
from mmgp import allocator, mapped, pinned, runtime
from second_process import held_bytes_are, hold, other_process, write
from tensors import MIB, empty, filled, holds, pinned_by_mmgp, shuffle_memory


def atomics(x):
    places = torch.arange(x.numel(), device="cuda") % 7
    counts = torch.zeros(7, dtype=torch.int64, device="cuda").index_add_(0, places, places)
    sums = [torch.zeros(7, dtype=kind, device="cuda") for kind in (torch.float32, torch.bfloat16, torch.float64)]
    return [counts, *(each.index_add_(0, places[:700], torch.ones(700, device="cuda").to(each)) for each in sums)]


def product_and_attention(x):
    """On Hopper and later, both load through TMA."""
    heads = x.view(1, 16, -1, 128)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.CUDNN_ATTENTION):
        return [x @ x.T, functional.scaled_dot_product_attention(heads, heads, heads)]


def convolution(x):
    return [functional.conv2d(x.view(1, 64, -1, 256), x.flatten()[: 64 * 64 * 9].view(64, 64, 3, 3))]


def triton(x):
    return [torch.compile(lambda x: (x.float().sin() * 2).amax(0))(x)]


def nccl(x):
    distributed.init_process_group("nccl", f"file://{tempfile.mktemp()}", rank=0, world_size=1)
    x = x.half()
    gathered = torch.empty_like(x)
    distributed.all_gather_into_tensor(gathered, x)
    distributed.all_reduce(gathered, distributed._make_nccl_premul_sum(2.0))  # With one rank, a sum runs no kernel.
    torch.cuda.synchronize()
    distributed.destroy_process_group()
    return [gathered]


def from_blob(x):
    """By the array interface, PyTorch asks the driver whose memory it is."""
    aliases = [torch.as_tensor(Foreign(x.view(torch.int16)), device="cuda"), torch.from_dlpack(x)]
    assert [each.data_ptr() for each in aliases] == [x.data_ptr()] * 2
    return [each + 1 for each in aliases]


class Foreign:
    def __init__(self, tensor):
        self.__cuda_array_interface__ = tensor.__cuda_array_interface__


@pytest.mark.parametrize("use", ["atomics", "product_and_attention", "convolution", "triton", "nccl", "from_blob"])
@in_child("gpu")
def test_it_gives_the_same_bits_in_ram(use):
    torch._inductor.config.compile_threads = 1
    mmgp.install(spill="in_place")
    x = torch.randn(2048, 4096, device="cuda", dtype=torch.bfloat16)
    expected = [each.cpu() for each in globals()[use](x)]
    for in_vram in (8 * MIB, 0):
        torch.cuda.empty_cache()
        allocator.set_vram_limit(torch.cuda.memory_reserved() + in_vram)
        spilled = x.clone()
        assert allocator.stats()["spilled"] > 0
        assert all(
            torch.equal(found.cpu(), each) for found, each in zip(globals()[use](spilled), expected, strict=True)
        )
        del spilled


@in_child("gpu")
def test_training_spills_on_autograds_thread_and_gives_the_same_bits():
    mmgp.install(spill="in_place")
    threads = set()

    def gradient():
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.GELU()) for _ in range(6))).cuda()
        model(torch.randn(4096, 1024, device="cuda")).square().mean().backward()
        return model[0][0].weight.grad.cpu()

    expected = gradient()
    allocator.set_vram_limit(torch.cuda.max_memory_allocated() * 3 // 4)
    allocator.set_pressure_callback(lambda size, device: threads.add(threading.get_ident()))
    assert torch.equal(gradient(), expected)
    assert len(threads) == 2


@in_child("gpu")
def test_cudnns_search_stays_in_vram():
    mmgp.install(spill="in_place", vram_limit="96MiB")
    torch.backends.cudnn.benchmark = True
    layer = nn.Conv2d(64, 64, 5).cuda()
    layer(torch.randn(16, 64, 56, 56, device="cuda", requires_grad=True)).sum().backward()
    assert allocator.stats()["peak_spilled"] == 0


@in_child("gpu")
def test_a_greedy_plan_of_cudnns_is_refused_and_an_outsized_tensor_is_not():
    mmgp.install(spill="in_place")
    torch.backends.cudnn.allow_tf32 = True
    layer, x = nn.Conv2d(256, 256, 7, bias=False).cuda(), torch.randn(16, 256, 32, 32, device="cuda")

    def gradients():
        return [each.cpu() for each in torch.autograd.grad(layer(x).sum(), [layer.weight, x])]

    x.requires_grad_()
    expected = gradients()
    assert torch.cuda.max_memory_allocated() > 10 * x.nbytes, "this cuDNN's first plan is a lean one"
    allocator.set_vram_limit(9 * x.nbytes)
    torch.testing.assert_close(gradients(), expected, rtol=0.01, atol=1)
    assert allocator.stats()["peak_spilled"] == 0
    wide = nn.Conv2d(256, 4096, 1).cuda()(x)
    assert 0 < allocator.stats()["spilled"] <= wide.nbytes


@pytest.mark.parametrize("deterministic", [False, True])
@in_child("gpu")
def test_convolutions_find_a_plan_with_no_vram_at_all(deterministic):
    mmgp.install(spill="in_place", vram_limit="2MiB")
    torch.backends.cudnn.deterministic = deterministic
    cases = [
        (nn.Conv1d(64, 64, 65), (32, 64, 2048)),
        (nn.Conv2d(1, 1, 7), (16, 1, 512, 512)),
        (nn.Conv2d(3, 3, 3), (8, 3, 512, 512)),
        (nn.Conv2d(256, 256, 7), (16, 256, 32, 32)),
        (nn.ConvTranspose2d(3, 1, 4, 2), (8, 3, 256, 256)),
        (nn.Conv3d(1, 3, 3), (1, 1, 32, 256, 256)),
    ]
    for (layer, shape), dtype in itertools.product(cases, (torch.float32, torch.float16, torch.bfloat16)):
        x = torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)
        gradients = torch.autograd.grad(layer.to(x)(x).float().mean(), [x, layer.weight])
        assert all(each.isfinite().all() for each in gradients)
        layer.cpu()
        del x, gradients


@in_child("gpu")
def test_a_graph_is_captured_while_spilling_and_replays_after_unspill():
    mmgp.install(spill="in_place", vram_limit="64MiB")
    peak, x, graph = empty(24), torch.zeros(8 * MIB, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = (x + 1) * 2
    for value in range(2):
        assert (allocator.stats()["spilled"] > 0) == (value == 0)
        x.fill_(value)
        graph.replay()
        assert [float(each) for each in y.aminmax()] == [2 * value + 2] * 2
        peak = None
        allocator.set_vram_limit(0)
        mmgp.unspill()
    assert (peak, pinned_by_mmgp()) == (None, {})


@in_child("gpu")
def test_a_spilled_tensor_can_be_shared():
    mmgp.install(spill="in_place", vram_limit="16MiB")
    tensor = filled(40, 1)
    with other_process(None) as call:
        call(hold, tensor)
        allocator.set_vram_limit(0)
        assert mmgp.unspill() == 0
        assert call(held_bytes_are, 1)
        call(write, 2)
        assert holds(tensor, 2)
        call(hold)


@in_child("gpu")
def test_a_graph_replays_while_its_region_sleeps_and_after_it_wakes():
    mmgp.install()
    with mmgp.region("model"):
        table = torch.arange(16 * MIB, device="cuda")
    with mmgp.region("cache"):
        cache = torch.zeros_like(table)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        cache.copy_(table).add_(1)
        with pytest.raises(RuntimeError, match="being captured"):
            mmgp.sleep("model")
    for step in range(3):
        assert mmgp.sleep("model") == mmgp.sleep("cache", keep=False) == table.nbytes
        shuffle_memory(step)
        mmgp.wake("cache")
        if step > 0:
            mmgp.wake("model")
        graph.replay()
        assert torch.equal(cache, torch.arange(16 * MIB, device="cuda") + 1)
        mmgp.wake("model")


@pytest.mark.parametrize("installed", [False, True])
@in_child("gpu")
def test_a_mapped_table_is_read_in_a_graph_and_pinned_ram_may_die_in_a_capture(installed):
    if installed:
        mmgp.install()
    table = nn.Embedding(50_000, 256).requires_grad_(False)
    expected, doomed = table.weight.clone(), [pinned.empty(MIB)]
    runtime.map_in_ram(table)
    mapped.map_parameters({"table": table}, 0)
    assert torch.cuda.memory_allocated() == 0
    tokens, graph = torch.zeros(64, dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rows = table.cuda()(tokens)
        doomed.clear()
    tokens.random_(50_000)
    graph.replay()
    assert torch.equal(rows.cpu(), expected[tokens.cpu()])
    assert mapped.is_mapped(table.weight)
    pinned.empty(1)
    assert list(pinned_by_mmgp()) == ["mapped"]


@in_child("gpu")
def test_a_first_product_in_a_region_leaves_no_workspace_there():
    mmgp.install()
    with mmgp.region("cache"):
        layer = nn.Linear(1024, 1024, device="cuda", dtype=torch.bfloat16)
        assert (layer(layer.weight) @ layer.weight).isfinite().all()
    del layer
    mmgp.sleep("cache", keep=False)
    assert allocator.stats()["asleep"] == 0


@in_child("gpu")
def test_the_message_names_what_other_processes_hold():
    mmgp.install()
    script = "import torch; kept = torch.empty(3 << 30, dtype=torch.uint8, device='cuda'); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(torch.OutOfMemoryError) as caught:
            empty(1 << 24)
        other.communicate(b"\n")
    print(caught.value)
    found = re.search(r"(?:processes|included,) hold ([\d.]+) GiB|([\d.]+) GiB is held by other", str(caught.value))
    assert float(found[1] or found[2]) >= 3
