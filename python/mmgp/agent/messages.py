"""Builds the messages that the agent sends."""

import functools
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from mmgp import protocol, variables
from mmgp._install.installation import INSTALLATION
from mmgp._reports import reports
from mmgp._telemetry import events
from mmgp._telemetry.census import CENSUS
from mmgp._telemetry.event_format import clean
from mmgp._telemetry.recorder import RAM, STARTED, VRAM, Recorder
from mmgp._telemetry.uploads import UPLOADS
from mmgp._torch.devices import NVML
from mmgp.protocol import Message

MOST_EVENTS = 2000
_MOST_GROUPS = 400
_MOST_CELLS = 2048


def hello(name: str) -> Message:
    return {
        "type": "hello",
        "protocol": protocol.VERSION,
        "id": name,
        "pid": os.getpid(),
        "command": clean(_command()),
        "rank": variables.rank(),
        "started": time.time() - (time.perf_counter() - STARTED),
    }


def status(pinned: dict[str, int]) -> Message:
    return {
        "type": "status",
        "allocator": "simulated" if VRAM.is_simulated else "mmgp" if INSTALLATION.core else "pytorch",
        "debugging": VRAM.records_all or VRAM.is_debugging or RAM.is_debugging,
        "records_all": VRAM.records_all,
        "phase": VRAM.phase,
        "events_dropped": events.dropped(),
        "fixed": _fixed(),
        "pinned": {clean(owner): nbytes for owner, nbytes in pinned.items()},
        "spills": INSTALLATION.spills,
        "training": {f"gpu{device}": dict(needs) for device, needs in VRAM.training.items()},
        "bus_rates": {f"gpu{device}": _bus_rate(device) for device in _devices_that_move()},
    }


def _devices_that_move() -> set[int]:
    return {*UPLOADS.by_device, *(VRAM.devices() if INSTALLATION.pager.library else ())}


@functools.cache
def _bus_rate(device: int) -> int:
    return NVML.bus_rate(device) or 0


def _fixed() -> list[dict[str, Any]]:
    """Lists what the pager has to leave in place, by its cause. The largest comes first."""
    sites = VRAM.core.paging.sites() if VRAM.core and INSTALLATION.pager.library else []
    return [
        {"device": f"gpu{site.device}", "reason": site.reason, "line": site.line, "bytes": site.nbytes}
        for site in sorted(sites, key=lambda each: -each.nbytes)[:_MOST_GROUPS]
        if site.storages
    ]


def events_since(cursor: int) -> tuple[Message, int]:
    """Returns a message with the first `MOST_EVENTS` events after `cursor`, and the next cursor."""
    entries, end = events.some_since(cursor, MOST_EVENTS)
    return {"type": "events", "events": events.as_json(entries, STARTED), "skipped": end - cursor - len(entries)}, end


def latest_events() -> Message:
    start = max(events.cursor() - MOST_EVENTS, 0)
    return events_since(start)[0] | {"skipped": start}


def pages() -> Message:
    maps = []
    for device in VRAM.devices():
        if VRAM.core is not None:
            size, cells = VRAM.core.telemetry.page_map(device, _MOST_CELLS)
            maps.append({"device": f"gpu{device}", "cell_size": size, "cells": cells})
    return {"type": "pages", "maps": maps}


def report(recorder: Recorder) -> Message:
    """Builds a report without consuming the events that the user's own next report will list."""
    CENSUS.take_beside_the_job()
    entries, end = events.since(max(events.cursor() - MOST_EVENTS, 0))
    return {"type": "report", "report": reports.build(recorder, entries, end - len(entries), _MOST_GROUPS)}


def set_debugging(on: bool) -> None:
    for recorder in (VRAM, RAM):
        recorder.set_records_all(on)


def _command() -> str:
    if "ipykernel" in sys.modules:
        return "notebook"
    program, *arguments = sys.argv or [""]
    path = Path(program)
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join([path.parent.name if path.name == "__main__.py" else path.name or "python", *arguments])
