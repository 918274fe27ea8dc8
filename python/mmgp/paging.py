"""Paging, which `spill=True` turns on: what it has had to leave in place, and how to let it move more."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mmgp._install.installation import INSTALLATION
from mmgp._install.paging import check_package
from mmgp._torch.devices import Device, index_of

__all__ = ["Fixed", "checking", "fixed", "vouch_for"]


@dataclass(frozen=True)
class Fixed:
    """Live storages that stay in place for one reason. `line` is `file:number`, or empty if it is not known."""

    reason: str
    line: str
    storages: int
    nbytes: int


def fixed(device: Device = None) -> list[Fixed]:
    """Lists what cannot be paged, because somebody may have kept its address. The largest comes first."""
    if INSTALLATION.core is None:
        return []
    index = index_of(device)
    found = [Fixed(*site[1:]) for site in INSTALLATION.core.paging.sites() if site.device == index and site.storages]
    return sorted(found, key=lambda each: -each.nbytes)


def vouch_for(*packages: str) -> None:
    """Promises that these packages, and custom operators in namespaces of these names, keep no tensor's address.

    They may only pass one to a kernel at once, on the current stream. A wrong promise corrupts tensors, so try it with
    `checking`. What is fixed already stays so. Before PyTorch 2.13 it does not cover C++ that takes an address outside
    an operator, whose caller cannot be told.
    """
    for package in packages:
        check_package(package)
    for package in packages:
        INSTALLATION.pager.vouch_for(package)


@contextmanager
def checking() -> Iterator[None]:
    """Evicts every storage before each operator, and overwrites the VRAM that it leaves. It is very slow.

    So code that keeps an address unnoticed gives wrong results at once, instead of rarely.
    """
    before = INSTALLATION.set_checking(True)
    try:
        yield
    finally:
        INSTALLATION.set_checking(before)
