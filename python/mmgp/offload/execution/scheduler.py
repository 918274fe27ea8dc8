"""Which models are on the GPU, and what happens around each call of a module."""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from mmgp.allocator import events
from mmgp.offload.execution.model import Tenant
from mmgp.offload.transfer.uploader import Transport
from mmgp.offload.weights import inference_only
from mmgp.offload.weights.device_copy import Copy, save
from mmgp.offload.weights.groups import Parcel, Span
from mmgp.sizes import MIB, in_words

T = TypeVar("T")

_SECONDS_FOR_THE_BOOKS = 10
_SHED_BEYOND = 64 * MIB  # Each shedding waits for the GPU, so it should not be needed again at once.


class Site(NamedTuple):
    """An entry point of a module."""

    tenants: Sequence[Tenant]  # The models that the module is part of.
    parcels: Sequence[Parcel]  # The layers of its own weights.
    is_step: bool  # False for one that runs many steps.


class Stage:
    """One thread has it for a whole call. After any failure in there, every model leaves and the books start afresh."""

    def __init__(self, transport: Transport) -> None:
        self.tenants: list[Tenant] = []
        self.active: list[Tenant] = []
        self._transport = transport
        self._gpu = transport.gpu
        self._turn = threading.Lock()
        self._books = threading.RLock()  # Held only briefly, so that another thread's shortage can be relieved.
        self._thread: int | None = None
        self._running: list[Tenant] = []
        self._held: list[tuple[Tenant, Copy]] = []  # What the running modules have taken, innermost last.
        self._is_unsettled = False

    @property
    def is_running(self) -> bool:
        return self._thread == threading.get_ident() and bool(self._running)

    def exclusively(self, work: Callable[[], T]) -> T:
        if self._thread == threading.get_ident():
            return work()
        if self._gpu.is_capturing():
            raise RuntimeError("An offloaded model cannot be captured in a CUDA graph, as its weights move.")
        with self._turn:
            try:
                self._thread = threading.get_ident()
                self._settle()
                self._is_unsettled = True
                result = work()
                self._is_unsettled = False
                return result
            finally:
                try:
                    self._settle()
                finally:
                    self._thread = None

    def call(self, site: Site, function: Callable[..., T], args: Any, kwargs: Any) -> T:
        if not self.is_running or self._running[-1] not in site.tenants:
            return self.exclusively(functools.partial(self._visit, site, function, args, kwargs))
        tenant = self._running[-1]
        if site.is_step and not tenant.is_in_step:
            return self._step(tenant, site, function, args, kwargs)
        held = len(self._held)
        try:
            for parcel in site.parcels:
                self._take(tenant, parcel)
            return function(*args, **kwargs)
        finally:
            self._give_back_to(held)

    def load(self, tenant: Tenant) -> None:
        if tenant not in self.active:
            self.unload([each for each in self.active if each.name not in tenant.options.co_tenants])
            with self._books:
                for other in self.active:  # They fill what is left at their next step.
                    other.shed(other.nbytes, self._in_use_except([other]))
                tenant.load(self._held_except(tenant))
                self.active.append(tenant)

    def unload(self, tenants: Collection[Tenant]) -> None:
        """Those that are running stay."""
        if leaving := [each for each in tenants if each not in self._running]:
            with self._books:
                self._transport.finish()
                kept = self._in_use_except(leaving)
                for tenant in leaving:
                    nbytes = tenant.nbytes
                    tenant.unload(kept)
                    if tenant in self.active:
                        self.active.remove(tenant)
                        events.record(
                            "unload", f"{tenant.name} leaves {in_words(nbytes)}", model=tenant.name, size=nbytes
                        )
            self._gpu.empty_cache()

    def relieve(self, size: int, device: int) -> int:
        """The pressure callback."""
        if device != self._gpu.device.index or self._gpu.is_capturing():
            return 0
        if not self._books.acquire(timeout=_SECONDS_FOR_THE_BOOKS):
            return 0
        try:
            freed = 0
            for tenant in sorted(self.active, key=lambda each: each in self._running):
                if tenant.preloaded and freed < size:
                    freed += tenant.shed(size + _SHED_BEYOND - freed, self._in_use_except([tenant]))
            return freed
        finally:
            self._books.release()

    @contextlib.contextmanager
    def borrow(self, span: Span, edits: bool) -> Iterator[tuple[torch.UntypedStorage, int]]:
        held = len(self._held)
        try:
            with self._books:
                copy = self._copy_of(span.parcel)
                memory = copy.bytes_of(span) if copy else span.host.to(self._gpu.device, copy=True)
                place = (copy.storage(), span.offset) if copy else (memory.untyped_storage(), 0)
            try:
                yield place
            finally:
                if edits:
                    save(self._gpu, span, memory)
        finally:
            self._give_back_to(held)

    def address(self, span: Span) -> int | None:
        if not self.is_running or span.parcel not in self._running[-1].weights:
            return None
        return self._take(self._running[-1], span.parcel).bytes_of(span).data_ptr()

    def _copy_of(self, parcel: Parcel) -> Copy | None:
        if self.is_running and parcel in self._running[-1].weights:
            return self._take(self._running[-1], parcel)
        if parcel.copy is not None and not self.is_running:
            self._gpu.synchronize()  # It may have been loaded for another stream.
        return parcel.copy

    def _visit(self, site: Site, function: Callable[..., T], args: Any, kwargs: Any) -> T:
        tenant = next((each for each in site.tenants if each in self.active), site.tenants[0])
        self.load(tenant)
        shown = [] if tenant in self._running else tenant.enter()
        self._running.append(tenant)
        try:
            with inference_only.nothing_kept():
                return self.call(site, function, args, kwargs)
        finally:
            self._running.pop()
            for copy in shown:
                copy.hide()

    def _step(self, tenant: Tenant, site: Site, function: Callable[..., T], args: Any, kwargs: Any) -> T:
        try:
            with self._books:
                tenant.begin_step(self._held_except(tenant))
            return self.call(site, function, args, kwargs)
        finally:
            with self._books:
                tenant.end_step()

    def _take(self, tenant: Tenant, parcel: Parcel) -> Copy:
        with self._books:
            copy = tenant.take(parcel)
        self._held.append((tenant, copy))
        return copy

    def _give_back_to(self, count: int) -> None:
        while len(self._held) > count:
            tenant, copy = self._held.pop()
            with self._books:
                tenant.give_back(copy)

    def _held_except(self, tenant: Tenant) -> int:
        return sum(each.nbytes for each in self.active if each is not tenant)

    def _in_use_except(self, tenants: Collection[Tenant]) -> set[Parcel]:
        return {parcel for each in self.active if each not in tenants for parcel in each.in_use()}

    def _settle(self) -> None:
        if self._is_unsettled:
            self._running, self._held = [], []
            self.unload(self.tenants)
            self._is_unsettled = False
