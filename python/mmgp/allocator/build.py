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
from mmgp.native.ram_alloc import build_ram_alloc


def glibc_needed(library: Path) -> str:
    versions = re.findall(rb"\0GLIBC_(\d+(?:\.\d+)+)(?=\0)", library.read_bytes())
    return max((text.decode() for text in versions), key=lambda text: [*map(int, text.split("."))], default="none")


def _show(library: Path) -> None:
    print(f"{library}: needs glibc {glibc_needed(library)}")


def main() -> int:
    argparse.ArgumentParser(prog="python -m mmgp.allocator.build", description=__doc__).parse_args()
    try:
        core = vmm_alloc.library_path()
        cache.build("vmm_alloc", core, force=True)
        _show(core)
        torch = Torch.installed()
        _show(build_oom_error(torch, force=True))
        _show(build_ram_alloc(torch, force=True))
        _show(build_backend(torch, vmm_alloc.Library(), force=True))
    except UnavailableError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
