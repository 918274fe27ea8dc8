"""The allocator under real PyTorch, on the simulated GPU and on a real one."""

import contextlib
import multiprocessing
import os
import threading

import pytest
import torch

import mmgp
from isolation import MACHINES, environment_for, in_child, python
from mmgp import allocator
from tensors import MIB, TORCH, empty, filled, from_torch, holds, pattern

PLUGIN = os.environ.get("MMGP_BINDING") == "plugin"


@in_child(both_bindings=True)
def test_tensors_come_from_mmgp_and_keep_their_bytes():
    mmgp.install()
    tensors = [filled(size, seed) for seed, size in enumerate([1 / 1024, 0.5, 3, 21.25])]
    copies = [tensor.clone() for tensor in tensors]
    assert all(holds(copy, seed) for seed, copy in enumerate(copies))
    assert torch.cuda.get_allocator_backend() == ("pluggable" if PLUGIN else "mmgp")
    assert allocator.stats()["allocated"] == 2 * sum(tensor.numel() for tensor in tensors)
    assert allocator.stats()["live_large"] == 4


@in_child(both_bindings=True)
def test_holes_serve_their_sum_under_a_limit():
    mmgp.install(vram_limit="256MiB")
    blocks = [filled(16, seed) for seed in range(16)]
    del blocks[::2]
    stitched = filled(128, 99)
    assert torch.cuda.memory_reserved() == 256 * MIB
    assert holds(stitched, 99)
    assert all(holds(block, 2 * index + 1) for index, block in enumerate(blocks))


@in_child()
def test_a_huge_size_is_served_again_after_small_survivors():
    mmgp.install(vram_limit="560MiB")
    empty(512)
    survivors = [filled(size, 1) for size in [0.25, 1.5] * 10]
    assert empty(512).numel() == 512 * MIB
    assert all(holds(each, 1) for each in survivors)


@in_child(both_bindings=True)
def test_empty_tensors_and_null_pointers_cost_no_driver_call():
    allocator.install()  # With no agent, whose thread calls the driver too.
    empty(1)
    calls = allocator.stats()["driver_calls"]
    assert torch.empty(0, 3).cuda().data_ptr() == 0
    assert torch.cuda.caching_allocator_alloc(0) == 0
    if not PLUGIN:  # The hook refuses it before mmgp is asked.
        torch.cuda.caching_allocator_delete(0)
    assert allocator.stats()["driver_calls"] == calls


@in_child(both_bindings=True)
def test_a_free_trusts_only_the_allocators_record():
    mmgp.install()
    tensor = empty(8)
    tensor.resize_(5)
    tensor.untyped_storage().resize_(3 * MIB)
    pointer = torch.cuda.caching_allocator_alloc(5 * MIB + 1)
    with pytest.raises(RuntimeError, match=r"no live allocation starts at this address|not allocated here"):
        torch.cuda.caching_allocator_delete(pointer + 512)
    torch.cuda.caching_allocator_delete(pointer)
    del tensor
    assert torch.cuda.memory_allocated() == 0


@in_child(both_bindings=True)
def test_a_shortage_is_pytorchs_own_error_and_is_survived():
    mmgp.install(vram_limit=64 * MIB)
    kept = filled(32, 1)
    seen = []
    if not PLUGIN:
        torch._C._cuda_attach_out_of_memory_observer(lambda *arguments: seen.append(arguments))
    with pytest.raises(torch.cuda.OutOfMemoryError, match=r"^CUDA out of memory\. Tried to allocate 33\.00 MiB"):
        empty(33)
    assert seen == ([] if PLUGIN else [(0, 33 * MIB, 64 * MIB, 32 * MIB)])
    assert torch.cuda.memory_stats()["num_ooms"] == 1
    assert holds(filled(32, 2), 2)
    assert holds(kept, 1)


@in_child(both_bindings=True)
def test_statistics_are_true():
    mmgp.install()
    small, large = torch.empty(1000, dtype=torch.uint8, device="cuda"), empty(5)
    empty(20)
    stats = torch.cuda.memory_stats()
    assert stats["active_bytes.all.current"] == stats["allocated_bytes.all.current"] == 5 * MIB + 1024
    assert stats["requested_bytes.all.current"] == small.numel() + large.numel()
    assert stats["allocated_bytes.small_pool.current"] == 1024
    assert stats["allocated_bytes.all.peak"] == 25 * MIB + 1024
    assert stats["allocated_bytes.large_pool.freed"] == 20 * MIB
    assert stats["allocation.all.allocated"] == 3
    assert stats["reserved_bytes.all.current"] == allocator.stats()["reserved"] == 28 * MIB
    generic = torch.accelerator if TORCH >= (2, 9) else torch.cuda
    shared = {key: value for key, value in generic.memory_stats().items() if key in stats}
    assert "active_bytes.all.current" in shared
    assert shared.items() <= stats.items()
    assert "Allocated memory" in torch.cuda.memory_summary()

    torch.cuda.reset_peak_memory_stats()
    generic.reset_accumulated_memory_stats()
    assert generic.max_memory_allocated() == 5 * MIB + 1024
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == 0
    assert set(allocator.stats()) == set(allocator.STATS)


@in_child(both_bindings=True)
def test_the_mark_is_independent_of_pytorchs_peak():
    mmgp.install()
    allocator.mark_reset()
    assert allocator.mark_peak() == 0
    kept = empty(4)
    empty(16)
    torch.cuda.reset_peak_memory_stats()
    assert allocator.mark_peak() == 20 * MIB
    empty(8)
    allocator.mark_reset("cuda:0")
    assert allocator.mark_peak(torch.device("cuda")) == kept.numel()
    assert torch.cuda.max_memory_allocated() == 12 * MIB
    for wrong in ("cpu", "gpu", -1, 99, 1.5):
        with pytest.raises(ValueError, match=r"device|GPU"):
            allocator.stats(wrong)


@in_child(both_bindings=True)
def test_room_and_mem_get_info_follow_the_limit():
    mmgp.install(vram_limit="100 mb")
    kept = empty(40)
    assert allocator.room() == torch.cuda.mem_get_info()[0] == 60 * MIB
    assert TORCH < (2, 10) or torch.accelerator.get_memory_info()[0] == 60 * MIB
    del kept
    mmgp.install(vram_limit="25%")
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info("cuda")
    assert free == total // 4
    allocator.set_vram_limit(0)
    assert allocator.room(0) > total // 4


@from_torch(2, 10)
@in_child(PYTORCH_CUDA_ALLOC_CONF="per_process_memory_fraction:0.5", both_bindings=True)
def test_the_memory_fraction_comes_from_the_settings():
    mmgp.install()
    assert torch.cuda.get_per_process_memory_fraction() == (1 if PLUGIN else 0.5)


@in_child(both_bindings=True)
def test_the_memory_fraction_holds():
    mmgp.install()
    torch.cuda.set_per_process_memory_fraction(64 * MIB / torch.cuda.mem_get_info()[1])
    empty(60)
    with pytest.raises(torch.cuda.OutOfMemoryError, match="limited to"):
        empty(66)


@in_child(both_bindings=True)
def test_the_pressure_callback_can_make_room():
    mmgp.install(vram_limit=64 * MIB)
    cache, asked = [empty(48)], []

    def make_room(size, device):
        asked.append((size, device))
        return cache.pop().numel()

    allocator.set_pressure_callback(make_room)
    kept = empty(32)
    assert asked == [(kept.numel(), 0)]
    (event,) = allocator.events.events
    assert (event["kind"], event["vram_allocated"], event["vram_reserved"]) == ("pressure", 0, 48 * MIB)
    with pytest.warns(RuntimeWarning, match="IndexError"), pytest.raises(torch.cuda.OutOfMemoryError):
        empty(64)
    allocator.set_pressure_callback(None)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        empty(64)
    assert len(asked) == 2


@in_child("simulated")
def test_ctrl_c_in_the_pressure_callback_is_not_lost():
    def interrupted(size, device):
        raise KeyboardInterrupt

    def retry_for_ever():
        while True:
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                empty(8)
            allocator.set_pressure_callback(None)

    mmgp.install(vram_limit=4 * MIB)
    allocator.set_pressure_callback(interrupted)
    with pytest.raises(KeyboardInterrupt):
        retry_for_ever()


@in_child(both_bindings=True)
def test_threads_and_streams_keep_their_bytes():
    mmgp.install(vram_limit="200MiB")
    results = []
    pattern(1, 0)  # PyTorch 2.3 deadlocks if two threads are the first to do this.

    def work(seed):
        own, other = torch.cuda.Stream(), torch.cuda.Stream()
        for step in range(12):
            with torch.cuda.stream(own):
                source = filled(1 + (seed * 5 + step * 3) % 11, seed)
            other.wait_stream(own)
            source.record_stream(other)
            with torch.cuda.stream(other):
                copy = source.clone()
            size = source.numel() / MIB
            del source
            with torch.cuda.stream(own):
                filled(size, -1)
                own.synchronize()
            with torch.cuda.stream(other):
                results.append(holds(copy, seed))

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 48


@in_child()
def test_the_profiler_sees_allocations():
    mmgp.install()
    empty(1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        kept = empty(3)
    assert sum(event.self_device_memory_usage for event in profile.key_averages()) == kept.numel()


@in_child(PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync", both_bindings=True)
def test_another_backend_in_the_settings_is_overridden():
    mmgp.install()
    pinned = torch.empty(MIB, dtype=torch.uint8, pin_memory=True).fill_(7)
    assert torch.equal(pinned.cuda().cpu(), pinned)
    assert torch.cuda.get_allocator_backend() == ("pluggable" if PLUGIN else "mmgp")


@in_child(both_bindings=True)
def test_a_child_that_is_forked_before_cuda_starts_can_use_it():
    mmgp.install()
    child = multiprocessing.get_context("fork").Process(target=lambda: exit(not holds(filled(3, 1), 1)))
    child.start()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("machine", MACHINES)
def test_exit_with_live_tensors_is_silent(machine):
    script = """
import mmgp, threading, time, torch
mmgp.install()
mmgp.allocator.set_pressure_callback(lambda size, device: 0)
side = torch.cuda.Stream()
cycle = [torch.empty(size, device="cuda") for size in (10, 10**6, 10**7)]
cycle[1].record_stream(side)
cycle.append(cycle)
pool = torch.cuda.MemPool()
with torch.cuda.use_mem_pool(pool):
    cycle += [pool, torch.empty(1000, device="cuda")]
if torch.cuda.get_device_name() != "Simulated GPU":
    cycle.append(torch.cuda.CUDAGraph())
    with torch.cuda.graph(cycle[-1]):
        cycle.append(cycle[0] + 1)
raw = torch.cuda.caching_allocator_alloc(1000)
threading.Thread(target=lambda held=cycle[2]: time.sleep(100), daemon=True).start()
"""
    result = python("-c", script, env=environment_for(machine))
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
