"""The library vmm_alloc, which needs neither torch nor a GPU to load."""

import contextlib
import ctypes
from array import array
from pathlib import Path
from typing import NamedTuple

from mmgp.errors import RamShortError, UnavailableError
from mmgp.native import abi, core_parts, paging_abi
from mmgp.native.libraries import NativeLibrary


class ShortageError(RuntimeError):
    """The allocator is out of VRAM."""


_ERRORS: dict[int, type[Exception]] = {
    abi.Result.OUT_OF_MEMORY: ShortageError,
    abi.Result.INVALID_ARGUMENT: ValueError,
    abi.Result.OUT_OF_RAM: RamShortError,
}


def library_path() -> Path:
    """The path of this platform's vmm_alloc. A checkout has none until its first use compiles it."""
    return Path(Library._loaded._name) if Library._loaded else NativeLibrary("vmm_alloc").path()


class Library:
    _loaded: ctypes.CDLL | None = None  # A process must not get a second copy, which would have its own accounts.

    def __init__(self) -> None:
        self.functions = Library._loaded = Library._loaded or NativeLibrary("vmm_alloc").load()
        self.path = Path(self.functions._name)
        if not hasattr(self.functions, "mmgp_vmm_abi"):
            raise UnavailableError(f"{self.path} is not mmgp's library. Reinstall mmgp from its repository.")
        abi.declare(self.functions, abi.VERSION_FUNCTIONS)
        self.version: str = self.functions.mmgp_vmm_version().decode()
        if (number := self.functions.mmgp_vmm_abi()) != abi.NUMBER:
            raise UnavailableError(
                f"{self.path} is vmm_alloc {self.version} with ABI {number}, but this package needs ABI {abi.NUMBER}. "
                "Reinstall mmgp from its repository."
            )
        abi.declare(self.functions, {**abi.FUNCTIONS, **paging_abi.FUNCTIONS}, raise_on_error)

    def estimate_paging(self, records: "array[int]", vram: int, bus_rate: float, runs: int) -> paging_abi.Estimate:
        """Plays a recorded job through the pager, on a simulated GPU of its own."""
        count = len(records) * records.itemsize // ctypes.sizeof(paging_abi.Record)
        estimate, lines = paging_abi.Estimate(), (paging_abi.Record * count).from_buffer(records)
        self.functions.mmgp_estimate_paging(lines, count, vram, bus_rate, runs, estimate)
        return estimate


def raise_on_error(result: int, *unused: object) -> int:
    """ctypes calls this after each function that returns a result code, in the thread that made the call."""
    if result != abi.Result.OK:
        assert Library._loaded is not None
        raise _ERRORS.get(result, RuntimeError)(Library._loaded.mmgp_last_error().decode(errors="replace"))
    return result


class PluginFunctions(NamedTuple):
    """The addresses of the functions that PyTorch's CUDAPluggableAllocator takes."""

    allocate: int
    free: int
    record_stream: int
    empty_cache: int
    set_fraction: int
    begin_pool: int
    end_pool: int
    release_pool: int


class Core:
    """An allocator: on NVIDIA's driver, or on a simulated GPU with `simulated_vram` free bytes."""

    def __init__(self, library: Library, policy: abi.Policy | None = None, simulated_vram: int | None = None) -> None:
        self.library = library
        self._c = library.functions
        self.handle = ctypes.c_void_p()
        if simulated_vram is None:
            self._c.mmgp_open(policy, self.handle)
        else:
            self._c.mmgp_open_simulated(policy, simulated_vram, self.handle)
        self.limits = core_parts.Limits(self._c, self.handle)
        self.pressure = core_parts.Pressure(self._c, self.handle)
        self.paging = core_parts.Paging(self._c, self.handle)
        self.regions = core_parts.Regions(self._c, self.handle)
        self.pools = core_parts.Pools(self._c, self.handle)
        self.graphs = core_parts.Graphs(self._c, self.handle)
        self.output_plans = core_parts.OutputPlans(self._c, self.handle)
        self.sharing = core_parts.Sharing(self._c, self.handle)
        self.host = core_parts.Host(self._c, self.handle)
        self.stats = core_parts.Stats(self._c, self.handle)
        self.telemetry = core_parts.Telemetry(self._c, self.handle)

    def close(self) -> None:
        self._c.mmgp_close(self.handle)
        self.handle.value = None  # The parts share this object.

    def allocate(self, size: int, stream: abi.Stream) -> int:
        self._c.mmgp_allocate(self.handle, size, stream, result := abi.Receipt())
        return int(result.address)

    def free(self, address: int) -> None:
        self._c.mmgp_free(self.handle, address, abi.Receipt())

    def record_stream(self, address: int, stream: abi.Stream) -> None:
        self._c.mmgp_record_stream(self.handle, address, stream)

    def enter_plain(self) -> None:
        self._c.mmgp_enter_plain(self.handle)

    def leave_plain(self) -> None:
        self._c.mmgp_leave_plain(self.handle)

    def block_at(self, address: int) -> abi.Piece | None:
        """Returns the live block that starts at `address`, if there is one."""
        try:
            self._c.mmgp_find_block(self.handle, address, block := abi.Piece())
        except ValueError:
            return None
        return block

    def memory(self, device: int) -> abi.Memory:
        self._c.mmgp_get_memory(self.handle, device, memory := abi.Memory())
        return memory

    def relax_thread(self) -> None:
        """Keeps this thread's CUDA calls from invalidating another thread's capture, once the driver has started.

        mmgp's own threads need it, because Python's garbage collector may destroy a CUDA graph in any thread.
        """
        with contextlib.suppress(RuntimeError, ValueError):
            self._c.mmgp_relax_thread(self.handle)

    def attach_plugin(self, throw_out_of_memory: abi.FunctionPointer | None) -> PluginFunctions:
        """Makes this the allocator behind the functions that it returns."""
        c = self._c
        c.mmgp_plugin_attach(self.handle, throw_out_of_memory)
        return PluginFunctions(
            allocate=_address_of(c.mmgp_plugin_allocate),
            free=_address_of(c.mmgp_plugin_free),
            record_stream=_address_of(c.mmgp_plugin_record_stream),
            empty_cache=_address_of(c.mmgp_plugin_empty_cache),
            set_fraction=_address_of(c.mmgp_plugin_set_fraction),
            begin_pool=_address_of(c.mmgp_plugin_begin_pool),
            end_pool=_address_of(c.mmgp_plugin_end_pool),
            release_pool=_address_of(c.mmgp_plugin_release_pool),
        )

    def simulated_stream(self) -> abi.Stream:
        self._c.mmgp_simulated_stream(self.handle, stream := abi.Stream())
        return stream

    def simulated_usage(self) -> abi.DriverUsage:
        self._c.mmgp_simulated_usage(self.handle, usage := abi.DriverUsage())
        return usage


def _address_of(function: abi.FunctionPointer) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
