"""PyTorch's own pinned tensors come from mmgp, and behave as they do under PyTorch."""

import os

import pytest
import torch

import mmgp
from isolation import in_child
from mmgp import pinned
from mmgp._install.host_memory import HOST_MEMORY
from tensors import MIB, TORCH

pytestmark = pytest.mark.skipif(TORCH < (2, 8), reason="this release's host allocator cannot be replaced")


def held():
    return pinned.by_owner().get("pin_memory", pinned.Holding(0, 0)).nbytes


def ones(nbytes, value=1):
    return torch.full((nbytes,), value, dtype=torch.uint8).pin_memory()


@in_child()
def test_a_pinned_tensor_takes_its_own_size_and_is_cached():
    mmgp.install()
    torch.cuda.init()
    first, second = ones(9 * MIB), torch.empty(17 * MIB, dtype=torch.uint8, pin_memory=True)
    assert (first.is_pinned(), second.is_pinned(), held()) == (True, True, 26 * MIB)
    key = "allocated_bytes" if TORCH >= (2, 10) else "reserved_bytes"
    assert torch.cuda.host_memory_stats()[f"{key}.current"] == 26 * MIB
    address = first.data_ptr()
    del first
    assert ones(9 * MIB).data_ptr() == address
    torch._C._host_emptyCache()
    assert held() == 17 * MIB
    second.fill_(3).resize_(20 * MIB)
    assert (second.is_pinned(), second[17 * MIB - 1]) == (True, 3)
    assert torch.empty(0, pin_memory=True).numel() == 0


@pytest.mark.parametrize("is_late", [False, True])
@in_child()
def test_a_queued_copy_keeps_its_source(is_late):
    if is_late:
        early = ones(4 * MIB, 9)
        early.cuda(non_blocking=True)
    mmgp.install()
    targets = [torch.empty(2 * MIB, dtype=torch.uint8, device="cuda") for _ in range(20)]
    with torch.cuda.stream(torch.cuda.Stream()):
        if "LD_PRELOAD" not in os.environ:  # The simulated GPU is late by itself.
            torch.cuda._sleep(500_000_000)
        for value, target in enumerate(targets):
            target.copy_(ones(4 * MIB, value)[MIB : 3 * MIB], non_blocking=True)
    assert held() > 4 * MIB
    torch.cuda.synchronize()
    assert [set(each.cpu()[::4096].tolist()) for each in targets] == [{value} for value in range(20)]


@in_child("simulated", STAND_IN_MOST_PINNED_MIB=4)
def test_what_mmgp_must_not_pin_or_cannot_is_left_to_pytorch():
    mmgp.install(ram=False)
    first = ones(3 * MIB)
    mmgp.install()
    second = ones(5 * MIB, 2)
    assert (held(), first[-1], second[-1]) == (0, 1, 2)


@in_child("simulated", STAND_IN_MOST_PINNED_MIB=16)
def test_the_cache_is_outside_the_cap_and_makes_way_for_other_pinned_ram():
    mmgp.install()
    pinned.set_cap(10 * MIB)
    ones(12 * MIB)
    assert held() == 12 * MIB
    kept = pinned.empty(9 * MIB, torch.uint8)
    assert (held(), kept.is_pinned()) == (0, True)


@in_child()
def test_forked_workers_read_and_free_pinned_tensors():
    mmgp.install()
    data = torch.arange(64 * 4096).reshape(64, -1).pin_memory()
    spare = ones(MIB)
    if (child := os.fork()) == 0:
        del spare
        os._exit(int(data[63, -1]) != data.numel() - 1)
    assert os.waitpid(child, 0)[1] == 0
    assert spare[-1] == 1
    options = {"num_workers": 2, "pin_memory": True, "multiprocessing_context": "fork"}
    batches = [each for (each,) in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(data), 16, **options)]
    assert all(each.is_pinned() for each in batches)
    assert torch.equal(torch.cat(batches), data)
    assert held() >= 2 * data.nbytes


@in_child("gpu")
def test_a_forked_childs_writes_show_as_they_do_in_pytorchs_pinned_tensors():
    theirs = ones(MIB)
    mmgp.install()
    ours = ones(MIB)
    if (child := os.fork()) == 0:
        theirs[0] = ours[0] = 2
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert (held(), int(ours[0]), int(theirs[0])) == (MIB, 2, 2)


@in_child()
def test_switching_off_gives_the_cache_back():
    mmgp.install()
    kept = ones(3 * MIB)
    ones(5 * MIB)
    mmgp.install(ram=False)
    assert held() == kept.nbytes
    del kept
    HOST_MEMORY.check_pressure()  # The agent does this every second.
    assert held() == 0


@in_child("gpu")
def test_a_graph_copies_from_and_to_pinned_tensors():
    mmgp.install()
    source, dying, on_gpu = ones(MIB), ones(MIB), torch.zeros(MIB, dtype=torch.uint8, device="cuda")
    dying.cuda(non_blocking=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        on_gpu.copy_(source, non_blocking=True)
        del dying
        result = (on_gpu + 1).to("cpu", non_blocking=True)
    others = [ones(MIB, 7) for _ in range(4)]
    for value in (3, 4):
        source.fill_(value)
        graph.replay()
        torch.cuda.synchronize()
        assert result.unique().tolist() == [value + 1]
    assert all(each.unique().tolist() == [7] for each in others)
