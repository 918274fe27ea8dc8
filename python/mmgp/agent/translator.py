"""Turns the timeline's updates into messages for one reader, which is told of each origin only once."""

import base64
import itertools
from collections.abc import Iterator
from typing import Any

from mmgp._analysis.moments import Failure, Moment, Origin
from mmgp._telemetry.names import NAMES
from mmgp._telemetry.recorder import RAM, VRAM, Recorder
from mmgp.agent.timeline import Update
from mmgp.protocol import Message

_ORIGINS_A_MESSAGE = 5000


class Translator:
    def __init__(self) -> None:
        self._told: dict[Recorder, dict[int, Origin]] = {VRAM: {}, RAM: {}}
        self._names_version = NAMES.version

    def messages(self, update: Update) -> Iterator[Message]:
        """Yields the origins first and the samples last, so that a reader has whatever a message refers to."""
        is_renamed, self._names_version = self._names_version != NAMES.version, NAMES.version
        wanted: dict[Recorder, set[int]] = {VRAM: set(), RAM: set()}
        for device, moment in update.moments:
            wanted[RAM if device == "ram" else VRAM] |= moment.origins()
        wanted[VRAM].update(*(failure.origins() for failure in update.failures))
        for source, told in self._told.items():
            described = source.describe(wanted[source] | told.keys() if is_renamed else wanted[source] - told.keys())
            fresh = [(number, origin) for number, origin in described.items() if told.get(number) != origin]
            told.update(fresh)
            for start in range(0, len(fresh), _ORIGINS_A_MESSAGE):
                yield _origins(source, fresh[start : start + _ORIGINS_A_MESSAGE])
        for device, pairs in itertools.groupby(update.moments, key=lambda pair: pair[0]):
            yield {"type": "moments", "device": device, "moments": [_moment(moment) for _, moment in pairs]}
        yield from map(_failure, update.failures)
        if update.samples:
            yield {"type": "samples", "samples": update.samples}


def _origins(source: Recorder, fresh: list[tuple[int, Origin]]) -> Message:
    """Many origins share a stack, so each has only the index of its own."""
    stacks: dict[tuple[str, ...], int] = {}
    rows = [(number, *origin[:-1], stacks.setdefault(origin.stack, len(stacks))) for number, origin in fresh]
    return {"type": "origins", "kind": source.kind, "origins": rows, "stacks": list(stacks)}


def _moment(moment: Moment) -> dict[str, Any]:
    return moment._asdict() | {"compressed": base64.b64encode(moment.compressed).decode()}


def _failure(failure: Failure) -> Message:
    parts = {"moment": _moment(failure.moment), "situation": failure.situation._asdict()}
    return {"type": "out_of_memory", **failure._asdict(), **parts}
