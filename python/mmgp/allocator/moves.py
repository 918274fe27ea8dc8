"""Live tensors that move between VRAM and RAM, and keep their addresses.

Each move waits for the GPU. Until it returns, no other thread may launch work on the tensors that it concerns.
"""

import itertools
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from mmgp._install.installation import INSTALLATION
from mmgp._torch.devices import Device, index_of
from mmgp.allocator import events
from mmgp.allocator.graphs.warmup import normal_allocations
from mmgp.native.vmm_alloc import ShortageError
from mmgp.sizes import in_words


@dataclass
class _Region:
    number: int
    asleep: bool = False


_regions: dict[str, _Region] = {}
_numbers = itertools.count(1)


@contextmanager
def region(name: str) -> Iterator[None]:
    """This thread's new tensors belong to the region, which can `sleep` and `wake`. The innermost one counts.

    A graph's capture, a MemPool and `plain_allocations` take precedence.
    """
    if not isinstance(name, str):
        raise TypeError(f"a region's name must be text, not {name!r}")
    known, core = _regions.setdefault(name, _Region(next(_numbers))), INSTALLATION.core
    if known.asleep:
        raise RuntimeError(f"The region {name!r} is asleep. Call mmgp.wake({name!r}) first.")
    if core is None:
        yield
        return
    before = core.regions.swap_current(0)
    try:
        _make_workspaces()
        core.regions.swap_current(known.number)
        yield
    finally:
        core.regions.swap_current(before)


def sleep(name: str, keep: bool = True) -> int:
    """Gives up the region's VRAM, and returns how many bytes. The contents go to RAM, or without `keep` are dropped."""
    known, core = _find(name), INSTALLATION.core
    if not isinstance(keep, bool):
        raise ValueError(f"keep must be True or False, not {keep!r}")
    if core is None:
        warnings.warn(f"The region {name!r} keeps its VRAM: mmgp is not installed.", RuntimeWarning, stacklevel=2)
        return 0
    freed = core.regions.sleep(known.number, keep)
    known.asleep = True
    events.record("sleep", f"{name} gave up {in_words(freed)}", region=name, size=freed, keep=keep)
    return freed


def wake(name: str) -> int:
    """Brings the region back into VRAM, and returns how many bytes. If there is no room, it stays asleep."""
    known, core = _find(name), INSTALLATION.core
    if core is None:
        return 0
    try:
        taken = core.regions.wake(known.number)
    except ShortageError as error:
        raise sys.modules["torch"].cuda.OutOfMemoryError(f"{error} The region {name!r} is still asleep.") from None
    known.asleep = False
    events.record("wake", f"{name} took {in_words(taken)}", region=name, size=taken)
    return taken


def unspill(device: Device = None) -> int:
    """Brings what live tensors have in RAM into whatever VRAM is free, and returns the bytes moved."""
    if INSTALLATION.core is None:
        return 0
    index = index_of(device)
    moved = INSTALLATION.core.pressure.unspill(index)
    if moved:
        events.record("vram recovery", f"{in_words(moved)} came back to GPU {index}", size=moved, device=index)
    return moved


def _make_workspaces() -> None:
    """Makes cuBLAS and cuBLASLt allocate their workspaces now, so that those do not sleep with a region.

    They allocate them at a stream's first matrix product, and keep them.
    """
    import torch

    with suppress(RuntimeError), normal_allocations():  # Whatever fails here fails again where it is needed.
        if not torch.cuda.is_current_stream_capturing():
            square = torch.empty(16, 16, dtype=torch.float16, device="cuda")
            torch.addmm(square[0], square @ square, square)


def _find(name: str) -> _Region:
    if name not in _regions:
        raise ValueError(f"There is no region {name!r}. The known ones are {sorted(_regions)}.")
    return _regions[name]
