"""CUDA tensors between processes."""

import os
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.multiprocessing

import mmgp
import stand_in
from isolation import in_child
from mmgp import allocator
from second_process import HELD, held_bytes_are, hold, other_process, write
from tensors import MIB, empty, filled, holds


def make(*sizes):
    hold(*(filled(size, 5) for size in sizes))
    return HELD


def scattered():
    """A block in a view over pages of several sizes, one that starts inside a page, and a small one."""
    blocks = [empty(size) for size in (16, 2, 6, 2, 3)]
    del blocks[0:3:2]
    tensors = [filled(21, 1), filled(2.5, 1), filled(0.25, 1)]
    assert allocator.stats()["views"] > 0
    return tensors


def open_files():
    return len(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize("mode", [None, "vmm"])
@in_child()
def test_both_see_one_memory_that_is_not_reused_early(mode):
    mmgp.install(vram_limit="64MiB")
    tensors = scattered()
    addresses = [each.data_ptr() for each in tensors]
    with other_process(mode) as call:
        call(hold, *tensors)
        assert call(held_bytes_are, 1)
        call(write, 2)
        assert all(holds(each, 2) for each in tensors)
        write(3, tensors)
        assert call(held_bytes_are, 3)
        assert [each.data_ptr() for each in tensors] == addresses
        assert call(torch.cuda.memory_reserved) == 0

        allocated = torch.cuda.memory_allocated()
        tensors.clear()
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()
        write(4, [empty(21), empty(2.5), empty(0.25)])
        assert torch.cuda.memory_allocated() == allocated
        assert call(held_bytes_are, 3)
        call(hold)
        torch.cuda.ipc_collect()
        assert torch.cuda.memory_allocated() == 0

        # At a shortage PyTorch's FreeMemoryCallback collects what the other has let go of.
        call(hold, filled(40, 6))
        with pytest.raises(torch.OutOfMemoryError):
            empty(40)
        call(hold)
        assert holds(filled(40, 7), 7)

        before = open_files(), call(open_files)
        for seed in range(20):
            call(hold, filled(3, seed))
            assert call(held_bytes_are, seed)
        call(hold)
        assert (open_files(), call(open_files)) == before

        if mode:
            received = call(make, 20, 0.5)
            assert all(holds(each, 5) and not allocator.owns_tensor(each) for each in received)
            write(8, received)
            assert call(held_bytes_are, 8)
            del received


@pytest.mark.parametrize("mode", [None, "expandable"])
@in_child("gpu")
def test_pytorchs_own_handles_go_both_ways(mode):
    mmgp.install()
    with other_process(mode) as call:
        received = call(make, 30, 0.5)
        assert all(holds(each, 5) for each in received)
        write(6, received)
        assert call(held_bytes_are, 6)
        del received
        with mmgp.plain_allocations():
            plain = filled(3, 7)
        assert b"mmgp" not in bytes(ForkingPickler.dumps(plain))
        call(hold, plain)
        assert call(held_bytes_are, 7)
        call(write, 8)
        assert holds(plain, 8)
        call(hold)


def add_one(inbox, outbox):
    tensor = inbox.get()
    outbox.put(int(tensor.add_(1).min()))


@in_child("gpu")
def test_a_queue_delivers_a_tensor_only_after_the_work_that_fills_it():
    mmgp.install()
    spawn = torch.multiprocessing.get_context("spawn")
    inbox, outbox = spawn.Queue(), spawn.Queue()
    child = spawn.Process(target=add_one, args=(inbox, outbox))
    child.start()
    tensor = torch.zeros(300 * MIB, dtype=torch.int16, device="cuda")
    torch.cuda._sleep(20_000_000_000)  # Longer than the child takes to start.
    inbox.put(tensor.fill_(41))
    assert outbox.get(timeout=120) == 42
    child.join()
    assert (child.exitcode, int(tensor.min())) == (0, 42)


@in_child("simulated")
def test_what_cannot_be_shared_or_opened_is_a_clear_error():
    mmgp.install()
    tensor = filled(4, 1)
    with pytest.raises(RuntimeError, match="only memory that this process allocated"):
        torch.from_dlpack(tensor[MIB:]).untyped_storage()._share_cuda_()
    stand_in.controls().stand_in_fail(b"export_page", 801, 1)
    with pytest.raises(RuntimeError, match=r"could not export a page .* mmgp\.plain_allocations"):
        ForkingPickler.dumps(tensor)
    device, ticket, *rest = tensor.untyped_storage()._share_cuda_()
    with pytest.raises(RuntimeError, match="handle is damaged"):
        torch.UntypedStorage._new_shared_cuda(device, ticket[:-1], *rest)
    assert holds(tensor, 1)
