"""Which GPU an argument means, and what NVML says about it."""

import contextlib
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from mmgp._torch import driver_probe

if TYPE_CHECKING:
    import torch

Device: TypeAlias = "int | str | torch.device | None"

# These are the bytes a second of one PCIe lane, by generation.
_LANE_RATES = {1: 250e6, 2: 500e6, 3: 985e6, 4: 1969e6, 5: 3938e6, 6: 7563e6}


def index_of(device: Device) -> int:
    """Returns a device's index, without starting CUDA. None, or a device with no index, means the current one."""
    import torch

    index: int | None = None
    if isinstance(device, numbers.Integral) and not isinstance(device, bool):
        index = int(device)
    elif device is not None:
        try:
            named = torch.device(device)
        except (RuntimeError, TypeError):
            raise ValueError(f"{device!r} is not a device") from None
        if named.type != "cuda":
            raise ValueError(f"{device!r} is not a CUDA device")
        index = named.index
    if index is None:
        return torch.cuda.current_device() if torch.cuda.is_initialized() else 0  # type: ignore[no-untyped-call]
    if not 0 <= index < torch.cuda.device_count():
        raise ValueError(f"there is no GPU {index}: PyTorch sees {torch.cuda.device_count()}")
    return index


class Nvml:
    """Under WSL and on Windows, NVML sees other processes' VRAM where CUDA does not."""

    def __init__(self) -> None:
        self._handles: dict[int, Any] = {}
        self._is_missing = False

    def free(self, index: int) -> int | None:
        """Returns the GPU's free bytes, or None if NVML is missing or does not know the device."""
        return self._ask(index, lambda nvml, handle: nvml.nvmlDeviceGetMemoryInfo(handle).free)

    def bus_rate(self, index: int) -> int | None:
        """Returns the bytes a second that the GPU's PCIe link can carry each way, or None if that is unknown."""

        def rate(nvml: Any, handle: Any) -> float:
            generation = nvml.nvmlDeviceGetMaxPcieLinkGeneration(handle)
            return _LANE_RATES.get(generation, 0) * int(nvml.nvmlDeviceGetCurrPcieLinkWidth(handle))

        return self._ask(index, rate) or None

    def _ask(self, index: int, question: Callable[[Any, Any], float]) -> int | None:
        if self._is_missing:
            return None
        try:
            import pynvml
        except ImportError:
            self._is_missing = True  # A failed import searches the whole path each time.
            return None
        try:
            if index not in self._handles:
                self._handles[index] = None  # A failure is not tried again.
                pynvml.nvmlInit()
                # The lookup is by UUID, because NVML numbers devices in its own way and ignores CUDA_VISIBLE_DEVICES.
                for kind in ("MIG", "GPU"):
                    with contextlib.suppress(pynvml.NVMLError):
                        self._handles[index] = pynvml.nvmlDeviceGetHandleByUUID(f"{kind}-{driver_probe.uuid_of(index)}")
            handle = self._handles[index]
            return None if handle is None else int(question(pynvml, handle))
        except pynvml.NVMLError:
            return None


NVML = Nvml()
