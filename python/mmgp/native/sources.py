"""The native sources: inside an installed package, or at the top of a checkout."""

import functools
import hashlib
from pathlib import Path
from typing import Any

from mmgp.errors import UnavailableError
from mmgp.native import compiler

PACKAGE = Path(__file__).resolve().parent
Release = tuple[int, int]


def components() -> Path:
    for folder in (PACKAGE / "components", PACKAGE.parent.parent.parent / "components"):
        if (folder / "spec.bzl").is_file():
            return folder
    raise UnavailableError(f"mmgp's native sources are missing from {PACKAGE}. Reinstall it from its repository.")


@functools.cache
def spec() -> dict[str, Any]:
    return compiler.read_spec(components())


@functools.cache
def digest() -> str:
    root, total = components(), hashlib.sha256()
    for file in sorted(root.rglob("*")):
        if file.suffix in {".h", ".cpp", ".lds", ".bzl"}:
            total.update(f"{file.relative_to(root)}\0".encode() + file.read_bytes())
    return total.hexdigest()[:16]


def known_releases(library: str) -> tuple[Release, Release]:
    """Returns the oldest and the newest PyTorch release that the library is written for."""
    return _release(spec()["LIBRARIES"][library]["oldest_torch"]), max(map(_release, spec()["TORCH_RELEASES"]))


def _release(text: str) -> Release:
    major, minor = text.split(".")
    return int(major), int(minor)
