"""`mmgp.install`: every part that this machine can have, in one call."""

import functools
import os
import sys
from dataclasses import dataclass
from typing import Literal

from mmgp import agent, allocator, notes
from mmgp.allocator.installation import INSTALLATION
from mmgp.allocator.settings import parse_limit
from mmgp.errors import UnavailableError


@dataclass(frozen=True)
class Part:
    name: str
    installed: bool
    detail: str


@dataclass(frozen=True, repr=False)
class Report:
    """What `install` did. Print it."""

    parts: tuple[Part, ...]

    def __repr__(self) -> str:
        return "\n".join(f"{part.name}: {'on' if part.installed else 'off'}. {part.detail}" for part in self.parts)


def install(*, spill: bool | Literal["auto"] = "auto", ram: bool = True, vram_limit: int | str | None = None) -> Report:
    """Makes tensors come from mmgp. Call it before CUDA starts; a later call applies changed settings.

    `vram_limit` caps what the process reserves on each GPU: bytes, or text such as "12GiB" or "80%". 0 lifts the cap,
    and None leaves it as it is. A part that the machine cannot have is skipped with a warning. With `spill`, what does
    not fit goes to RAM. "auto" turns that on where the driver would spill anyway, and otherwise leaves it as it is.
    `ram=False` leaves CPU tensors to PyTorch.
    """
    if not isinstance(spill, bool) and spill != "auto":
        raise ValueError(f'spill must be True, False or "auto", not {spill!r}')
    if not isinstance(ram, bool):
        raise ValueError(f"ram must be True or False, not {ram!r}")
    if vram_limit is not None:
        parse_limit(vram_limit)
    with notes.gathered():
        return Report((_set_vram(spill, vram_limit), _start_timeline(), _set_ram(ram), _start_agent()))


def _set_vram(spill: bool | Literal["auto"], vram_limit: int | str | None) -> Part:
    is_first = allocator.active is None
    try:
        allocator.install()
    except UnavailableError as reason:
        return _skip("VRAM allocator", reason)
    if spill != "auto" or (is_first and _driver_spills()):
        INSTALLATION.set_spill(spill is not False)
    if vram_limit is not None:
        allocator.set_vram_limit(vram_limit)
    return Part("VRAM allocator", True, allocator.describe())


def _set_ram(wanted: bool) -> Part:
    """It keeps the settings of an earlier `ram.install`."""
    if allocator.ram.active:
        allocator.ram.set_enabled(wanted)
    elif wanted:
        try:
            allocator.ram.install()
        except UnavailableError as reason:
            return _skip("RAM allocator", reason)
    return Part("RAM allocator", wanted, allocator.ram.describe())


def _start_agent() -> Part:
    try:
        agent.start()
    except Exception as reason:  # The job can do without it.
        return _skip("Agent", reason)
    return Part("Agent", True, "`mmgp dashboard` or mmgp.dashboard.serve() shows this process.")


def _skip(name: str, reason: Exception) -> Part:
    notes.tell(f"mmgp's {name} is skipped. {reason}")
    return Part(name, False, str(reason))


def _driver_spills() -> bool:
    """On Windows and under WSL, which reaches the GPU through this device."""
    return sys.platform == "win32" or os.path.exists("/dev/dxg")


@functools.cache
def _start_timeline() -> Part:
    allocator.events.start()
    return Part("Timeline", True, "Events go to mmgp.allocator.events.")
