"""A library that stands in for libcuda and the CUDA runtime, so that real PyTorch runs on simulated GPUs."""

import ctypes
import hashlib
from pathlib import Path

from filelock import FileLock

from mmgp.native import cache, compiler, sources
from mmgp.native.pytorch import Torch

HERE = Path(__file__).parent


def build():
    components = sources.components()
    own = sorted(path for path in HERE.glob("*.cpp") if not path.stem.endswith("_windows"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in [*own, HERE / "machine.h"])).hexdigest()[:8]
    target = cache.path_of("stand_in", f"stand-in-{digest}-cuda{Torch.installed().cuda}").with_name("libcuda.so.1")
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            simulator = sources.spec()["SOURCES"]["vmm_alloc/sim"]
            files = [*own, *(components / "vmm_alloc/sim" / name for name in simulator)]
            includes = [
                f"-I{components.parent}",
                f"-I{HERE.parents[2]}",
                *(f"-isystem{path}" for path in Torch.installed().cuda_includes()),
            ]
            copts = ["-std=c++17", "-Wall", "-Wextra", "-Werror", *includes]
            compiler.compile_shared(files, target, copts, ["-ldl", "-pthread", "-Wl,-soname,libcuda.so.1,-Bsymbolic"])
    return target


def controls():
    """The functions of controls.cpp, in a process that has the stand-in preloaded."""
    library = ctypes.CDLL("libcuda.so.1")
    library.stand_in_first_violation.restype = ctypes.c_char_p
    library.stand_in_read.argtypes = (ctypes.c_int, ctypes.c_uint64, ctypes.c_uint64)
    return library
