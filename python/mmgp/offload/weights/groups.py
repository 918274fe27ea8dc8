"""The weights' bytes in RAM, which are the master copy."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

ALIGNMENT = 512  # As PyTorch's allocator aligns. Libraries choose kernels, and so results, by alignment.


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class HostLocation(NamedTuple):
    """It is replaced whole, so that a Ctrl-C cannot leave half of one."""

    ram: torch.Tensor
    start: int
    is_pinned: bool
    is_original: bool = False  # The storage that the model came with, which others may share.


class HostSlice:
    """The bytes of one tensor, or of several that overlap."""

    group: "WeightGroup"
    offset: int  # In the parcel.

    def __init__(self, location: HostLocation, nbytes: int) -> None:
        self.location = location
        self.nbytes = nbytes

    @property
    def tensor(self) -> torch.Tensor:
        return self.location.ram[self.location.start : self.location.start + self.nbytes]

    def pageable_copy(self) -> HostLocation:
        with torch.inference_mode(False):
            return HostLocation(self.tensor.clone(), 0, False)

    def move_to(self, ram: torch.Tensor, start: int) -> None:
        """Into pinned RAM."""
        ram[start : start + self.nbytes].copy_(self.tensor)
        self.location = HostLocation(ram, start, True)


class Slot(NamedTuple):
    """Where a module keeps a weight: a key of one of its dicts, or an attribute of a quantized tensor."""

    holder: Any
    key: str
    is_recast: bool  # diffusers widens it for each call and narrows it again, which is no edit.

    @property
    def table(self) -> dict[str, Any]:
        return self.holder if isinstance(self.holder, dict) else vars(self.holder)


class WeightGroup:
    """The spans that go to the GPU together: one layer's, or all of a model's tiny ones."""

    def __init__(self, slices: Sequence[HostSlice]) -> None:
        self.slices = slices
        self.slots: list[Slot] = []
        self.version = 0  # Bytes that were uploaded under an earlier one are stale.
        self.nbytes = 0
        for host_slice in slices:
            host_slice.group, host_slice.offset = self, self.nbytes
            self.nbytes += aligned(host_slice.nbytes)

    @property
    def is_pinned(self) -> bool:
        return all(host_slice.location.is_pinned for host_slice in self.slices)


def bytes_in(groups: Iterable[WeightGroup]) -> int:
    return sum(group.nbytes for group in groups)
