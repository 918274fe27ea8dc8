"""GCC and Clang, on Linux."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from .base import Compiler, Inputs, NoCompilerError, words_of_cxx


class Gcc(Compiler):
    family = "gcc"

    @staticmethod
    def find() -> "Gcc":
        if command := words_of_cxx(posix=True):
            if not shutil.which(command[0]):
                raise NoCompilerError(f"CXX names {command[0]}, which was not found.")
            return Gcc(command)
        for name in ("c++", "g++", "clang++"):
            if path := shutil.which(name):
                return Gcc([path])
        raise NoCompilerError("No C++ compiler was found. Install g++, or set CXX.")

    def copts(self, standard: str, inputs: Inputs) -> list[str]:
        defines = (f"-D{each}" for each in inputs.defines)
        return [f"-std={standard}", *defines, *(f"-isystem{folder}" for folder in inputs.includes)]

    def linkopts(self, target: Path, exports: Path | None) -> list[str]:
        return ["-Xlinker", f"--version-script={exports}", f"-Wl,-soname,{target.name}"] if exports else []

    def linkable(self, library: Path, components: Path, scratch: Path) -> str:
        return str(library)

    def compile(self, unit: Path, copts: Sequence[str]) -> Path:
        self.run(*self.command, "-O2", "-fPIC", *copts, "-c", unit, "-o", unit.with_suffix(".o"))
        return unit.with_suffix(".o")

    def link(self, objects: Sequence[Path], target: Path, linkopts: Sequence[str]) -> None:
        self.run(*self.command, "-shared", "-Wl,-z,defs", *objects, *linkopts, "-o", target)
