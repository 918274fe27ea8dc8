"""What the two families of compilers have in common."""

import os
import shlex
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

_LINES_SHOWN = 25


class CompileError(RuntimeError):
    pass


class NoCompilerError(CompileError):
    pass


def words_of_cxx(posix: bool) -> list[str]:
    try:
        return shlex.split(os.environ.get("CXX", ""), posix=posix)
    except ValueError as error:
        raise NoCompilerError(f"$CXX could not be parsed ({error}).") from None


@dataclass(frozen=True)
class Inputs:
    """What a library needs besides our sources."""

    includes: Sequence[Path] = ()
    defines: Sequence[str] = ()
    links: Sequence[Path] = ()  # Shared libraries.


@dataclass(frozen=True)
class Compiler(ABC):
    family: ClassVar[str]  # A key of the spec's FLAGS.
    command: Sequence[str]
    environment: dict[str, str] | None = None

    @abstractmethod
    def copts(self, standard: str, inputs: Inputs) -> list[str]: ...

    @abstractmethod
    def linkopts(self, target: Path, exports: Path | None) -> list[str]: ...

    @abstractmethod
    def linkable(self, library: Path, components: Path, scratch: Path) -> str:
        """What names a shared library to the linker."""

    @abstractmethod
    def compile(self, unit: Path, copts: Sequence[str]) -> Path: ...

    @abstractmethod
    def link(self, objects: Sequence[Path], target: Path, linkopts: Sequence[str]) -> None: ...

    def run(self, *words: str | Path) -> None:
        command = list(map(str, words))
        try:
            result = subprocess.run(
                command,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
        except OSError as error:
            raise NoCompilerError(f"{command[0]} could not be started ({error}).") from None
        if result.returncode != 0:
            output = "\n".join((result.stdout + result.stderr).splitlines()[:_LINES_SHOWN])
            raise CompileError(f"This command failed: {shlex.join(command)}\n{output}")
