"""Compiles a library of components/spec.bzl without Bazel. setup.py loads it, so it imports no more of ours."""

import ast
import dataclasses
import itertools
import os
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .base import CompileError, Compiler, Inputs, NoCompilerError
from .gcc import Gcc
from .msvc import Msvc

__all__ = [
    "CompileError",
    "Compiler",
    "Inputs",
    "NoCompilerError",
    "compile_library",
    "compile_shared",
    "file_name",
    "find_compiler",
    "layer_of",
    "read_spec",
]

_MOST_JOBS = 8
_SOURCES_IN_A_UNIT = 10


def read_spec(components: Path) -> dict[str, Any]:
    module = ast.parse((components / "spec.bzl").read_text(encoding="utf-8"))
    assignments = (node for node in module.body if isinstance(node, ast.Assign))
    return {ast.unparse(node.targets[0]): ast.literal_eval(node.value) for node in assignments}


def file_name(library: str) -> str:
    return f"{library}.dll" if sys.platform == "win32" else f"lib{library}.so"


def find_compiler() -> Compiler:
    """The command in $CXX, or else the system's C++ compiler."""
    return Msvc.find() if sys.platform == "win32" else Gcc.find()


def layer_of(source: Path) -> Path:
    """Returns the source's folder. All the folders of a core count as one layer."""
    return source.parents[1] if source.parents[1].name == "core" else source.parent


def compile_library(
    components: Path, name: str, target: Path, inputs: Inputs | None = None, compiler: Compiler | None = None
) -> None:
    spec, compiler, inputs = read_spec(components), compiler or find_compiler(), inputs or Inputs()
    library, flags = spec["LIBRARIES"][name], spec["FLAGS"][compiler.family]
    system = "_windows." if sys.platform == "win32" else "_linux."
    sources = [
        components / folder / file.replace("_linux.", system)
        for folder in library["folders"]
        for file in spec["SOURCES"][folder]
    ]
    inputs = dataclasses.replace(inputs, defines=[*inputs.defines, *library.get("defines", [])])
    copts = [f"-I{components.parent}", *flags["copts"], *compiler.copts(library["standard"], inputs)]
    exports = components / library["exports"] if "exports" in library else None
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        links = [compiler.linkable(each, components, Path(scratch)) for each in inputs.links]
        linkopts = [*links, *flags["linkopts"], *compiler.linkopts(target, exports)]
        compile_shared(sources, target, copts, linkopts, compiler)


def compile_shared(
    sources: Sequence[Path],
    target: Path,
    copts: Sequence[str],
    linkopts: Sequence[str],
    compiler: Compiler | None = None,
) -> None:
    """`target` appears whole or not at all."""
    chosen = compiler or find_compiler()
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        units = _write_units(sources, Path(scratch))
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_JOBS)) as pool:
            objects = list(pool.map(lambda unit: chosen.compile(unit, copts), units))
        linked = Path(scratch, target.name)
        chosen.link(objects, linked, linkopts)
        linked.replace(target)


def _write_units(sources: Sequence[Path], scratch: Path) -> list[Path]:
    """Several sources of one layer are compiled as one, because their headers take most of the time."""
    units: list[Path] = []
    for _, group in itertools.groupby(sources, key=layer_of):
        while batch := list(itertools.islice(group, _SOURCES_IN_A_UNIT)):
            units.append(scratch / f"{len(units)}.cpp")
            units[-1].write_bytes(
                b"".join(b'#include "%s"\n' % os.fsencode(each.absolute().as_posix()) for each in batch)
            )
    return units
