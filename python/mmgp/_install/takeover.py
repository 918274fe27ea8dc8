"""What the backend carries over from PyTorch's allocator when CUDA has started already."""

import contextlib
import functools
import gc
import itertools
import sys
from collections.abc import Callable
from typing import Any

from mmgp.native import abi
from mmgp.native.backend import Backend
from mmgp.native.pytorch import Torch
from mmgp.native.vmm_alloc import Core

# PyTorch does not reveal the size of a memory history that is on already, so it is restarted with this size.
_HISTORY_ENTRIES = 1_000_000


def refusal(reason: str) -> RuntimeError:
    return RuntimeError(
        f"CUDA has already started, and {reason}. An import can be what started it, such as that of peft or diffusers. "
        "Call install() earlier, restart the notebook's kernel, or start the script with `mmgp run` or MMGP_INSTALL=1."
    )


def install(backend: Backend, core: Core, leaves_pools: bool) -> None:
    """Replaces PyTorch's allocator after CUDA has started. If this raises, PyTorch keeps its allocator."""
    torch: Any = sys.modules["torch"]
    devices = [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]
    _refuse_a_capture(torch, core, devices)
    # PyTorch asks for peer access once, and may have asked the earlier allocator.
    for device, accessor in itertools.permutations(devices, 2):
        if torch.cuda.can_device_access_peer(accessor, device):
            core.sharing.grant_peer(device, accessor)
    # From torch 2.10 on, a fraction is set and read without a context.
    with_fractions = range(torch.cuda.device_count()) if Torch.installed().release >= (2, 10) else devices
    fractions = {device: _fraction(torch, device) for device in with_fractions}
    is_native = torch.cuda.get_allocator_backend() == "native"
    has_history = is_native and torch._C._cuda_isHistoryEnabled()
    pools = [] if is_native else _pools_of_graphs(torch)

    _refuse_a_capture(torch, core, devices)  # Another thread may have begun one meanwhile.
    backend.install(core, leaves_pools)
    for pool in pools:
        backend.claim_pool(pool)
    for device, fraction in fractions.items():
        core.limits.set_fraction(device, fraction)
    if has_history:
        torch.cuda.memory._record_memory_history(max_entries=_HISTORY_ENTRIES)
    if "torch._inductor.cudagraph_trees" in sys.modules:
        for name in ("_has_Standard_Deleter", "_free_And_Remove_DeleterFn"):
            setattr(torch._C, name, _adopting(backend, getattr(torch._C, name)))


def _refuse_a_capture(torch: Any, core: Core, devices: list[int]) -> None:
    """Raises an error if a CUDA graph is being captured.

    Another thread's capture is found through its Stream object. External streams are not queried, because they may have
    been destroyed.
    """
    if not devices:
        return
    others = [each for each in _instances(torch.cuda.Stream) if each.stream_id % 2 and each.device_index in devices]
    streams = [*map(torch.cuda.current_stream, devices), *others]
    if any(core.graphs.is_capturing(abi.Stream(each.cuda_stream, each.device_index, 0)) for each in streams):
        raise refusal("its allocator cannot be changed while a graph is being captured")


def _fraction(torch: Any, device: int) -> float:
    current = torch.cuda.current_device()
    try:
        return min(float(torch.cuda.get_per_process_memory_fraction(device)), 1) or 1
    except RuntimeError:  # A pluggable allocator has no memory fraction.
        return 1
    finally:
        if torch.cuda.current_device() != current:  # Older releases switch to the device, and stay there.
            torch.cuda.set_device(current)


def _pools_of_graphs(torch: Any) -> list[tuple[int, int]]:
    pools = []
    for graph in _instances(torch.cuda.CUDAGraph):
        with contextlib.suppress(RuntimeError):  # A graph that has not been captured has no pool.
            pools.append(graph.pool())
    return pools


def _instances(kind: type) -> list[Any]:
    return [each for each in gc.get_referrers(kind) if type(each) is kind]


def _adopting(backend: Backend, function: Callable[[int], object]) -> Callable[[int], object]:
    """Wraps a storage function of inductor's graph trees, which recognize their tensors by the allocator's deleter."""

    @functools.wraps(function)
    def wrapper(storage_address: int) -> object:
        backend.adopt(storage_address)
        return function(storage_address)

    return wrapper
