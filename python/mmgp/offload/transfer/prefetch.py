"""The fixed buffer through which a model's layers pass, filled ahead in the order that they are expected in."""

from collections import deque
from collections.abc import Sequence

import torch

from mmgp.offload.gpu import Event, Stream
from mmgp.offload.planning.order import Order
from mmgp.offload.planning.ring_allocator import Space
from mmgp.offload.transfer.uploader import LARGEST_BATCH, Arrival, Gate, Transport
from mmgp.offload.weights.groups import Parcel, bytes_in

_MOST_AHEAD = 256
_LEAST_BATCHES = 4


class Shipment:
    """Parcels that arrived together. Nothing overwrites it while it has claims, or before `done` has passed."""

    def __init__(self, done: Sequence[Event] = ()) -> None:
        self.places: dict[Parcel, tuple[int, int]] = {}  # The offset in the buffer, and the edition.
        self.arrival = Arrival()
        self.claims = 0
        self._readers: set[Stream] = set()
        self.done = done

    def read_on(self, stream: Stream) -> None:
        if stream not in self._readers:
            self.arrival.precede(stream)
            self._readers.add(stream)

    def unclaim(self) -> None:
        if self.claims == 1 and self._readers:
            self.done = [stream.record_event() for stream in self._readers]
        self.claims -= 1


class Transit:
    def __init__(self, transport: Transport, nbytes: int, order: Order[Parcel], prefetches: bool) -> None:
        self.nbytes = nbytes
        self._transport = transport
        self._order = order
        self._prefetches = prefetches
        self._buffer = transport.gpu.empty(nbytes)
        self._space = Space(nbytes, Shipment([transport.gpu.mark()]), lambda shipment: shipment.claims > 0)
        self._batch_limit = min(LARGEST_BATCH, nbytes // _LEAST_BATCHES)
        self._intact: dict[Parcel, Shipment] = {}  # Also after use, so that a layer in a loop crosses the bus once.
        self._claimed: deque[tuple[Parcel, Shipment]] = deque()  # The next layers, on their way or here.
        self._expected: deque[Parcel] = deque()  # Those after them, which have no room yet.

    def take(self, parcel: Parcel) -> tuple[torch.Tensor, Shipment] | None:
        """Its bytes, with a claim to give up. None if layers in use leave no room."""
        shipment = self._holding(parcel)
        if self._claimed and self._claimed[0] == (parcel, shipment):
            self._claimed.popleft()
        elif not self._claimed and self._expected and self._expected[0] is parcel:
            self._expected.popleft()
            shipment = self._fetch(parcel)
        else:
            shipment = self._fetch(parcel)  # If it can, without harm to what has come early.
            self.forget()
            shipment = shipment or self._fetch(parcel)
        if shipment is None:
            return None
        offset = shipment.places[parcel][0]
        return self._buffer[offset : offset + parcel.nbytes], shipment

    def forget(self) -> None:
        """Gives up the guesses. What they have brought stays usable until its room is needed."""
        while self._claimed:
            self._claimed.pop()[1].unclaim()
        self._expected.clear()
        self._order.rewind()

    def prefetch(self) -> None:
        while self._prefetches and len(self._claimed) < _MOST_AHEAD and (first := self._expect(0)):
            shipment = self._holding(first)
            batch = [first] if shipment else self._batch(first)
            shipment = shipment or self._ship(batch)
            if shipment is None:
                return
            for _ in batch:
                shipment.claims += 1
                self._claimed.append((self._expected.popleft(), shipment))

    def _expect(self, index: int) -> Parcel | None:
        while len(self._expected) <= index:
            parcel = self._order.guess()
            if parcel is None:
                return None
            if not parcel.is_resident:
                self._expected.append(parcel)
        return self._expected[index]

    def _batch(self, first: Parcel) -> list[Parcel]:
        batch, room, is_pinned = [first], self._batch_limit - first.nbytes, first.is_pinned
        while (parcel := self._expect(len(batch))) and parcel.nbytes <= room:
            if parcel.is_pinned != is_pinned or parcel in batch or self._holding(parcel):
                break
            batch.append(parcel)
            room -= parcel.nbytes
        return batch

    def _holding(self, parcel: Parcel) -> Shipment | None:
        shipment = self._intact.get(parcel)
        return shipment if shipment and shipment.places[parcel][1] == parcel.edition else None

    def _fetch(self, parcel: Parcel) -> Shipment | None:
        shipment = self._holding(parcel) or self._ship([parcel])
        if shipment:
            shipment.claims += 1
        return shipment

    def _ship(self, batch: Sequence[Parcel]) -> Shipment | None:
        nbytes = bytes_in(batch)
        start = self._space.find(nbytes)
        if start is None:
            return None
        shipment, gates, offset = Shipment(), [], start
        for part, former in self._space.occupy(start, nbytes, shipment):
            former.arrival.wait_until_queued()  # A wrong guess that is still in the ring must not land on top of this.
            gates.append(Gate(part.end - start, former.done))
            for parcel in former.places:
                if self._intact.get(parcel) is former:
                    del self._intact[parcel]
        shipment.arrival = self._transport.send(batch, self._buffer[start : start + nbytes], gates)
        for parcel in batch:
            shipment.places[parcel] = (offset, parcel.edition)
            self._intact[parcel] = shipment
            offset += parcel.nbytes
        return shipment
