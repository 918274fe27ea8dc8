"""Follows a trace's lines, checks that a job could have made them, and sums them up."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from mmgp.replay import limits
from mmgp.replay.syntax import END, OUT_OF_MEMORY


class FailedRequest(NamedTuple):
    """A request that raised an out-of-memory error in the recorded job, with `live` bytes in use on its GPU."""

    line: int
    device: int
    size: int
    live: int


@dataclass(frozen=True)
class Caveats:
    """What keeps a trace from showing all that the job would do on another card.

    An out-of-memory error is fatal if it is the last request on its GPU. Any other was caught, because the job went on.
    """

    ends_early: bool = False
    fatal_ooms: tuple[FailedRequest, ...] = ()
    caught_ooms: int = 0
    largest_caught_oom: FailedRequest | None = None

    @property
    def is_complete(self) -> bool:
        """Whether the trace follows the job to its end."""
        return not self.ends_early and not self.fatal_ooms


class History:
    """It keeps the live allocations, and nothing else that grows with the number of lines."""

    def __init__(self) -> None:
        self.devices: dict[int, int] = {}  # This maps a stream to its device, which is 0 by default.
        self.operator_devices: set[int] = set()
        self.has_events = self.has_times = self.has_ended = False
        self._peak_live = 0
        self._allocations: dict[int, tuple[int, int]] = {}  # Each value is a device and a size.
        self._live: Counter[int] = Counter()  # This counts the live bytes on each device.
        self._streams: set[int] = set()
        self._pools: set[int] = set()
        self._all_devices: set[int] = set()
        self._last_ooms: dict[int, FailedRequest] = {}  # On these devices no other request has followed.
        self._caught_ooms = 0
        self._largest_caught_oom: FailedRequest | None = None

    def add(self, line: int, kind: str, numbers: tuple[int, ...]) -> None:
        """Raises ValueError if this line cannot follow the earlier ones, or takes the trace past a limit."""
        if self.has_ended:
            raise ValueError(f"the trace goes on after its `{END}`")
        if kind == "a":
            self._allocate(*numbers)
        elif kind in ("f", "r", "u", "x"):
            if numbers[0] not in self._allocations:
                raise ValueError(f"allocation {numbers[0]} is not live")
            if kind == "f":
                device, size = self._allocations.pop(numbers[0])
                self._live[device] -= size
            elif kind == "r":
                _count(numbers[1], self._streams, limits.STREAMS, "streams")
        elif kind == "o":
            _count(numbers[1], self.operator_devices, limits.DEVICES, "GPUs")
        elif kind == "t":
            self.has_times = True
        elif kind == "s":
            _count(numbers[0], self._streams, limits.STREAMS, "streams")
            _count(numbers[1], self._all_devices, limits.DEVICES, "GPUs")
            self.devices[numbers[0]] = numbers[1]
        elif kind == OUT_OF_MEMORY:
            self._fail(line, *numbers)
        elif kind == END:
            self.has_ended = True

    def peak_live(self) -> int:
        """Returns the peak of requested bytes on the GPU that has the most. A fatal request counts."""
        return max([self._peak_live, *(each.live + each.size for each in self._last_ooms.values())])

    def caveats(self, ends_early: bool) -> Caveats:
        return Caveats(ends_early, tuple(sorted(self._last_ooms.values())), self._caught_ooms, self._largest_caught_oom)

    def _allocate(self, name: int, size: int, stream: int, pool: int = 0) -> None:
        if name in self._allocations:
            raise ValueError(f"allocation {name} is already live")
        if len(self._allocations) >= limits.LIVE_ALLOCATIONS:
            raise limits.LimitError(limits.LIVE_ALLOCATIONS, "allocations that are live at once")
        if stream not in self._streams:
            _count(stream, self._streams, limits.STREAMS, "streams")
        if pool:
            _count(pool, self._pools, limits.POOLS, "pools")
        device = self.devices.get(stream, 0)
        if self._last_ooms and size:
            self._go_on(device)
        self._allocations[name] = device, size
        live = self._live[device] = self._live[device] + size
        self._peak_live = max(self._peak_live, live)
        self.has_events = True

    def _fail(self, line: int, size: int, device: int) -> None:
        _count(device, self._all_devices, limits.DEVICES, "GPUs")
        self._go_on(device)
        self._last_ooms[device] = FailedRequest(line, device, size, self._live[device])
        self.has_events = True

    def _go_on(self, device: int) -> None:
        """Notes a new request on a device, which shows that the job has caught the previous error there."""
        if (caught := self._last_ooms.pop(device, None)) is not None:
            self._caught_ooms += 1
            if self._largest_caught_oom is None or caught.size > self._largest_caught_oom.size:
                self._largest_caught_oom = caught


def _count(name: int, known: set[int], most: int, what: str) -> None:
    known.add(name)
    if len(known) > most:
        raise limits.LimitError(most, what)
