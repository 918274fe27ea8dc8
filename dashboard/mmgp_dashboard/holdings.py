"""Who has held one process's memory: its moments, their origins, and its failures."""

import struct

from mmgp._analysis.archive import Archive
from mmgp._analysis.moments import Failure, Group, Moment, Origin, compress, pack_groups
from mmgp.sizes import MIB
from mmgp_dashboard import messages

_BYTES_FOR_A_DEVICE, _BYTES_AFTER_THE_END = 32 * MIB, 8 * MIB
_MOST_FAILURES = 16


class Holdings:
    """Its readers may run in other threads."""

    def __init__(self) -> None:
        self.archives: dict[str, Archive] = {}
        self.failures: list[Failure] = []
        self.names_version = 0  # This number rises whenever a known origin gets another description.
        self._origins: dict[str, dict[int, Origin]] = {"vram": {}, "ram": {}}
        self._stacks: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._numbers: dict[Origin, int] = {}  # Protocol 1 does not number its origins, so they are numbered here.

    def origins_on(self, device: str) -> dict[int, Origin]:
        return self._origins["ram" if device == "ram" else "vram"]

    def failures_until(self, time: float) -> list[Failure]:
        return [each for each in self.failures if each.moment.t <= time]

    def add_origins(self, message: messages.Origins) -> None:
        stacks = [self._stacks.setdefault(each, each) for each in message.stacks]
        if any(row[-1] >= len(stacks) for row in message.origins):
            raise ValueError("an origin has no stack")
        known = self._origins[message.kind]
        self.names_version += any(row[0] in known for row in message.origins)
        known.update({row[0]: Origin(*row[1:8], stacks[row[8]]) for row in message.origins})

    def add_moment(self, device: str, moment: Moment) -> None:
        self.archives.setdefault(device, Archive(_BYTES_FOR_A_DEVICE)).add(moment)

    def add_failure(self, failure: Failure) -> None:
        if not any((each.moment.t, each.requested) == (failure.moment.t, failure.requested) for each in self.failures):
            self.failures = sorted([*self.failures, failure], key=lambda each: each.moment.t)[-_MOST_FAILURES:]

    def add_view(self, view: messages.View) -> None:
        """Adds a moment or a failure of protocol 1."""
        groups = []
        for each in view.groups:
            origin = Origin(each.model, each.module, "", each.line, each.caller, tuple(each.tags))
            number = self._numbers.setdefault(origin, len(self._numbers))
            self.origins_on(view.device)[number] = origin
            groups.append(Group(number, each.allocations, each.bytes, 0, 0, each.oldest_s, 0))
        try:
            moment = Moment(view.time_s, view.time_s, view.total, view.phase, compress(pack_groups(groups)))
        except (struct.error, OverflowError):
            raise ValueError("a group is too large") from None
        self.add_moment(view.device, moment)
        if view.requested is not None and view.device != "ram":
            self.add_failure(Failure(int(view.device.removeprefix("gpu")), moment, view.requested))

    def extend(self, until: float) -> None:
        """The agent sends a device's moment only if that has changed, so the others have lasted."""
        for archive in self.archives.values():
            archive.extend(until)

    def shrink(self) -> None:
        for archive in self.archives.values():
            archive.shrink_to(_BYTES_AFTER_THE_END)
