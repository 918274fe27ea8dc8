"""Helpers that keep twice the VRAM in use, so that whatever can be paged out is."""

import ctypes
import hashlib
import warnings
from pathlib import Path

import torch
from filelock import FileLock

import mmgp
from isolation import ROOT
from mmgp.native import cache, compiler
from mmgp.native.pytorch import Torch
from mmgp.native.vmm_alloc import Library
from tensors import MIB, filled, holds

LIMIT = 128


def install(limit=LIMIT, **options):
    warnings.filterwarnings("ignore", "GPU . is full")
    mmgp.install(spill=True, vram_limit=limit * MIB, **options)


def mib(name):
    return mmgp.allocator.stats()[name] / MIB


class Crowd:
    """Tensors of twice the limit. None of this needs a kernel."""

    def __init__(self, limit=LIMIT):
        self.tensors = [filled(8, seed) for seed in range(limit // 4)]

    def push(self):
        """Brings each in, and then needs so much at once that all others have to leave."""
        before = mib("moved_in")
        for each in self.tensors:
            each.clone()
        free = len(self.tensors) * 4 - mib("fixed")
        torch.empty(int(max(free - 24, 8)) * MIB, dtype=torch.uint8, device="cuda").fill_(255)
        for each in self.tensors[:: len(self.tensors) // 4]:
            each.clone()
        assert mib("moved_in") > before

    def is_whole(self):
        return all(holds(each, seed) for seed, each in enumerate(self.tensors))


def reasons():
    return [each.reason for each in mmgp.paging.fixed()]


def extension():
    source, installed, core = Path(__file__).with_name("extension.cpp"), Torch.installed(), Library()
    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:8]
    target = cache.path_of("extension", f"paging-test-{digest}-{installed.variant}")
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            inputs = installed.inputs(["vmm_alloc", "c10"], core.path)
            copts = ["-O0", f"-I{ROOT}", *compiler.find_compiler().copts("c++20", inputs)]
            compiler.compile_shared([source], target, copts, list(map(str, inputs.links)))
    library = ctypes.CDLL(str(target))
    library.take_address.restype, library.take_address.argtypes = ctypes.c_uint64, [ctypes.c_void_p]
    return library
