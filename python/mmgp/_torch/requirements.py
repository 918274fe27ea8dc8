"""What an install needs of the machine. Each check raises its own message, and changes nothing."""

import sys

from mmgp._torch.driver_probe import Driver, probe
from mmgp.errors import UnavailableError
from mmgp.native.pytorch import Torch

_OLDEST_DRIVER = 11020
_NO_DEVICE = 100


def cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def check_machine() -> Driver:
    """Checks the driver and then PyTorch, because a missing driver is the first thing to fix."""
    torch = Torch.installed()
    check_torch(torch)
    check_not_forked()
    check_driver(driver := probe())
    torch.require_cuda()
    return driver


def check_torch(torch: Torch) -> None:
    if torch.rocm:
        raise UnavailableError("This is a ROCm build of PyTorch, and mmgp supports NVIDIA GPUs only.")
    if torch.release < (2, 3):
        raise UnavailableError(f"PyTorch {torch.version} is older than 2.3. Upgrade it.")


def check_not_forked() -> None:
    if sys.modules["torch"].cuda._is_in_bad_fork():
        raise UnavailableError(
            "This process was forked after CUDA had started, so it cannot use CUDA. Use the spawn start method."
        )


def check_plug_in(driver: Driver) -> None:
    if not driver.all_are_peers:
        raise UnavailableError(
            "This machine's GPUs have no peer access, and without it the plug-in's tensors cannot be copied from one "
            "to another. Show the job one GPU with CUDA_VISIBLE_DEVICES, or get the backend, as `mmgp doctor` explains."
        )


def check_driver(driver: Driver) -> None:
    if driver.load_error is not None:
        raise UnavailableError(
            f"There is no NVIDIA GPU to use: the driver library could not be loaded ({driver.load_error}). "
            "If this machine has one, install its driver; in a container, pass the GPU through."
        )
    if driver.version < _OLDEST_DRIVER:
        raise UnavailableError(
            f"The NVIDIA driver supports CUDA {cuda_version(driver.version)}, which is older than 11.2. Update it."
        )
    if driver.start_status not in (0, _NO_DEVICE):
        raise UnavailableError(
            f"The NVIDIA driver failed to start (CUDA error {driver.start_status}). See whether nvidia-smi works; "
            "after a driver update, reboot."
        )
    if not driver.names:
        raise UnavailableError("The NVIDIA driver sees no device. Check CUDA_VISIBLE_DEVICES.")
    for index, name in enumerate(driver.names):
        if not driver.virtual_memory[index]:
            raise UnavailableError(
                f"GPU {index} ({name}) has no virtual memory support. If there are others, hide this one with "
                "CUDA_VISIBLE_DEVICES."
            )
