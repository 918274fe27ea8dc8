"""What only the simulated GPU can show of the backend: several devices, driver failures, and every driver call."""

import ctypes
import os
import signal
import subprocess
import threading

import pytest
import torch

import mmgp
import stand_in
from isolation import in_child
from mmgp import allocator
from mmgp.native.backend import Backend
from mmgp.native.pytorch import Torch
from mmgp.native.vmm_alloc import Library
from tensors import MIB, TORCH, empty, filled, holds


@in_child("simulated", STAND_IN_DEVICES=3)
def test_only_the_devices_in_use_get_a_context():
    gpu = stand_in.controls()
    mmgp.install(vram_limit="50%")
    assert allocator.stats()["reserved"] == allocator.mark_peak() == 0
    assert not gpu.stand_in_started()
    torch.cuda.set_device(1)
    kept = filled(4, 1)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_allocated(2) == 0
    assert allocator.stats()["allocated"] == kept.numel()
    assert gpu.stand_in_contexts() == 0b010


@in_child("simulated", both_bindings=True)
def test_a_first_tensor_gives_its_thread_a_context():
    mmgp.install()
    empty(1)
    contexts = []

    def work():
        contexts.append(stand_in.controls().stand_in_current_context())
        empty(1)
        contexts.append(stand_in.controls().stand_in_current_context())

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert contexts == [-1, 0]


@in_child("simulated", STAND_IN_RDMA_FAILS=1)
def test_driver_failures_are_retried_or_reported():
    gpu = stand_in.controls()
    mmgp.install()
    kept = [filled(8, 1)]
    for status in (600, 999):
        gpu.stand_in_fail(b"grant_access", status, 1)
        kept.append(filled(8, 1))
    gpu.stand_in_fail(b"grant_access", 999, 100)
    with pytest.raises(RuntimeError, match=r"could not set access to a page \(CUDA error 999") as caught:
        empty(8)
    assert not isinstance(caught.value, torch.cuda.OutOfMemoryError)
    assert gpu.stand_in_used_mib(0) == 24
    assert all(holds(each, 1) for each in kept)


@in_child("simulated")
def test_a_repeating_loop_makes_no_driver_call_and_the_cache_goes_back():
    gpu = stand_in.controls()
    allocator.install()  # With no agent, whose thread calls the driver too.
    calls = []
    for _ in range(6):
        blocks = [empty(size) for size in (9.5, 0.1, 30, 4, 17.25, 0.9)]
        del blocks[::2]
        blocks.append(empty(55))
        del blocks
        calls.append(gpu.stand_in_calls())
    assert allocator.stats()["views"] > 0
    assert calls[-1] == calls[2]
    (torch.accelerator if TORCH >= (2, 9) else torch.cuda).empty_cache()
    assert gpu.stand_in_used_mib(0) == 0


@in_child("simulated", both_bindings=True)
def test_an_external_stream_may_be_destroyed_with_its_work_queued():
    runtime, handle = stand_in.controls(), ctypes.c_void_p()
    mmgp.install(vram_limit="32MiB")
    source = filled(16, 1)
    torch.cuda.synchronize()
    runtime.cudaStreamCreateWithPriority(ctypes.byref(handle), 0, 0)
    with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
        source.clone()
    runtime.cudaStreamDestroy(handle)
    reused = filled(16, 2)
    torch.cuda.current_stream().synchronize()
    torch.cuda.synchronize()
    assert holds(reused, 2)


@in_child("simulated")
def test_a_forked_child_frees_without_locks_or_driver_calls():
    mmgp.install()
    kept, done = [filled(4, 1)], threading.Event()

    def churn():
        while not done.is_set():
            empty(64)
            torch.cuda.empty_cache()

    thread = threading.Thread(target=churn)
    thread.start()
    statuses = []
    for _ in range(10):
        if (child := os.fork()) == 0:
            signal.alarm(60)
            kept.clear()
            try:
                allocator.stats(0)
            except RuntimeError as error:
                os._exit(0 if "forked" in str(error) else 1)
            os._exit(2)
        statuses.append(os.waitpid(child, 0)[1])
    done.set()
    thread.join()
    assert statuses == [0] * 10
    assert holds(kept[0], 1)


@in_child("simulated")
def test_a_driver_error_in_a_pools_destructor_does_not_end_the_process():
    mmgp.install()
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        empty(4)
    stand_in.controls().stand_in_fail(b"synchronize", 999, 1)
    del pool
    assert torch.cuda.memory_reserved() == 4 * MIB
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


def test_the_libraries_import_no_cuda_symbol():
    library = Library()
    for path in (library.path, Backend(Torch.installed(), library).path):
        imported = subprocess.check_output(["nm", "-D", "--undefined-only", "-j", path], text=True).split()
        assert imported
        assert [name for name in imported if name.startswith(("cu", "__cuda"))] == []
