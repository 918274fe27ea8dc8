"""`mmgp.install`: every part that this machine can have, in one call."""

import functools
from dataclasses import dataclass, replace
from typing import Literal

from mmgp import agent, allocator, notes, variables
from mmgp._install.installation import INSTALLATION
from mmgp._install.paging import parse_packages
from mmgp._install.settings import Spill, parse_headroom, parse_limit, parse_spill
from mmgp.errors import UnavailableError
from mmgp.host import is_under_windows
from mmgp.native.pytorch import Torch
from mmgp.sizes import Size


@dataclass(frozen=True)
class Settings:
    """The VRAM allocator's settings. None leaves a setting as it is."""

    spill: Spill | None = None
    vram_limit: Size | None = None
    headroom: int | None = None

    @staticmethod
    def from_environment() -> "Settings":
        variables.read(variables.VOUCH, parse_packages)
        spill = variables.read(variables.SPILL, parse_spill)
        return Settings(
            spill,
            variables.read(variables.VRAM_LIMIT, parse_limit),
            variables.read(variables.HEADROOM, parse_headroom),
        )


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


def install(
    *,
    spill: bool | Literal["auto", "in_place"] = "auto",
    ram: bool = True,
    vram_limit: int | str | None = None,
    headroom: int | str | None = None,
) -> Report:
    """Makes new tensors come from mmgp, also if CUDA has started. A later call applies changed settings.

    `vram_limit` caps what the process reserves on each GPU: bytes, or text such as "12GiB" or "80%". 0 lifts the cap,
    and None leaves it as it is. `headroom` is the VRAM to leave free on each GPU. With `spill`, idle tensors are paged
    out to RAM when VRAM is short. With "in_place", what does not fit is put in RAM and used there. "auto" turns paging
    on where the driver would spill anyway, and otherwise leaves it as it is. `ram=False` leaves CPU tensors to PyTorch,
    pinned ones too.
    A part that the machine cannot have is skipped with a warning.

    The first call takes what it is not given from MMGP_SPILL, MMGP_VRAM_LIMIT and MMGP_HEADROOM.
    """
    if not isinstance(spill, bool) and spill not in ("auto", "in_place"):
        raise ValueError(f'spill must be True, False, "in_place" or "auto", not {spill!r}')
    if not isinstance(ram, bool):
        raise ValueError(f"ram must be True or False, not {ram!r}")
    settings = Settings(
        None if spill == "auto" else spill,
        None if vram_limit is None else parse_limit(vram_limit),
        None if headroom is None else parse_headroom(headroom),
    )
    with notes.gathered():
        return Report((set_vram(settings), start_timeline(), set_ram(ram), start_agent()))


def set_vram(settings: Settings) -> Part:
    defaults = Settings.from_environment()
    try:
        Torch.installed()  # With MMGP_INSTALL, this import is the first install.
        is_first = allocator.active is None
        allocator.install()
    except UnavailableError as reason:
        return _skip("VRAM allocator", reason)
    if is_first:
        # Only the choice that counts is applied, so that a process which does not page never loads the pager.
        choices = (settings.spill, defaults.spill, True if is_under_windows() else None)
        _apply(replace(defaults, spill=next((each for each in choices if each is not None), None)))
    _apply(replace(settings, spill=None) if is_first else settings)
    return Part("VRAM allocator", True, allocator.describe())


def _apply(settings: Settings) -> None:
    if settings.spill is not None:
        INSTALLATION.set_spill(settings.spill)
    if settings.vram_limit is not None:
        INSTALLATION.set_limit(settings.vram_limit)
    if settings.headroom is not None:
        INSTALLATION.set_headroom(settings.headroom)


def set_ram(wanted: bool) -> Part:
    """Turns the RAM allocator on or off, and keeps the settings of an earlier `ram.install`."""
    pinned = " Pinned tensors come from mmgp too." if INSTALLATION.set_pinning(wanted) else ""
    if allocator.ram.active:
        allocator.ram.set_enabled(wanted)
    elif wanted:
        try:
            allocator.ram.install()
        except UnavailableError as reason:
            return _skip("RAM allocator", reason)
    return Part("RAM allocator", wanted, allocator.ram.describe() + pinned)


def start_agent() -> Part:
    try:
        agent.start()
    except Exception as reason:  # The job can run without this part.
        return _skip("Agent", reason)
    return Part("Agent", True, "`mmgp dashboard` or mmgp.dashboard.serve() shows this process.")


def _skip(name: str, reason: Exception) -> Part:
    notes.tell(f"mmgp's {name} is skipped. {reason}")
    return Part(name, False, str(reason))


@functools.cache
def start_timeline() -> Part:
    allocator.events.start()
    return Part("Timeline", True, "Events go to mmgp.allocator.events.")
