"""The process's pinned RAM, which can be used whether or not mmgp is PyTorch's CUDA allocator."""

import contextlib
import threading

from mmgp.errors import UnavailableError
from mmgp.native import abi
from mmgp.native.vmm_alloc import Core, Library


def open_core(library: Library, policy: abi.Policy | None = None) -> Core:
    try:
        return Core(library, policy)
    except RuntimeError as error:
        raise UnavailableError(f"{error}. Install or update NVIDIA's driver.") from None


class HostMemory:
    """All of a process's cores share one account of pinned RAM, so any of them can serve it."""

    def __init__(self) -> None:
        self._core: Core | None = None
        self._reclaim_hook: abi.FunctionPointer | None = None
        self._lock = threading.RLock()

    def attach(self, core: Core) -> None:
        """Uses this core from now on."""
        with self._lock:
            core.host.set_reclaim_hook(self._reclaim_hook)
            self._core = core

    def core(self) -> Core:
        """Returns the installed core. Before the install it opens one that only pins RAM and maps shared tensors."""
        with self._lock:
            if (core := self._core) is None:
                self.attach(core := open_core(Library()))
            return core

    def set_reclaim_hook(self, function: abi.FunctionPointer) -> None:
        """Sets the native function that empties a cache before a request for pinned RAM is refused."""
        with self._lock:
            self._reclaim_hook = function
            if self._core is not None:
                with contextlib.suppress(RuntimeError):  # A forked child can neither spill nor pin.
                    self._core.host.set_reclaim_hook(function)

    def check_pressure(self) -> None:
        """Gives cached pinned RAM back if RAM is short."""
        if self._core is not None:
            with contextlib.suppress(RuntimeError):  # A GPU that has failed cannot be waited for.
                self._core.host.release_cache_if_ram_is_short()

    def total_ram(self) -> int:
        """Returns the machine's RAM, or its container's limit."""
        return self.core().host.total_ram()

    def capped_bytes(self) -> int:
        """Returns the pinned RAM that counts against a cap, which is all but PyTorch's own pinned tensors."""
        return sum(nbytes for owner, (_, nbytes) in self.pinned_by_owner().items() if owner != "pin_memory")

    def pinned_by_owner(self) -> dict[str, tuple[int, int]]:
        """Returns `{owner: (blocks, bytes)}`, without opening a core."""
        if self._core is not None:
            with contextlib.suppress(RuntimeError):  # A forked child has no pinned RAM.
                return self._core.host.pinned_by_owner()
        return {}


HOST_MEMORY = HostMemory()
