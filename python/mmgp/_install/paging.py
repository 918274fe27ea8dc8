"""Connects PyTorch to the installed core's pager."""

import atexit
import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from mmgp import variables, wrappers
from mmgp._install.address_claims import LAUNCHERS, AddressClaims
from mmgp._telemetry.recorder import VRAM
from mmgp._torch import callbacks
from mmgp.native.pager import Method, PagerLibrary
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
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            library.connect(core, self._claims.of_caller, torch.empty(0, device="cpu"), on_cpu)
        self.library = library
        callbacks.guard_entry(self._claims.of_caller)
        VRAM.open(core.library)  # A site's line comes from the stacks that the ledger can read.
        for package in self._vouched:
            library.vouch(package)
        _watch_addresses(torch, library)
        _watch_the_profiler(torch.autograd.profiler, library)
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


def _watch_the_profiler(profiler: Any, library: PagerLibrary) -> None:
    """The library also notices a profiler itself, but only at the first operator that is no view."""
    on_start = profiler._run_on_profiler_start

    def show_and_start() -> None:
        library.show_operators()
        on_start()

    profiler._run_on_profiler_start = show_and_start


def _watch_addresses(torch: Any, library: PagerLibrary) -> None:
    """Makes each of Python's ways to an address tell the pager first."""
    library.wrap(Method.TENSOR_DATA_PTR, torch.Tensor, "data_ptr")
    if hasattr(torch.Tensor, "const_data_ptr"):
        library.wrap(Method.TENSOR_CONST_DATA_PTR, torch.Tensor, "const_data_ptr")
    library.wrap(Method.STORAGE_DATA_PTR, torch.UntypedStorage, "data_ptr")
    library.wrap(Method.STORAGE_RESIZE, torch.UntypedStorage, "resize_")

    def fixing(function: Callable[..., Any], reason: str) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*arguments: Any, **options: Any) -> Any:
            for each in arguments[:1]:
                with torch._C.DisableTorchFunction():
                    tensors = wrappers.leaves(each) if isinstance(each, torch.Tensor) else ()
                    storages = [one.untyped_storage() for one in tensors if torch._C._has_storage(one)]
                for storage in [each] if isinstance(each, torch.UntypedStorage) else storages:
                    library.fix(storage._cdata, reason)
            return function(*arguments, **options)

        return wrapper

    exported = "it was exported through DLPack"
    torch.Tensor.__dlpack__ = fixing(torch.Tensor.__dlpack__, exported)
    torch.to_dlpack = torch.utils.dlpack.to_dlpack = fixing(torch.utils.dlpack.to_dlpack, exported)
    storage_class = torch.UntypedStorage
    storage_class._share_cuda_ = fixing(storage_class._share_cuda_, "it was shared with another process")
