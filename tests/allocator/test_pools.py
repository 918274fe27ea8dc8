"""MemPool, checkpoints and plain allocations, on the simulated GPU and on a real one."""

import threading

import pytest
import torch

import mmgp
from isolation import in_child
from mmgp import allocator
from tensors import MIB, TORCH, empty, filled, from_torch, holds
from user_allocator import UserAllocator


def live_addresses(segments):
    """Adds the blocks up, as inductor's graph trees do."""
    found = set()
    for segment in segments:
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                found.add(address)
            address += block["size"]
        assert address == segment["address"] + segment["total_size"]
    return found


@in_child()
def test_a_pool_holds_its_threads_tensors_until_it_is_deleted():
    mmgp.install()
    empty(1)
    pool, others = torch.cuda.MemPool(), []
    with torch.cuda.use_mem_pool(pool):
        assert pool.use_count() == 2
        hole, kept = empty(16), filled(16, 1)
        del hole
        stitched, small = filled(32, 2), filled(0.25, 3)
        thread = threading.Thread(target=lambda: others.append(empty(4)))
        if TORCH >= (2, 8):  # Before, PyTorch sends every thread's tensors there.
            thread.start()
            thread.join()
    assert live_addresses(pool.snapshot()) == {each.data_ptr() for each in (kept, stitched, small)}
    assert (holds(kept, 1), holds(stitched, 2), holds(small, 3)) == (True, True, True)
    assert allocator.stats()["graph_pools"] == 1
    del kept, stitched, small
    others.clear()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 50 * MIB
    del pool
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == allocator.stats()["graph_pools"] == 0


@pytest.mark.parametrize(
    ("no_split", "sizes"), [(False, [2, 22]), pytest.param(True, [2, 2, 22], marks=from_torch(2, 10))]
)
@in_child()
def test_a_users_allocator_serves_its_pool_in_whole_segments(no_split, sizes):
    mmgp.install()
    empty(1)
    user = UserAllocator()
    pool = torch.cuda.MemPool(user.native, **({"no_split": True} if no_split else {}))
    with torch.cuda.use_mem_pool(pool):
        tensors = [filled(size, seed) for seed, size in enumerate([0.25, 0.25, 21.5])]
    assert sorted(size // MIB for size in user.live.values()) == sizes
    assert {segment["address"]: segment["total_size"] for segment in pool.snapshot()} == user.live
    assert all(holds(tensor, seed) for seed, tensor in enumerate(tensors))
    del tensors, pool
    assert user.live == {}


@from_torch(2, 8)
@in_child()
def test_a_pool_lends_in_a_shortage_if_asked_to():
    mmgp.install(vram_limit="64MiB")
    pool = torch.cuda.MemPool(use_on_oom=True)
    with torch.cuda.use_mem_pool(pool):
        empty(64)
    borrowed = filled(32, 1)
    assert live_addresses(pool.snapshot()) == {borrowed.data_ptr()}


@in_child()
def test_a_checkpoint_puts_a_pools_blocks_back():
    mmgp.install()
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        first = [torch.cuda.caching_allocator_alloc(size) for size in (16 * MIB, 16 * MIB, 700)]
        torch.cuda.caching_allocator_delete(first.pop(0))
        first.append(torch.cuda.caching_allocator_alloc(32 * MIB))
        state = torch._C._cuda_getCheckpointState(0, pool.id)
        for address in first:
            torch.cuda.caching_allocator_delete(address)
        later = empty(40)
    assert not torch._C._cuda_checkPoolLiveAllocations(0, pool.id, set(first))
    torch._C._cuda_setCheckpointPoolState(0, state, [later.untyped_storage()._cdata], [])
    assert torch._C._cuda_checkPoolLiveAllocations(0, pool.id, set(first))
    assert not torch._C._has_Standard_Deleter(later.untyped_storage()._cdata)
    assert torch.cuda.memory_allocated() == 48 * MIB + 1024


@pytest.mark.skipif(not hasattr(torch.UntypedStorage, "_resize_with_addr_"), reason="this PyTorch cannot")
@in_child()
def test_a_storage_gets_its_old_address_back():
    mmgp.install()
    for size in (0.25, 5):
        storage = empty(size).untyped_storage()
        address, nbytes = storage.data_ptr(), storage.nbytes()
        storage.resize_(0)
        storage._resize_with_addr_(nbytes, address)
        assert storage.data_ptr() == address
        with pytest.raises(RuntimeError, match="not free"):
            empty(0).untyped_storage()._resize_with_addr_(nbytes, address)


@in_child()
def test_plain_allocations_are_segments_of_their_own():
    mmgp.install()
    with mmgp.plain_allocations():
        with mmgp.plain_allocations():
            empty(1)
        plain = filled(3, 1)
    ordinary = filled(3, 2)
    whole = {each["address"] for each in torch.cuda.memory_snapshot() if not each["is_expandable"]}
    assert (plain.data_ptr() in whole, ordinary.data_ptr() in whole) == (True, False)
    assert holds(plain, 1)
    del plain, ordinary
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


@in_child()
def test_with_the_cache_off_a_free_gives_the_memory_back():
    mmgp.install()
    torch.cuda.init()
    torch.cuda.caching_allocator_enable(False)
    assert holds(filled(3, 1), 1)
    assert torch.cuda.memory_reserved() == 0
    torch.cuda.caching_allocator_enable(True)
    empty(4)
    assert torch.cuda.memory_reserved() == 4 * MIB
