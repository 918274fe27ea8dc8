"""Connects PyTorch to the installed core's pager."""

import atexit
import contextlib
import sys

from mmgp import variables
from mmgp._install import pager_patches
from mmgp._install.address_claims import LAUNCHERS, AddressClaims
from mmgp._telemetry.recorder import VRAM
from mmgp._torch import callbacks
from mmgp.native.pager import PagerLibrary
from mmgp.native.paging_abi import Paging
from mmgp.native.pytorch import Torch
from mmgp.native.vmm_alloc import Core


def parse_packages(text: str) -> list[str]:
    names = text.replace(",", " ").split()
    for name in names:
        check_package(name)
    return names


def check_package(name: object) -> None:
    if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(f"{name!r} is not the name of a package or a module")


class PagerConnection:
    """Until `connect`, it only remembers its settings, and PyTorch is untouched."""

    def __init__(self) -> None:
        self.library: PagerLibrary | None = None
        self._claims = AddressClaims()
        self._vouched = [*LAUNCHERS, "transformers"]

    def connect(self, core: Core, on_cpu: bool = False, library: PagerLibrary | None = None) -> None:
        """Raises UnavailableError, and changes nothing, if this PyTorch cannot have the pager."""
        if self.library is not None:
            return
        torch = sys.modules["torch"]
        for package in variables.read(variables.VOUCH, parse_packages) or ():
            self.vouch_for(package)
        library = library or PagerLibrary(Torch.installed(), core.library)
        VRAM.has_pager = True
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            library.connect(core, self._claims.of_caller, torch.empty(0, device="cpu"), on_cpu)
        self.library = library
        callbacks.guard_entry(self._claims.of_caller)
        VRAM.open(core.library)  # A site's line comes from the stacks that the ledger can read.
        for package in self._vouched:
            library.vouch(package)
        pager_patches.apply(torch, library)
        atexit.register(self._stop)

    def set_mode(self, mode: Paging) -> None:
        if self.library is not None:
            self.library.set_mode(mode)

    def vouch_for(self, package: str) -> None:
        self._claims.vouch_for(package)
        self._vouched.append(package)
        if self.library is not None:
            self.library.vouch(package)

    def _stop(self) -> None:
        """Runs at exit, and waits for a thread that may be pinning RAM."""
        with contextlib.suppress(RuntimeError):  # A forked child has no such thread.
            self.set_mode(Paging.OFF)
