"""The library vmm_alloc, which needs neither torch nor a GPU to load."""

import ctypes
from pathlib import Path
from typing import Any

from mmgp.errors import RamShortError, UnavailableError
from mmgp.native import abi
from mmgp.native.libraries import Wanted


def library_path() -> Path:
    """The path of this platform's vmm_alloc. A checkout has none until its first use compiles it."""
    return Path(Library._loaded._name) if Library._loaded else Wanted("vmm_alloc").path()


class Library:
    _loaded: ctypes.CDLL | None = None  # A process must not get a second copy, which would have its own accounts.

    def __init__(self) -> None:
        self.functions = Library._loaded = Library._loaded or Wanted("vmm_alloc").load()
        self.path = Path(self.functions._name)
        if not hasattr(self.functions, "mmgp_vmm_abi"):
            raise UnavailableError(f"{self.path} is not mmgp's library. Reinstall mmgp from its repository.")
        self.functions.mmgp_vmm_version.restype = ctypes.c_char_p
        self.version: str = self.functions.mmgp_vmm_version().decode()
        if (number := self.functions.mmgp_vmm_abi()) != abi.NUMBER:
            raise UnavailableError(
                f"{self.path} is vmm_alloc {self.version} with ABI {number}, but this package needs ABI {abi.NUMBER}. "
                "Reinstall mmgp from its repository."
            )
        self.functions.mmgp_last_error.restype = ctypes.c_char_p
        self.functions.mmgp_close.argtypes = (ctypes.c_void_p,)
        for name, parameters in abi.FUNCTIONS.items():
            getattr(self.functions, name).argtypes = parameters

    def check(self, result: int) -> None:
        if result != abi.OK:
            kinds = {abi.OUT_OF_MEMORY: ShortageError, abi.INVALID_ARGUMENT: ValueError, abi.OUT_OF_RAM: RamShortError}
            raise kinds.get(result, RuntimeError)(self.functions.mmgp_last_error().decode(errors="replace"))


class ShortageError(RuntimeError):
    """VRAM is short."""


class Core:
    """An allocator: on NVIDIA's driver, or on a simulated GPU with `simulated_vram` free bytes."""

    def __init__(self, library: Library, policy: abi.Policy | None = None, simulated_vram: int | None = None) -> None:
        self.library = library
        self.handle = ctypes.c_void_p()
        if simulated_vram is None:
            library.check(library.functions.mmgp_open(policy, self.handle))
        else:
            library.check(library.functions.mmgp_open_simulated(policy, simulated_vram, self.handle))

    def close(self) -> None:
        self.library.functions.mmgp_close(self.handle)
        self.handle = ctypes.c_void_p()

    def allocate(self, size: int, stream: abi.Stream) -> int:
        receipt = abi.Receipt()
        self.call("mmgp_allocate", size, stream, receipt)
        return int(receipt.address)

    def free(self, address: int) -> None:
        self.call("mmgp_free", address, abi.Receipt())

    def enter_plain(self) -> None:
        self.call("mmgp_enter_plain")

    def leave_plain(self) -> None:
        self.call("mmgp_leave_plain")

    def relax_thread(self) -> None:
        """For a thread of mmgp's own. Python's collector may run there, and destroy a graph during another's capture.

        It has no effect until the driver has started.
        """
        self.library.functions.mmgp_relax_thread(self.handle)

    def set_limit(self, nbytes: int, share: float) -> None:
        self.call("mmgp_set_limit", nbytes, share)

    def set_pressure_callback(self, callback: object) -> None:
        """`callback` is an abi.PressureCallback, which must live for as long as it might be running."""
        self.call("mmgp_set_pressure_callback", callback)

    def counters(self, device: int) -> abi.Counters:
        counters = abi.Counters()
        self.call("mmgp_get_counters", device, counters)
        return counters

    def fraction(self, device: int) -> float:
        fraction = ctypes.c_double()
        self.call("mmgp_get_fraction", device, fraction)
        return fraction.value

    def reset_peaks(self, device: int) -> None:
        self.call("mmgp_reset_peaks", device)

    def reset_totals(self, device: int) -> None:
        self.call("mmgp_reset_totals", device)

    def reset_mark(self, device: int) -> None:
        self.call("mmgp_reset_mark", device)

    def memory(self, device: int) -> abi.Memory:
        memory = abi.Memory()
        self.call("mmgp_get_memory", device, memory)
        return memory

    def simulated_stream(self) -> abi.Stream:
        stream = abi.Stream()
        self.call("mmgp_simulated_stream", stream)
        return stream

    def simulated_usage(self) -> abi.DriverUsage:
        usage = abi.DriverUsage()
        self.call("mmgp_simulated_usage", usage)
        return usage

    def block_at(self, address: int) -> abi.Piece | None:
        """The live block that starts there."""
        block = abi.Piece()
        try:
            self.call("mmgp_find_block", address, block)
        except ValueError:
            return None
        return block

    def call(self, name: str, *arguments: Any) -> None:
        """Any of abi.FUNCTIONS that takes an allocator."""
        self.library.check(getattr(self.library.functions, name)(self.handle, *arguments))

    def ask(self, name: str, *arguments: Any) -> int:
        """The same, for one whose last parameter receives an integer."""
        answer = abi.FUNCTIONS[name][-1]._type_()
        self.call(name, *arguments, answer)
        return int(answer.value)
