"""One model's stay on the GPU."""

import warnings
from collections.abc import Collection, Iterable

import torch

from mmgp._telemetry import recorder
from mmgp.allocator import events
from mmgp.offload.execution.preload import Preload
from mmgp.offload.gpu import Event
from mmgp.offload.options import ModelOptions
from mmgp.offload.planning import plan
from mmgp.offload.planning.order import Order
from mmgp.offload.transfer import pinning
from mmgp.offload.transfer.prefetch import Shipment, Transit
from mmgp.offload.transfer.uploader import Arrival, Gate, Transport
from mmgp.offload.weights.device_copy import Copy
from mmgp.offload.weights.groups import Parcel, bytes_in
from mmgp.offload.weights.model_weights import Weights
from mmgp.sizes import Size, in_words

_GROWTH_FOR_A_NEW_ORDER = 1.25


class Tenant:
    def __init__(self, name: str, weights: Weights, options: ModelOptions, transport: Transport) -> None:
        self.name = name
        self.weights = weights
        self.options = options
        self.is_in_step = False
        self.fixed: list[Parcel] = []  # On the GPU for the whole stay.
        self.preloaded: list[Parcel] = []  # On the GPU until the room is needed, the last one first.
        self._transport = transport
        self._gpu = transport.gpu
        self._order = Order(weights.layers)
        self._transit: Transit | None = None
        self._preload = Preload(self._gpu.device) if options.preloads else None
        self._loaded: Event | None = None
        self._claims: dict[Copy, Shipment] = {}  # Its copies that are not resident.
        self._escaped: set[Copy] = set()
        self._steps = 0
        self._ordered = 0  # How many layers had been used when RAM was last put in order.
        self._has_warned = False

    @property
    def nbytes(self) -> int:
        """Of VRAM."""
        return bytes_in(self.fixed) + bytes_in(self.preloaded) + (self._transit.nbytes if self._transit else 0)

    def describe(self) -> str:
        parcels, placement = self.weights.parcels, self._placement(0)
        pinned = bytes_in(each for each in parcels if each.is_pinned)
        text = f"{self.name} has {in_words(bytes_in(parcels))}, of which {in_words(pinned)} is pinned."
        if not placement.transit:
            return f"{text} It comes to the GPU whole."
        stays = bytes_in(self.weights.tiny) + bytes_in(self.weights.layers[each] for each in placement.resident)
        more = ", and later as much as the work leaves room for" if self._preload else ""
        return (
            f"{text} It streams through {in_words(placement.transit)} of VRAM, and {in_words(stays)} stays there{more}."
        )

    def _placement(self, held_by_others: int) -> plan.Placement:
        sizes, tiny, window = self.weights.sizes, bytes_in(self.weights.tiny), self.options.window
        spare, total = self._gpu.memory()
        budget, cap = self.options.budget, self._cap(spare + held_by_others, total) - held_by_others
        whole = bytes_in(self.weights.parcels)
        if budget == Size() and whole > cap:
            if not self._has_warned:
                self._has_warned = True
                text = f"{self.name} takes {in_words(whole)}, and weights may have {in_words(max(cap, 0))} of the VRAM"
                warnings.warn(f"{text}, so it is streamed block by block.", RuntimeWarning, stacklevel=2)
            budget = None if self._preload else budget
        wanted = tiny + plan.wanted_transit(sizes, window) if budget is None else budget.of(total)
        return plan.place(sizes, min(whole if budget == Size() else wanted, cap) - tiny, window)

    def load(self, held_by_others: int) -> None:
        placement = self._placement(held_by_others)
        recorder.begin_phase(self.name)
        self._steps = 0
        self._keep(
            [*self.weights.tiny, *(self.weights.layers[each] for each in sorted(placement.resident))], self.fixed
        )
        if placement.transit:
            self._transit = Transit(self._transport, placement.transit, self._order, self.options.window != 0)
        events.record("load", f"{self.name} takes {in_words(self.nbytes)} of VRAM", model=self.name, size=self.nbytes)

    def unload(self, kept_by_others: Collection[Parcel]) -> None:
        """The GPU must have finished with it. It can be repeated after an interruption."""
        for parcel in self.weights.parcels:
            if parcel.copy is not None and parcel not in kept_by_others:
                parcel.copy.settle()
                parcel.copy = None
        self.fixed, self.preloaded, self._claims, self._escaped = [], [], {}, set()
        self._transit, self._loaded, self.is_in_step = None, None, False

    def in_use(self) -> set[Parcel]:
        return {*self.fixed, *self.preloaded, *(copy.parcel for copy in self._claims)}

    def enter(self) -> list[Copy]:
        """Shows the fixed weights for a whole call, so that any code can read them. The caller hides them."""
        self._gpu.current_stream().wait_event(self._loaded)
        copies = [parcel.copy for parcel in self.fixed if parcel.copy is not None]
        for copy in copies:
            copy.show()
        return copies

    def take(self, parcel: Parcel) -> Copy:
        """Gives its modules the real tensors, until `give_back`."""
        if self._transit is not None:
            self._order.note(parcel)
        copy = parcel.copy or self._bring(parcel)
        copy.show()
        if copy in self._claims:
            self._claims[copy].read_on(self._gpu.current_stream())
            self._prefetch()
        return copy

    def give_back(self, copy: Copy) -> None:
        copy.hide()
        if copy in self._claims:
            self._escaped.add(copy)
            self._prefetch()

    def begin_step(self, held_by_others: int) -> None:
        self.is_in_step = True
        if self._transit is not None and self._preload is not None:
            if self._steps:
                self._fill(self._transit, self._preload, held_by_others)
            self._preload.begin_step()

    def end_step(self) -> None:
        self.is_in_step = False
        self._steps += 1
        if self._transit is not None:
            if self._preload is not None:
                self._preload.end_step()
            if len(self._order.first_uses) > _GROWTH_FOR_A_NEW_ORDER * self._ordered:
                self._ordered = len(self._order.first_uses)
                pinning.put_in_order(self._transport, self.weights.layers, self._order.first_uses)

    def shed(self, wanted: int, kept_by_others: Collection[Parcel]) -> int:
        """Gives up preloaded layers, and returns their bytes."""
        freed = 0
        for parcel in self.preloaded[::-1]:
            copy = parcel.copy
            if freed < wanted and copy is not None and not copy.users and parcel not in kept_by_others:
                if not freed:
                    self._gpu.synchronize()  # Any stream may still read them.
                copy.settle()
                parcel.copy = None
                self.preloaded.remove(parcel)
                freed += parcel.nbytes
        if self._preload is not None:
            self._preload.note_shed(freed)
        return freed

    def _cap(self, usable: int, total: int) -> int:
        return plan.cap_on_weights(min(usable, total), self.options.largest_share, self.options.working.of(total))

    def _fill(self, transit: Transit, preload: Preload, held_by_others: int) -> None:
        layers, used = self.weights.layers, self._order.first_uses
        candidates = [each for each in self.weights.ranking if layers[each].copy is None and layers[each] in used]
        if candidates:
            (spare, total), held = self._gpu.memory(), self.nbytes + held_by_others
            room = min(preload.left_of(spare), self._cap(spare + held, total) - held)
            if chosen := plan.fill(self.weights.sizes, candidates, room):
                try:
                    self._keep([layers[each] for each in chosen], self.preloaded)
                except torch.cuda.OutOfMemoryError:  # Someone else has taken the room meanwhile.
                    preload.aim_lower()
                transit.forget()

    def _keep(self, parcels: Iterable[Parcel], kept: list[Parcel]) -> None:
        arrivals, copies = [], []
        for parcel in parcels:
            if parcel.copy is None:
                memory = self._gpu.empty(parcel.nbytes)
                arrivals.append(self._send(parcel, memory))
                copies.append(Copy(self._gpu, parcel, memory, is_resident=True))
            elif parcel.is_resident:
                copies.append(parcel.copy)
        stream = self._gpu.current_stream()
        for arrival in arrivals:
            arrival.precede(stream)
        for copy in copies:
            copy.parcel.copy = copy
            kept.append(copy.parcel)
        self._loaded = self._gpu.mark()

    def _bring(self, parcel: Parcel) -> Copy:
        self._sweep()
        taken = self._transit.take(parcel) if self._transit else None
        memory, shipment = taken or (self._gpu.empty(parcel.nbytes), Shipment())
        if not taken:
            shipment.arrival, shipment.claims = self._send(parcel, memory), 1
        copy = parcel.copy = Copy(self._gpu, parcel, memory, is_resident=False)
        self._claims[copy] = shipment
        return copy

    def _prefetch(self) -> None:
        self._sweep()
        if self._transit is not None:
            self._transit.prefetch()

    def _sweep(self) -> None:
        """Frees the room of each copy that nothing refers to any more."""
        for copy in [each for each in self._escaped if not each.users and not each.has_escaped()]:
            copy.settle()
            copy.parcel.copy = None
            self._escaped.remove(copy)
            shipment = self._claims.pop(copy)
            shipment.read_on(self._gpu.current_stream())  # A view of it may have been.
            shipment.unclaim()

    def _send(self, parcel: Parcel, memory: torch.Tensor) -> Arrival:
        return self._transport.send([parcel], memory, [Gate(parcel.nbytes, [self._gpu.mark()])])
