"""The weights' bytes in RAM, which are the master copy."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

if TYPE_CHECKING:
    from mmgp.offload.weights.device_copy import Copy

ALIGNMENT = 512  # As PyTorch's allocator aligns. Libraries choose kernels, and so results, by alignment.


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Home(NamedTuple):
    """It is replaced whole, so that a Ctrl-C cannot leave half of one."""

    ram: torch.Tensor
    start: int
    is_pinned: bool
    is_borrowed: bool = False  # The storage that the model came with, which others may share.


class Span:
    """The bytes of one tensor, or of several that overlap."""

    parcel: "Parcel"
    offset: int  # In the parcel.

    def __init__(self, home: Home, nbytes: int) -> None:
        self.home = home
        self.nbytes = nbytes

    @property
    def host(self) -> torch.Tensor:
        return self.home.ram[self.home.start : self.home.start + self.nbytes]

    def pageable_copy(self) -> Home:
        with torch.inference_mode(False):
            return Home(self.host.clone(), 0, False)

    def move_to(self, ram: torch.Tensor, start: int) -> None:
        """Into pinned RAM."""
        ram[start : start + self.nbytes].copy_(self.host)
        self.home = Home(ram, start, True)


class Slot(NamedTuple):
    """Where a module keeps a weight: a key of one of its dicts, or an attribute of a quantized tensor."""

    holder: Any
    key: str
    is_recast: bool  # diffusers widens it for each call and narrows it again, which is no edit.

    @property
    def table(self) -> dict[str, Any]:
        return self.holder if isinstance(self.holder, dict) else vars(self.holder)


class Parcel:
    """The spans that go to the GPU together: one layer's, or all of a model's tiny ones."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = spans
        self.slots: list[Slot] = []
        self.copy: Copy | None = None  # At most one is in use, so that an edit has only one place to go.
        self.edition = 0  # Bytes that were uploaded under an earlier one are stale.
        self.nbytes = 0
        for span in spans:
            span.parcel, span.offset = self, self.nbytes
            self.nbytes += aligned(span.nbytes)

    @property
    def is_pinned(self) -> bool:
        return all(span.home.is_pinned for span in self.spans)

    @property
    def is_resident(self) -> bool:
        return self.copy is not None and self.copy.is_resident


def bytes_in(parcels: Iterable[Parcel]) -> int:
    return sum(parcel.nbytes for parcel in parcels)
