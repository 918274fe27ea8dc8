"""`python -m mmgp.allocator.build`: builds the native libraries for the installed PyTorch, with $CXX if that is set."""

import argparse
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from mmgp.errors import UnavailableError
from mmgp.native.backend import backend_library
from mmgp.native.libraries import NativeLibrary
from mmgp.native.pager import pager_library
from mmgp.native.pytorch import Torch
from mmgp.native.vmm_alloc import Library


def glibc_needed(library: Path) -> str:
    versions = re.findall(rb"\0GLIBC_(\d+(?:\.\d+)+)(?=\0)", library.read_bytes())
    return max((text.decode() for text in versions), key=lambda text: [*map(int, text.split("."))], default="none")


def _build(get_library: Callable[[], NativeLibrary]) -> bool:
    try:
        library = get_library().compile(force=True)
    except UnavailableError as error:
        print(error, file=sys.stderr)
        return False
    print(library if sys.platform == "win32" else f"{library}: needs glibc {glibc_needed(library)}", flush=True)
    return True


def main() -> int:
    argparse.ArgumentParser(prog="python -m mmgp.allocator.build", description=__doc__).parse_args()
    if not _build(lambda: NativeLibrary("vmm_alloc")):
        return 1
    try:
        torch = Torch.installed()
    except UnavailableError as error:
        print(error, file=sys.stderr)
        return 1
    built = [_build(partial(NativeLibrary, name, torch)) for name in ("oom_error", "ram_alloc")]
    built.append(_build(lambda: backend_library(torch, Library())))
    built.append(_build(lambda: pager_library(torch, Library())))
    return 0 if all(built) else 1


if __name__ == "__main__":
    sys.exit(main())
