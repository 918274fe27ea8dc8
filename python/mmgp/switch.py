"""MMGP_INSTALL=1: every Python of the environment installs mmgp as it imports torch.

Many of those are launchers and helpers that never make a tensor. So a process stays silent, and out of the dashboard,
until its first tensor on a GPU. The package mmgp_switch calls this module.
"""

import importlib
import site
import sys
from collections.abc import Callable
from pathlib import Path

from mmgp import notes, startup, variables
from mmgp._install import binding, neighbours
from mmgp._install.installation import INSTALLATION
from mmgp._torch import callbacks
from mmgp.native.vmm_alloc import Core
from mmgp.replay import recording

_held_notes: list[str] = []
_own_installs: list[Callable[[], None]] | None = None  # Under `mmgp run`, it holds the install until that is called.


def is_installed() -> bool:
    """Returns whether a new Python of this environment would read MMGP_INSTALL."""
    folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    return any(Path(folder, "mmgp.pth").is_file() for folder in folders)


def is_on() -> bool:
    """Returns whether this process is to install mmgp. Raises ValueError if any of mmgp's variables is invalid."""
    if _own_installs is None and not variables.read(variables.INSTALL, variables.parse_flag):
        return False
    startup.Settings.from_environment()
    variables.read(variables.POOLS, neighbours.parse_pools)
    variables.read(variables.BINDING, binding.parse)
    neighbours.have_captures()
    return True


def call_after_import(install: Callable[[], None]) -> None:
    """When torch has been imported, this process calls `install`, in place of the silent install."""
    global _own_installs
    _own_installs = [install]
    importlib.import_module("mmgp_switch")


def call_now() -> None:
    """Calls the function that `call_after_import` was given, unless that has happened already."""
    while _own_installs:
        _own_installs.pop()()


def turn_on() -> None:
    """Installs mmgp. It is called just after torch has been imported."""
    if _own_installs is not None:
        call_now()
        return
    with notes.held(_held_notes):
        startup.start_timeline()
        startup.set_ram(True)
    if not _try_to_install([]):
        # A launcher may hide the GPUs until it has chosen one for this process.
        sys.modules["torch"].cuda._lazy_call(_as_cuda_starts)


def prepare_recording(core: Core) -> None:
    """If `mmgp run --record` has asked for a trace, the allocator notes all that belongs in it from now on."""
    recording.prepare(core)
    if recording.wants_uses():
        INSTALLATION.record_uses(True)


def _try_to_install(failure: list[str]) -> bool:
    texts: list[str] = []
    with notes.held(texts):
        try:
            is_in_place = startup.set_vram(startup.Settings()).installed
        except RuntimeError as error:  # The job can run without mmgp's allocator.
            texts.append(f"mmgp's VRAM allocator is skipped. {error}")
            is_in_place = False
    (_held_notes if is_in_place else failure).extend(texts)
    if is_in_place and INSTALLATION.core is not None:
        prepare_recording(INSTALLATION.core)
        INSTALLATION.on_first_request = _wake
    return is_in_place


def _as_cuda_starts() -> None:
    if INSTALLATION.mode is None and not _try_to_install(_held_notes):
        _tell_held_notes()


def _wake() -> None:
    with notes.held(_held_notes):
        startup.start_agent()
        if INSTALLATION.core is not None:
            recording.begin(INSTALLATION.core)
    _tell_held_notes()


def _tell_held_notes() -> None:
    if _held_notes:
        callbacks.warn(" ".join(_held_notes))
        _held_notes.clear()
