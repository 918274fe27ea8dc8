"""The process's one installed allocator."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from typing import Literal

from mmgp import notes
from mmgp._install import binding, neighbours, plugin, takeover
from mmgp._install.host_memory import HOST_MEMORY, open_core
from mmgp._install.paging import PagerConnection
from mmgp._install.pressure import Pressure
from mmgp._install.settings import Spill
from mmgp._telemetry.notices import Notices
from mmgp._telemetry.recorder import VRAM
from mmgp._torch import requirements, torch_settings
from mmgp._torch.devices import NVML, Device, index_of
from mmgp._torch.driver_probe import Driver
from mmgp.errors import UnavailableError
from mmgp.native import abi
from mmgp.native.paging_abi import Paging
from mmgp.native.pytorch import Torch
from mmgp.native.vmm_alloc import Core, Library
from mmgp.sizes import Size

Mode = Literal["vmm", "expandable"]


class Installation:
    """The VRAM allocator's state. A limit or a pressure callback that is set early takes effect with the install."""

    def __init__(self) -> None:
        self.mode: Mode | None = None
        self.core: Core | None = None
        self.binding: binding.Binding | None = None
        self.limit = Size()
        self.spills = False
        self.pages = False
        self.pager = PagerConnection()
        self._is_checking = False
        self._records_uses = False
        self.pressure = Pressure()
        self.on_first_request: Callable[[], None] | None = None  # This is called just before the first allocation.
        self._notices: Notices | None = None
        self._lock = threading.RLock()

    def install(self, mode: Mode, policy: abi.Policy) -> None:
        Torch.installed()  # With MMGP_INSTALL, the import of torch that this causes installs mmgp.
        with self._lock:
            if self.mode not in (None, mode):
                raise RuntimeError(f'The "{self.mode}" allocator is already installed, and a process has only one.')
            if self.mode == mode:
                return
            driver = requirements.check_machine()
            if mode == "expandable":
                torch_settings.enable_expandable_segments()
            else:
                self._install_vmm(policy, driver)
            self.mode = mode
            if self.binding and self.binding.limitations:
                notes.tell(
                    f"mmgp is PyTorch's plug-in, not its backend, so {self.binding.limitations} {self.binding.reason}"
                )

    def set_limit(self, limit: Size) -> None:
        with self._lock:
            if self.core is not None:
                self.core.limits.set_limit(limit.nbytes, limit.share or 1)
            self.limit = limit

    def set_headroom(self, nbytes: int) -> None:
        if self.core is not None:
            self.core.limits.set_headroom(nbytes)

    def set_pinning(self, is_wanted: bool) -> bool:
        """Returns whether PyTorch's new pinned tensors now come from mmgp."""
        with self._lock:
            backend = self.binding and self.binding.backend
            return bool(self.core and backend and backend.set_pinning(self.core, is_wanted) and is_wanted)

    def set_spill(self, spill: Spill) -> None:
        """Chooses what happens when VRAM is short. Tensors that are in RAM already stay there."""
        with self._lock:
            if self.core is None:
                return
            self.spills = VRAM.spills = bool(spill)
            self.pages = self.spills and spill != "in_place" and self._connect_pager("spills tensors in place")
            # The pager chooses better than lifetime prediction, so under it nothing spills in place ahead of need.
            in_place = abi.Spill.SHORTFALL if self.pages else abi.Spill.AHEAD
            self.core.pressure.set_spill(in_place if spill else abi.Spill.OFF)
            self._update_pager()

    def set_checking(self, is_checking: bool) -> bool:
        """Returns whether the pager was checking before."""
        with self._lock:
            if is_checking and not self.pages:
                raise RuntimeError("Checking needs paging. Call mmgp.install(spill=True) first.")
            before, self._is_checking = self._is_checking, is_checking
            self._update_pager()
            return before

    def record_uses(self, is_wanted: bool) -> None:
        """Makes a trace also tell when tensors are used, whether or not they are paged."""
        with self._lock:
            self._records_uses = is_wanted and self._connect_pager("records no uses")
            self._update_pager()

    def _connect_pager(self, otherwise: str) -> bool:
        if self.core is None or self.binding is None or not self.binding.backend:
            return False
        try:
            self.pager.connect(self.core)
        except UnavailableError as reason:
            notes.tell(f"mmgp cannot have its pager, and so {otherwise}. {reason}")
        return self.pager.library is not None

    def _update_pager(self) -> None:
        if self.pages:
            self.pager.set_mode(Paging.CHECKING if self._is_checking else Paging.ON)
        else:
            self.pager.set_mode(Paging.WATCHING if self._records_uses else Paging.OFF)

    def memory(self, device: Device) -> tuple[int, int]:
        """Returns the VRAM that the allocator may still take on a GPU, and the GPU's size. This starts CUDA."""
        import torch

        torch.cuda.init()  # type: ignore[no-untyped-call]
        index = index_of(device)
        if self.core is None:
            room, total = torch.cuda.mem_get_info(index)
        else:
            memory = self.core.memory(index)
            room, total = memory.room, memory.total
        system_free = NVML.free(index)
        return (room if system_free is None else min(room, system_free)), total

    def _install_vmm(self, policy: abi.Policy, driver: Driver) -> None:
        library = Library()
        chosen = binding.choose(Torch.installed(), library)
        leaves_pools, has_foreign_captures = neighbours.leaves_pools_to_pytorch(), neighbours.have_captures()
        cuda = sys.modules["torch"].cuda
        if not chosen.backend:
            if cuda.is_initialized():
                reason = chosen.reason.rstrip(".")
                raise takeover.refusal(f"only mmgp's backend can take over then, not its plug-in. {reason}")
            requirements.check_plug_in(driver)
        core = open_core(library, policy)
        try:
            if has_foreign_captures:
                core.graphs.expect_hidden_captures()
            if chosen.backend and cuda.is_initialized():
                takeover.install(chosen.backend, core, leaves_pools)
            elif chosen.backend:
                chosen.backend.install(core, leaves_pools)
            else:
                plugin.install(core, chosen.oom_error, self.memory)
        except RuntimeError:
            if cuda.get_allocator_backend() != "mmgp":
                core.close()
            raise
        HOST_MEMORY.attach(core)
        self.core, self.binding = core, chosen
        self.set_limit(self.limit)
        self.pressure.attach(core)
        self._notices = Notices(core, lambda: self.on_first_request and self.on_first_request())
        if VRAM.has_readers:
            VRAM.watch(core)
        self._wrap_mem_get_info()
        with contextlib.suppress(RuntimeError):  # Some PyTorch releases refuse this call inside use_mem_pool.
            cuda.empty_cache()  # This empties the previous allocator's cache, if CUDA has started.

    def _wrap_mem_get_info(self) -> None:
        """Makes torch.cuda.mem_get_info respect the VRAM limit. The original asks the driver, not the allocator."""
        cuda = sys.modules["torch"].cuda

        @functools.wraps(cuda.mem_get_info)
        def mem_get_info(device: Device = None) -> tuple[int, int]:
            return self.memory(device)

        cuda.mem_get_info = cuda.memory.mem_get_info = mem_get_info


INSTALLATION = Installation()
