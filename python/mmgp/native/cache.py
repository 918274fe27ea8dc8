"""Where libraries that are compiled on this machine are kept. Each has its checksum beside it."""

import atexit
import contextlib
import functools
import hashlib
import os
import platform
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from mmgp import notes, private_folder
from mmgp.errors import UnavailableError
from mmgp.native import compiler, sources

_private: list[Path] = []  # This temporary folder is the last resort, and is removed when the process ends.


def path_of(name: str, variant: str = "any", root: Path | None = None) -> Path:
    """Returns where the library is, or will be. The sources, the platform and `variant` all select the folder."""
    return (root or _home()) / f"{_platform()}-{variant}-{sources.digest()}" / compiler.file_name(name)


def find(name: str, variant: str) -> list[Path]:
    """Returns the copies whose checksums match, because loading a truncated library would crash the process."""
    return list(filter(_is_sound, _copies(name, variant)))


def discard_damaged(name: str, variant: str) -> bool:
    """Removes the copies whose checksums do not match, and returns whether there were any."""
    found = False
    for path in _copies(name, variant):
        if os.path.lexists(path) and not _is_sound(path):
            # The lock is needed because another process may still be writing the library.
            with contextlib.suppress(OSError, NotImplementedError), _lock(path):
                if os.path.lexists(path) and not _is_sound(path):
                    _remove(path)
                    found = True
    return found


def make(name: str, variant: str, build: Callable[[Path], None], force: bool = False) -> Path:
    """Builds the library and returns its path. Of several processes, one builds and the others wait."""
    refusal = None
    for root in _places_to_write():
        target = path_of(name, variant, root)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with _lock(target):
                if force or not _is_sound(target):
                    _build(target, build)
                    if root != _home():
                        notes.tell(
                            f"mmgp cannot use its cache, {_home()}, and keeps what it compiles in {root}. "
                            "Set XDG_CACHE_HOME to a folder of yours that lasts."
                        )
            return target
        except (OSError, NotImplementedError) as error:  # A file system without locks raises NotImplementedError.
            refusal = refusal or error
    raise UnavailableError(
        f"The library {compiler.file_name(name)} could not be built in {_home()} ({refusal}). "
        "Set XDG_CACHE_HOME to a folder that can be written."
    )


def _build(target: Path, build: Callable[[Path], None]) -> None:
    if not target.is_file():
        _remove(target)
    try:
        build(target)
    except PermissionError as error:
        if sys.platform == "win32" and error.filename2 and Path(error.filename2) == target:
            raise UnavailableError(f"{target} cannot be replaced. End the jobs that use it, and try again.") from None
        raise
    _remove(_checksum_file(target))
    _checksum_file(target).write_bytes(_checksum(target))


def _copies(name: str, variant: str) -> list[Path]:
    roots = (_trusted_home(), _in_temporary_folder(create=False), *_private)
    return [path_of(name, variant, root) for root in roots if root and os.path.isdir(root)]


def _places_to_write() -> Iterator[Path]:
    yield from filter(None, [_trusted_home()])
    yield from filter(None, [_in_temporary_folder(create=True)])
    if not _private:
        with contextlib.suppress(OSError):
            _private.append(Path(tempfile.mkdtemp(prefix="mmgp-cache-")))
            atexit.register(_remove_private, os.getpid())
    yield from _private


def _remove_private(maker: int) -> None:
    if maker == os.getpid():
        shutil.rmtree(_private[0], ignore_errors=True)


def _home() -> Path:
    if given := os.environ.get("XDG_CACHE_HOME"):
        return Path(given).absolute() / "mmgp"
    if sys.platform == "win32" and (local := os.environ.get("LOCALAPPDATA")):
        return Path(local, "mmgp-cache")
    return Path(os.path.expanduser("~/.cache/mmgp"))


def _trusted_home() -> Path | None:
    """Returns the cache's folder, or None if the user has no home or someone else made it in a place such as /tmp."""
    root = _home()
    if sys.platform != "win32":
        for folder in (root, *root.parents):
            with contextlib.suppress(OSError):
                if folder.parent.stat().st_mode & stat.S_ISVTX and folder.lstat().st_uid not in (0, os.geteuid()):
                    return None
    return root if root.is_absolute() else None


def _in_temporary_folder(create: bool) -> Path | None:
    """Returns a temporary cache folder, or None unless it is private, because the libraries in it get run."""
    name = "mmgp-cache"
    if sys.platform != "win32":
        name += f"-{os.geteuid()}"
    try:
        root = Path(tempfile.gettempdir(), name)
        if create:
            private_folder.make(root)
        return root if private_folder.is_private(root) else None
    except OSError:
        return None


@functools.cache
def _platform() -> str:
    return "-".join(filter(None, [platform.machine(), *platform.libc_ver()]))


def _lock(path: Path) -> contextlib.AbstractContextManager[object]:
    from filelock import FileLock  # The import is late because filelock imports asyncio, which most starts do not need.

    return FileLock(path.with_suffix(".lock"))


def _checksum_file(path: Path) -> Path:
    return path.with_suffix(".sha256")


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _is_sound(path: Path) -> bool:
    try:
        return _checksum_file(path).read_bytes() == _checksum(path)
    except OSError:
        return False


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
