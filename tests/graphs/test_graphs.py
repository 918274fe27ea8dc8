"""CUDA graphs, made by hand and by torch.compile."""

import copy
import ctypes
import tempfile

import pytest
import torch
import torch._inductor.config
from torch import nn

import mmgp
from isolation import in_child
from mmgp import allocator
from tensors import MIB, empty, shuffle_memory
from user_allocator import UserAllocator


def with_holes(x):
    """Its last tensor fits only in a view."""
    parts = [x + index for index in range(6)]
    del parts[::2]
    return torch.cat(parts)


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512), nn.LayerNorm(512)).cuda()


@in_child("gpu", both_bindings=True)
def test_graphs_share_a_pool_survive_shuffles_and_give_it_back():
    mmgp.install()
    x = torch.zeros(4 * MIB, device="cuda")
    before = torch.cuda.memory_reserved()
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        y = with_holes(x)
    after_first = torch.cuda.memory_reserved()
    with torch.cuda.graph(second, pool=first.pool()):
        z = y * 2
    assert allocator.stats()["views"] > 0
    assert torch.cuda.memory_reserved() == after_first
    for step in range(4):
        shuffle_memory(step)
        x.normal_()
        first.replay()
        second.replay()
        assert torch.equal(z, with_holes(x) * 2)
    first.replay()
    del first, second, y, z
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before + 4 * MIB  # The random generator keeps a slab or two.


@in_child("gpu", both_bindings=True)
def test_a_capture_may_fork_record_streams_and_free():
    mmgp.install()
    x, side, graph = torch.zeros(4 * MIB, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        shared = x + 1
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)
            late = shared * 2
        shared.record_stream(side)
        del shared
        early = x + 5
        torch.cuda.empty_cache()
        torch.cuda.current_stream().wait_stream(side)
        result = late + early
    for value in (1, 2):
        x.fill_(value)
        graph.replay()
        assert bool((result == 3 * value + 7).all())


@in_child("gpu")
def test_a_capture_may_use_a_users_allocator():
    mmgp.install()
    x, user, graph = torch.ones(MIB, device="cuda"), UserAllocator(), torch.cuda.CUDAGraph()
    pool = torch.cuda.MemPool(user.native)
    with torch.cuda.graph(graph, pool=pool.id):
        y = x + 1
    graph.replay()
    assert y.data_ptr() in user.live
    assert bool((y == 2).all())
    del graph, y, pool


@in_child("gpu")
def test_memory_still_comes_back_after_a_failed_capture():
    mmgp.install()
    x, graph = torch.ones(1, device="cuda"), torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="captur"), torch.cuda.graph(graph):
        x.item()
    before = torch.cuda.memory_reserved()
    empty(64)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before


@in_child("gpu")
def test_graphed_callables_train_like_eager_ones():
    mmgp.install()
    eager = model()
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(eager), (torch.zeros(256, 512, device="cuda"),))
    for step in range(3):
        shuffle_memory(step)
        x = torch.randn(256, 512, device="cuda")
        for each in (eager, graphed):
            each.zero_grad()
            (each(x) * x).sum().backward()
        torch.testing.assert_close(graphed[0].weight.grad, eager[0].weight.grad)


@in_child("gpu", TORCHINDUCTOR_COMPILE_THREADS=1)
def test_reduce_overhead_gives_eager_numbers_across_a_branch():
    mmgp.install()
    torch._inductor.config.triton.slow_path_cudagraph_asserts = True

    def step(x, left):
        x = (x * 2).sin()
        torch._dynamo.graph_break()
        return (x + 1).cos() if left else (x - 1).tanh()

    compiled = torch.compile(step, mode="reduce-overhead")
    for left in (True, True, True, False, False, False, True, False):
        x = torch.randn(2 * MIB, device="cuda")
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(compiled(x, left), step(x, left))
    manager = torch._inductor.cudagraph_trees.get_container(0).tree_manager
    assert manager.debug_checkpointing_counter > 0


@in_child("gpu", TORCHINDUCTOR_COMPILE_THREADS=1)
def test_reduce_overhead_trains():
    mmgp.install()
    eager, other = model(), model()
    compiled = torch.compile(other, mode="reduce-overhead")
    for _ in range(5):
        x = torch.randn(256, 512, device="cuda")
        for each in (eager, compiled):
            each.zero_grad()
            (each(x) * x).sum().backward()
        torch.testing.assert_close(other[0].weight.grad, eager[0].weight.grad, atol=1e-3, rtol=1e-3)
    assert allocator.stats()["graph_pools"] == 1


@in_child("gpu")
def test_a_graph_with_a_collective_replays_after_a_shuffle():
    mmgp.install()
    with tempfile.TemporaryDirectory() as folder:
        torch.distributed.init_process_group("nccl", f"file://{folder}/store", world_size=1, rank=0)
        x, graph = torch.zeros(4 * MIB, device="cuda"), torch.cuda.CUDAGraph()
        torch.distributed.all_reduce(x)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            part = with_holes(x)
            gathered = torch.empty_like(part)
            torch.distributed.all_gather_into_tensor(gathered, part)
        for step in range(3):
            shuffle_memory(step)
            x.normal_()
            graph.replay()
            assert torch.equal(gathered, with_holes(x))
        del graph
        torch.distributed.destroy_process_group()


@in_child("gpu")
def test_a_plain_tensor_has_an_ipc_handle():
    mmgp.install()
    with mmgp.plain_allocations():
        tensor = empty(3)
    handle = ctypes.create_string_buffer(64)
    assert ctypes.CDLL("libcuda.so.1").cuIpcGetMemHandle(handle, ctypes.c_uint64(tensor.data_ptr())) == 0
