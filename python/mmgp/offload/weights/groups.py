"""Describes the master copy of the weights, which is in RAM, and the groups in which they are uploaded."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

# This is the alignment of PyTorch's allocator. Libraries choose kernels by alignment, so another one could change
# results.
ALIGNMENT = 512


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class HostLocation(NamedTuple):
    """Tells where a slice's bytes are in RAM. It is immutable, so that Ctrl-C cannot leave one half updated."""

    ram: torch.Tensor
    start: int
    is_pinned: bool
    is_original: bool = False  # The model came with this storage, so other tensors may share it.


class HostSlice:
    """The bytes in RAM of one tensor, or of several tensors that overlap."""

    def __init__(self, location: HostLocation, nbytes: int) -> None:
        self.location = location
        self.nbytes = nbytes
        self.group = UNGROUPED
        self.offset = 0  # The slice starts at this byte of its group's copy on the GPU.

    @property
    def tensor(self) -> torch.Tensor:
        return self.location.ram[self.location.start : self.location.start + self.nbytes]

    def pageable_copy(self) -> HostLocation:
        with torch.inference_mode(False):
            return HostLocation(self.tensor.clone(), 0, False)

    def move_to(self, ram: torch.Tensor, start: int) -> None:
        """Copies the bytes to offset `start` of `ram`, which must be pinned, and makes that their location."""
        ram[start : start + self.nbytes].copy_(self.tensor)
        self.location = HostLocation(ram, start, True)


class Slot(NamedTuple):
    """A place where a module keeps a weight: a key of one of its dicts, or an attribute of a quantized tensor."""

    module: torch.nn.Module
    root: dict[str, Any]
    path: tuple[str, ...]  # These names lead from `root` through nested wrappers, which `Module.to` makes anew.
    key: str
    is_recast: bool  # diffusers casts the weight up for each call and down again, which is not an edit.

    @property
    def table(self) -> dict[str, Any]:
        table = self.root
        for name in self.path:
            table = getattr(table.get(name), "__dict__", {})
        return table


class WeightGroup:
    """The slices that are uploaded together: the large weights of one module, or all tiny weights of a model.

    A group of the first kind is called a layer.
    """

    def __init__(self, slices: Sequence[HostSlice], owner: str) -> None:
        self.slices = slices
        self.owner = owner  # Messages call the group's model by this name.
        self.slots: list[Slot] = []
        self.version = 0  # Each edit increases it, which marks earlier uploads as stale.
        self.nbytes = 0
        for host_slice in slices:
            host_slice.group, host_slice.offset = self, self.nbytes
            self.nbytes += aligned(host_slice.nbytes)

    @property
    def is_pinned(self) -> bool:
        return all(host_slice.location.is_pinned for host_slice in self.slices)

    @property
    def pageable_bytes(self) -> int:
        """A layer that has got an adapter is pinned in part."""
        return sum(aligned(each.nbytes) for each in self.slices if not each.location.is_pinned)

    def dissolve(self) -> None:
        """Unlinks the group from its slices, so that each one's RAM is freed as soon as no placeholder needs it."""
        for host_slice in self.slices:
            host_slice.group, host_slice.offset = UNGROUPED, 0
        self.slots, self.slices = [], ()


# No model has this group. Its members are uploaded anew for each operation, which is slow, and always right.
UNGROUPED = WeightGroup((), "the model")


def bytes_in(groups: Iterable[WeightGroup]) -> int:
    return sum(group.nbytes for group in groups)
