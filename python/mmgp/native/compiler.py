"""Compiles a library of components/spec.bzl without Bazel. setup.py runs this file, so it imports nothing of ours."""

import ast
import itertools
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

_MOST_JOBS = 8
_SOURCES_IN_A_UNIT = 10
_LINES_SHOWN = 25


class CompileError(RuntimeError):
    pass


def read_spec(components: Path) -> dict[str, Any]:
    module = ast.parse((components / "spec.bzl").read_text(encoding="utf-8"))
    assignments = (node for node in module.body if isinstance(node, ast.Assign))
    return {ast.unparse(node.targets[0]): ast.literal_eval(node.value) for node in assignments}


def find_compiler() -> list[str]:
    """The command in $CXX, or else the system's C++ compiler."""
    if command := shlex.split(os.environ.get("CXX", "")):
        if not shutil.which(command[0]):
            raise CompileError(f"CXX names {command[0]}, which was not found.")
        return command
    for name in ("c++", "g++", "clang++"):
        if path := shutil.which(name):
            return [path]
    raise CompileError("No C++ compiler was found. Install g++, or set CXX.")


def compile_library(
    components: Path, name: str, target: Path, copts: Sequence[str] = (), linkopts: Sequence[str] = ()
) -> None:
    spec = read_spec(components)
    library = spec["LIBRARIES"][name]
    sources = [components / folder / file for folder in library["folders"] for file in spec["SOURCES"][folder]]
    exports = [f"-Wl,--version-script={components / library['exports']}"] if "exports" in library else []
    copts = [f"-I{components.parent}", *library["copts"], *copts]
    compile_shared(sources, target, copts, [*linkopts, *library["linkopts"], *exports])


def compile_shared(sources: Sequence[Path], target: Path, copts: Sequence[str], linkopts: Sequence[str]) -> None:
    """`target` appears whole or not at all."""
    compiler = find_compiler()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        units = _write_units(sources, Path(scratch))
        objects = [f"{unit}.o" for unit in units]
        commands = [[*compiler, "-O2", "-fPIC", *copts, "-c", str(unit), "-o", f"{unit}.o"] for unit in units]
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_JOBS)) as pool:
            list(pool.map(_run, commands))
        linked = Path(scratch, target.name)
        _run([*compiler, "-shared", "-Wl,-z,defs", *objects, *linkopts, "-o", str(linked)])
        linked.replace(target)


def _write_units(sources: Sequence[Path], scratch: Path) -> list[Path]:
    """Several sources of one folder are compiled as one, because their headers take most of the time."""
    units: list[Path] = []
    for _, group in itertools.groupby(sources, key=lambda source: source.parent):
        while batch := list(itertools.islice(group, _SOURCES_IN_A_UNIT)):
            units.append(scratch / f"{len(units)}.cpp")
            units[-1].write_bytes(b"".join(b'#include "%s"\n' % bytes(each.absolute()) for each in batch))
    return units


def _run(command: list[str]) -> None:
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        output = "\n".join((result.stdout + result.stderr).splitlines()[:_LINES_SHOWN])
        raise CompileError(f"This command failed: {shlex.join(command)}\n{output}")
