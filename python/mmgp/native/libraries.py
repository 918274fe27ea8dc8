"""Gets a library: one that was compiled here, or else the package's own, or else it compiles one."""

import contextlib
import ctypes
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from mmgp import notes
from mmgp.errors import UnavailableError
from mmgp.native import cache, compiler, sources

if TYPE_CHECKING:
    from mmgp.native.pytorch import Torch

PREBUILT = sources.PACKAGE / "prebuilt"
_SECONDS_FOR_A_TRIAL = 600
_SECONDS_A_FAILURE_IS_KEPT = 24 * 3600
_ON_TRIAL = "_MMGP_ON_TRIAL"  # This is set while a trial's interpreter starts, when a sitecustomize might install mmgp.
_REBUILD = "Reinstall mmgp from its repository, or run `python -m mmgp.allocator.build`."


@dataclass(frozen=True)
class NativeLibrary:
    """One of the spec's libraries. All but vmm_alloc are for one PyTorch."""

    name: str
    torch: "Torch | None" = None
    core: Path | None = None  # This is the path of the vmm_alloc that the library links.

    def __post_init__(self) -> None:
        if self.torch and self.torch.release < sources.known_releases(self.name)[0]:
            raise UnavailableError(f"{self._written_for()} Upgrade PyTorch to get it.")

    def path(self) -> Path:
        """Returns where the library is, or will be."""
        cached = cache.find(self.name, self._variant)
        return cached[0] if cached else self._prebuilt() or cache.path_of(self.name, self._variant)

    def load(self, kind: type[ctypes.CDLL] = ctypes.CDLL) -> ctypes.CDLL:
        """Loads the library, and compiles it first if needed. The libraries that it links must be loaded already."""
        if sys.platform not in ("linux", "win32"):
            raise UnavailableError("mmgp's libraries run on Linux and Windows only.")
        # The parent process holds the cache's lock, and the trial must find PyTorch untouched.
        if _ON_TRIAL in os.environ:
            raise UnavailableError("This process is testing a newly compiled library, and cannot install mmgp.")
        cached = cache.find(self.name, self._variant)
        for path in cached:
            try:
                return _open(path, kind)
            except UnavailableError:
                if path == cached[-1] and not self._prebuilt():
                    raise
        if not cached and cache.discard_damaged(self.name, self._variant):
            notes.tell("mmgp found damaged files in its cache of compiled libraries, and discarded them.")
        if prebuilt := self._prebuilt():
            try:
                return _open(prebuilt, kind)
            except UnavailableError as unfit:  # The system's libstdc++ may be too old for the prebuilt library.
                with contextlib.suppress(UnavailableError):
                    return _open(self.compile(), kind)
                raise unfit
        return _open(self.compile(), kind)

    def compile(self, force: bool = False) -> Path:
        return cache.make(self.name, self._variant, lambda target: self._build(target, force), force)

    @property
    def _variant(self) -> str:
        return self.torch.variant if self.torch else "any"

    def _prebuilt(self) -> Path | None:
        folder = self.torch.abi if self.torch else ""
        path = None if folder is None else PREBUILT / folder / compiler.file_name(self.name)
        return path if path and path.is_file() else None

    def _is_newer(self) -> bool:
        return self.torch is not None and self.torch.release > sources.known_releases(self.name)[1]

    def _written_for(self) -> str:
        oldest, newest = (".".join(map(str, each)) for each in sources.known_releases(self.name))
        found = self.torch and self.torch.version
        return f"{self.name} is written for PyTorch's releases {oldest} to {newest}, not {found}."

    def _build(self, target: Path, force: bool) -> None:
        try:
            tool = compiler.find_compiler()
            if self._is_newer() or (self.torch and self.torch.abi is None):
                self._build_for_unknown_torch(target, tool, force)
            else:
                self._compile(target, tool)
        except compiler.CompileError as error:
            raise UnavailableError(f"The library {target.name} is missing and could not be compiled. {error}") from None

    def _compile(self, target: Path, tool: compiler.Compiler) -> None:
        inputs = self.torch.inputs(sources.spec()["LIBRARIES"][self.name]["links"], self.core) if self.torch else None
        if sys.stderr and sys.stderr.isatty():
            print(f"mmgp: compiling {target.name}, once", file=sys.stderr)
        compiler.compile_library(sources.components(), self.name, target, inputs, tool)

    def _build_for_unknown_torch(self, target: Path, tool: compiler.Compiler, force: bool) -> None:
        """Compiles and tests the library. A failure is remembered for a day, so that not every start waits for it."""
        verdict, tried_with = target.with_suffix(".failed"), f"{tool.command}\n"
        is_recent = verdict.is_file() and time.time() - verdict.stat().st_mtime < _SECONDS_A_FAILURE_IS_KEPT
        earlier = verdict.read_text(encoding="utf-8", errors="replace") if is_recent else ""
        if force or not earlier.startswith(tried_with):
            draft = target.parent / "on-trial" / target.name
            try:
                self._compile(draft, tool)
                if sys.executable and not getattr(sys, "frozen", False):
                    _put_on_trial(self.name, draft)
                elif self._is_newer():
                    raise compiler.CompileError("This application has no interpreter in which to try the library.")
                draft.replace(target)
                return verdict.unlink(missing_ok=True)
            except compiler.CompileError as error:
                verdict.write_text(f"{tried_with}{error}\n", encoding="utf-8")
        retry = "try again with `python -m mmgp.allocator.build`."
        if self._is_newer():
            raise UnavailableError(
                f"{self._written_for()} Building it for that failed, as {verdict} tells. Upgrade mmgp, or {retry}"
            )
        raise UnavailableError(
            f"Building {self.name} for this PyTorch failed, as {verdict} tells. Mend that, and {retry}"
        )


def require_built_for(torch: "Torch", library: ctypes.CDLL, abi: int, built_for: Callable[[], tuple[int, int]]) -> None:
    """`built_for` asks the library for its ABI number, and for its torch release as 100 * major + minor."""
    with contextlib.suppress(AttributeError):  # A foreign library has no such functions.
        its_abi, its_torch = built_for()
        if (its_abi, divmod(its_torch, 100)) == (abi, torch.release):
            return
    raise UnavailableError(f"{library._name} was built for another PyTorch or mmgp. {_REBUILD}")


def _open(path: Path, kind: type[ctypes.CDLL]) -> ctypes.CDLL:
    try:
        return kind(str(path))
    except OSError as error:
        raise UnavailableError(f"The library {path.name} could not be loaded ({error}). {_REBUILD}") from None


def _put_on_trial(name: str, path: Path) -> None:
    """Tests the library in another process, because it might crash."""
    folders = [*map(os.path.abspath, sys.path), str(sources.PACKAGE.parent.parent)]
    script = (
        f"import os, runpy, sys; del os.environ[{_ON_TRIAL!r}]; sys.path[:] = {folders!r}; "
        "runpy.run_module('mmgp.native.trial', run_name='__main__')"
    )
    try:
        result = subprocess.run(
            [sys.executable, "-c", script, name, str(path)],
            cwd=path.parent,
            env={**os.environ, _ON_TRIAL: "1", "MMGP_INSTALL": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS_FOR_A_TRIAL,
        )
    except subprocess.TimeoutExpired:
        raise compiler.CompileError("It compiled, but its trial did not end.") from None
    if result.returncode != 0:
        raise compiler.CompileError(f"It compiled, but its trial ended with {result.returncode}.\n{result.stderr}")
