"""Lets a process that never installed mmgp receive its tensors.

A ticket is mmgp's IPC handle, which PyTorch's allocator cannot open. Unpickling one imports this module, which opens it
instead. Pickles name `receive_ticket` by its path, so that function must stay here.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from mmgp._install.host_memory import HOST_MEMORY
from mmgp._torch.aliases import storage_at
from mmgp.native.vmm_alloc import Core

_TICKET_MARK = b"\xffmmgp"


class Ticket(bytes):
    def __reduce__(self) -> tuple[Callable[[bytes], "Ticket"], tuple[bytes]]:
        return receive_ticket, (bytes(self),)


@functools.cache
def send_tickets() -> None:
    storage_class = sys.modules["torch"].UntypedStorage
    share = storage_class._share_cuda_

    @functools.wraps(share)
    def _share_cuda_(storage: Any) -> tuple[Any, ...]:
        device, handle, *rest = share(storage)
        return (device, Ticket(handle) if _is_ticket(handle) else handle, *rest)

    storage_class._share_cuda_ = _share_cuda_


def receive_ticket(handle: bytes) -> Ticket:
    _accept_tickets()
    return Ticket(handle)


def _is_ticket(handle: object) -> bool:
    return isinstance(handle, bytes) and handle.startswith(_TICKET_MARK)


@functools.cache
def _accept_tickets() -> None:
    import torch

    storage_class: Any = torch.UntypedStorage
    open_shared = storage_class._new_shared_cuda

    @functools.wraps(open_shared)
    def _new_shared_cuda(device: int, handle: bytes, *rest: Any) -> Any:
        if _is_ticket(handle) and torch.cuda.get_allocator_backend() != "mmgp":
            return _open(device, handle, *rest)
        return open_shared(device, handle, *rest)

    storage_class._new_shared_cuda = staticmethod(_new_shared_cuda)


def _open(
    device: int, ticket: bytes, size: int, offset: int, counters: bytes, counter: int, event: bytes, must_wait: bool
) -> Any:
    import torch

    cuda: Any = torch.cuda
    with cuda.device(device):
        if must_wait:
            cuda.Event.from_ipc_handle(device, event).wait()
        core = _core_for(device)
        address = core.sharing.open_ticket(device, ticket)
        release = functools.partial(torch.UntypedStorage._release_ipc_counter_cuda, counters, counter)
        received = _Received(core, device, address, release)
        storage = storage_at(address + offset, size, torch.device("cuda", device), owner=received)
    if storage is None:
        raise RuntimeError(f"A shared tensor is not on this process's GPU {device}. Check CUDA_VISIBLE_DEVICES.")
    return storage


@functools.cache
def _core_for(device: int) -> Core:
    """Returns the core that maps tickets.

    PyTorch does not tell it of peer access, so every possible peer gets access.
    """
    import torch

    core = HOST_MEMORY.core()
    for other in range(torch.cuda.device_count()):
        if other != device and torch.cuda.can_device_access_peer(other, device):
            core.sharing.grant_peer(device, other)
    return core


class _Received:
    """Unmaps a received block when its storage is freed, and then lets the sender reuse the memory."""

    def __init__(self, core: Core, device: int, address: int, release: Callable[[], object]) -> None:
        self._close = functools.partial(core.sharing.close_ticket, device, address)
        self._release = release

    def __del__(self) -> None:
        self._close()
        self._release()
