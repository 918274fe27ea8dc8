"""The allocator's hooks for C++ callers."""

import ctypes
import tempfile
from pathlib import Path

import torch

import mmgp
from isolation import in_child
from mmgp.native import compiler
from mmgp.native.pytorch import Torch
from tensors import MIB, empty


def load_hooks():
    installed = Torch.installed()
    with tempfile.TemporaryDirectory() as folder:
        inputs = installed.inputs(["c10", "c10_cuda"])
        copts, linkopts = ["-O0", *compiler.find_compiler().copts("c++20", inputs)], list(map(str, inputs.links))
        compiler.compile_shared([Path(__file__).with_name("hooks.cpp")], Path(folder, "hooks.so"), copts, linkopts)
        return ctypes.CDLL(f"{folder}/hooks.so")


@in_child()
def test_trace_trackers_and_free_memory_callbacks_are_called():
    mmgp.install(vram_limit="64MiB")
    hooks = load_hooks()
    torch.cuda.init()
    hooks.track()
    hooks.keep_spare(48 * MIB)
    empty(32)
    with mmgp.plain_allocations():
        empty(2)
    torch.cuda.empty_cache()
    expected = {"alloc": 82, "free_completed": 82, "segment_map": 48, "segment_unmap": 48, "segment_alloc": 2}
    assert {action: hooks.tracked_bytes(action.encode()) / MIB for action in expected} == expected
