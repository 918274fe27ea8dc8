"""Installing after CUDA has started. tests/graphs/test_takeover_of_graphs.py has what needs kernels."""

import ctypes
import os
import threading

import pytest
import torch

import mmgp
import stand_in
from isolation import in_child
from mmgp import allocator
from mmgp._telemetry.recorder import VRAM
from tensors import MIB, empty, filled, from_torch, holds


@in_child()
def test_earlier_tensors_stay_count_and_are_freed_by_their_owner():
    earlier, gone = filled(40, 1), empty(100)
    del gone
    assert "VRAM allocator: on" in str(mmgp.install())
    assert torch.cuda.get_allocator_backend() == "mmgp"
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (40 * MIB, 40 * MIB)
    assert torch.cuda.max_memory_allocated() == 140 * MIB

    later = filled(20, 2)
    assert allocator.owns_tensor(later)
    assert not allocator.owns_tensor(earlier)
    assert allocator.stats()["allocated"] == 60 * MIB
    assert sum(segment["allocated_size"] for segment in torch.cuda.memory_snapshot()) == 60 * MIB
    assert holds(earlier, 1)
    assert holds(later, 2)

    del earlier
    assert (allocator.stats()["allocated"], torch.cuda.memory_reserved()) == (20 * MIB, 60 * MIB)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 20 * MIB


@in_child()
def test_earlier_tensors_count_against_the_limit_and_their_cache_goes_back_in_a_shortage():
    earlier = empty(60)
    mmgp.install(vram_limit="100MiB")
    assert allocator.room() == 40 * MIB
    with pytest.raises(torch.OutOfMemoryError, match=r"tensors use 60\.00 MiB"):
        empty(60)
    del earlier
    later = empty(90)
    assert torch.cuda.memory_reserved() == later.nbytes


@in_child()
def test_the_dashboard_shows_earlier_tensors():
    first, second = empty(40), empty(30)
    mmgp.install()

    def holders():
        torch.cuda.memory_allocated()
        ((_, moment),) = VRAM.findings().live
        names = VRAM.describe(moment.origins())
        return moment.total, {names[group.origin].line: group.bytes for group in moment.groups()}

    assert holders() == (70 * MIB, {"made before mmgp.install()": 70 * MIB})
    del first
    assert holders() == (second.nbytes, {"made before mmgp.install()": second.nbytes})


@in_child()
def test_record_stream_resize_and_raw_pointers_reach_the_earlier_allocator():
    recorded, resized, raw = empty(20), filled(2, 3), torch.cuda.caching_allocator_alloc(30 * MIB)
    mmgp.install()
    recorded.record_stream(torch.cuda.Stream())
    del recorded
    states = [block["state"] for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
    assert sum(state.startswith("active_") and state != "active_allocated" for state in states) == 1
    torch.cuda.caching_allocator_delete(raw)
    resized.resize_(50 * MIB)
    assert holds(resized[: 2 * MIB], 3)
    assert torch.cuda.memory_allocated() == 50 * MIB


@from_torch(2, 8)
@in_child()
def test_an_earlier_pool_stays_the_earlier_allocators():
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        first = empty(20)
    mmgp.install()
    with torch.cuda.use_mem_pool(pool):
        second = filled(20, 4)
        with torch.cuda.use_mem_pool(new_pool := torch.cuda.MemPool()):
            third = empty(20)
    assert [allocator.owns_tensor(each) for each in (first, second, third, empty(20))] == [False, False, True, True]
    assert sum(segment["allocated_size"] for segment in pool.snapshot()) == 40 * MIB
    assert holds(second, 4)
    del first, second, third, pool, new_pool
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


@in_child()
def test_the_fraction_and_the_history_carry_over():
    torch.cuda.set_per_process_memory_fraction(0.5)
    torch.cuda.memory._record_memory_history()
    kept = [empty(3)]
    mmgp.install()
    kept.append(empty(5))
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(0.5)
    trace = torch.cuda.memory._snapshot()["device_traces"][0]
    assert [entry["size"] for entry in trace if entry["action"] == "alloc"] == [3 * MIB, 5 * MIB]


@in_child()
def test_a_fraction_carries_over_before_any_tensor():
    torch.cuda.set_per_process_memory_fraction(0.25)
    mmgp.install()
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(0.25)


@in_child("simulated", STAND_IN_DEVICES=2)
def test_starting_cuda_alone_leaves_nothing_to_inherit_and_no_context():
    torch.cuda.init()
    mmgp.install()
    assert stand_in.controls().stand_in_contexts() == 0
    assert allocator.owns_tensor(empty(2, "cuda:1"))


@in_child("simulated", STAND_IN_DEVICES=2, STAND_IN_PEER_ACCESS=1)
def test_peer_access_that_was_enabled_earlier_covers_new_pages():
    filled(2, 1, "cuda:0").to("cuda:1").to("cuda:0")
    mmgp.install()
    later = filled(40, 3, "cuda:1")
    torch.cuda.synchronize(1)
    stand_in.controls().stand_in_read(0, later.data_ptr(), later.numel())
    assert not stand_in.controls().stand_in_first_violation()


@in_child("simulated")
def test_it_is_refused_during_any_threads_capture():
    stream, outcomes = torch.cuda.Stream(), []
    torch.cuda.set_device(0)
    empty(1)

    def install():
        with pytest.raises(RuntimeError, match=r"being captured.*MMGP_INSTALL=1"):
            mmgp.install()
        outcomes.append(allocator.active)

    stand_in.controls().stand_in_set_capturing(ctypes.c_uint64(stream.cuda_stream), 1)
    (thread := threading.Thread(target=install)).start()
    thread.join()
    stand_in.controls().stand_in_set_capturing(ctypes.c_uint64(stream.cuda_stream), 0)
    mmgp.install()
    assert (outcomes, allocator.active) == ([None], "vmm")


@in_child()
def test_other_threads_may_allocate_meanwhile():
    is_over, kept = threading.Event(), []

    def work(seed):
        while not is_over.is_set():
            kept.append(holds(filled(1, seed), seed))

    empty(1)
    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(3)]
    for thread in threads:
        thread.start()
    mmgp.install()
    is_over.set()
    for thread in threads:
        thread.join()
    assert kept
    assert all(kept)
    assert torch.cuda.memory_allocated() == 0


@in_child()
def test_a_child_that_was_forked_too_late_goes_on_after_a_warning():
    empty(1)
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        return
    with pytest.warns(RuntimeWarning, match="forked after CUDA had started"):
        mmgp.install()
    os._exit(0)


@from_torch(2, 8)
@in_child()
def test_an_earlier_pool_keeps_to_the_limit_and_leaves_our_cache_while_there_is_room():
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        kept = [empty(20)]
    mmgp.install(vram_limit="200MiB")
    empty(100)
    with torch.cuda.use_mem_pool(pool):
        kept.append(empty(20))
        assert torch.cuda.memory_reserved() == 140 * MIB
        kept.append(empty(100))
        assert torch.cuda.memory_reserved() == 140 * MIB
        with pytest.raises(torch.OutOfMemoryError, match="VRAM limit"):
            empty(100)


@in_child()
def test_emptying_the_earlier_cache_does_not_block_a_thread_that_holds_the_gil():
    torch.cuda.memory._record_memory_history()
    earlier = [empty(12) for _ in range(60)]
    mmgp.install()

    def free_all():
        while earlier:
            earlier.pop()
            torch.cuda.empty_cache()

    (thread := threading.Thread(target=free_all)).start()
    while thread.is_alive():
        torch.cuda.memory_allocated()
    assert torch.cuda.memory_reserved() == 0
