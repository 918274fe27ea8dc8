"""`python -m mmgp.allocator.build`: builds the native libraries for the installed PyTorch, with $CXX if that is set."""

import argparse
import re
import sys
from pathlib import Path

from mmgp.errors import UnavailableError
from mmgp.native import cache, vmm_alloc
from mmgp.native.backend import build_backend
from mmgp.native.oom_error import build_oom_error
from mmgp.native.pytorch import Torch


def glibc_needed(library: Path) -> str:
    versions = re.findall(rb"\0GLIBC_(\d+(?:\.\d+)+)(?=\0)", library.read_bytes())
    return max((text.decode() for text in versions), key=lambda text: [*map(int, text.split("."))], default="none")


def main() -> int:
    argparse.ArgumentParser(prog="python -m mmgp.allocator.build", description=__doc__).parse_args()
    try:
        core = vmm_alloc.library_path()
        cache.build("vmm_alloc", core, force=True)
        print(f"{core}: needs glibc {glibc_needed(core)}")
        torch = Torch.installed()
        oom_error = build_oom_error(torch, force=True)
        print(f"{oom_error}: needs glibc {glibc_needed(oom_error)}")
        backend = build_backend(torch, vmm_alloc.Library(), force=True)
        print(f"{backend}: needs glibc {glibc_needed(backend)}")
    except UnavailableError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
