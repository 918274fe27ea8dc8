"""Libraries that are compiled at first use, and where they are kept."""

import hashlib
import os
import platform
import sys
from collections.abc import Sequence
from pathlib import Path

from mmgp.errors import UnavailableError
from mmgp.native import compiler

PACKAGE = Path(__file__).resolve().parent


def components() -> Path:
    """The native sources: inside an installed package, or at the top of a checkout."""
    for folder in (PACKAGE / "components", PACKAGE.parent.parent.parent / "components"):
        if (folder / "spec.bzl").is_file():
            return folder
    raise UnavailableError(f"mmgp's native sources are missing from {PACKAGE}. Reinstall it from its repository.")


def path_of(name: str, variant: str = "any") -> Path:
    """Where the library is, or will be. The sources, the platform and `variant` each select another folder."""
    root = components()
    digest = hashlib.sha256(repr(platform.libc_ver()).encode())
    for file in sorted(root.rglob("*")):
        if file.suffix in {".h", ".cpp", ".lds", ".bzl"}:
            digest.update(f"{file.relative_to(root)}\0".encode() + file.read_bytes())
    base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute()
    return base / "mmgp" / f"{platform.machine()}-{variant}-{digest.hexdigest()[:16]}" / f"lib{name}.so"


def build(
    name: str, target: Path, copts: Sequence[str] = (), linkopts: Sequence[str] = (), force: bool = False
) -> None:
    """Of several processes that start together, one compiles and the others wait."""
    from filelock import FileLock  # It imports asyncio, which most starts can do without.

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_suffix(".lock")):
            if target.is_file() and not force:
                return
            if sys.stderr and sys.stderr.isatty():
                print(f"mmgp: compiling {target.name}, once", file=sys.stderr)
            compiler.compile_library(components(), name, target, copts, linkopts)
    except compiler.CompileError as error:
        raise UnavailableError(f"The library {target.name} is missing and could not be compiled. {error}") from None
    except OSError as error:
        raise UnavailableError(
            f"The library {target.name} could not be built in {target.parent} ({error}). "
            "Set XDG_CACHE_HOME to a folder that can be written."
        ) from None
