"""Asks NVIDIA's driver what it can do. It also runs as a script, so it imports nothing of ours."""

import ctypes
import itertools
import json
import subprocess
import sys
import uuid
from ctypes import byref
from dataclasses import asdict, dataclass, field

_NOT_INITIALIZED = 3
_VIRTUAL_MEMORY_SUPPORTED = 102
_SECONDS_TO_START = 120


@dataclass
class Driver:
    load_error: str | None = None
    version: int = 0  # CUDA 11.2 is 11020.
    start_status: int = 0
    names: list[str] = field(default_factory=list)
    virtual_memory: list[bool] = field(default_factory=list)
    all_are_peers: bool = True  # This is true if each device can access the memory of every other.


def probe() -> Driver:
    """Queries the driver in a child process.

    Starting the driver here would freeze CUDA_VISIBLE_DEVICES and keep forked children off the GPU.
    """
    try:
        cuda = _load()
    except OSError as error:
        return Driver(load_error=str(error))
    started = hasattr(cuda, "cuDeviceGetCount") and cuda.cuDeviceGetCount(byref(ctypes.c_int())) != _NOT_INITIALIZED
    if not started and sys.executable and not getattr(sys, "frozen", False):
        try:
            child = subprocess.run(
                [sys.executable, "-I", "-S", __file__],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_SECONDS_TO_START,
                check=True,
            )
            return Driver(**json.loads(child.stdout))
        except (OSError, ValueError, subprocess.SubprocessError):
            pass  # An application that embeds Python may have no interpreter to start.
    return _ask(cuda)


def uuid_of(device: int) -> uuid.UUID | None:
    """Returns a device's UUID once the driver has started. Only the call's second version identifies a MIG instance."""
    cuda, found = _load(), ctypes.create_string_buffer(16)
    ask = getattr(cuda, "cuDeviceGetUuid_v2", None) or cuda.cuDeviceGetUuid
    return None if ask(found, device) else uuid.UUID(bytes=found.raw)


def _load() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _ask(cuda: ctypes.CDLL) -> Driver:
    driver, number = Driver(), ctypes.c_int()
    try:
        cuda.cuDriverGetVersion(byref(number))
        driver.version = number.value
        driver.start_status = cuda.cuInit(0) or cuda.cuDeviceGetCount(byref(number))
        for device in range(0 if driver.start_status else number.value):
            failed = cuda.cuDeviceGetAttribute(byref(number), _VIRTUAL_MEMORY_SUPPORTED, device)
            driver.virtual_memory.append(not failed and number.value != 0)
            name = ctypes.create_string_buffer(256)
            if hasattr(cuda, "cuDeviceGetName"):
                cuda.cuDeviceGetName(name, len(name) - 1, device)
            driver.names.append(name.value.decode(errors="replace") or "unnamed")
        for pair in itertools.permutations(range(len(driver.names)), 2):
            if cuda.cuDeviceCanAccessPeer(byref(number), *pair) or not number.value:
                driver.all_are_peers = False
    except AttributeError as error:
        if not driver.start_status and driver.version == 0:
            driver.load_error = str(error)
    return driver


if __name__ == "__main__":
    print(json.dumps(asdict(_ask(_load()))))
