"""Builds the messages that the agent sends."""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from mmgp import protocol, variables
from mmgp._install.installation import INSTALLATION
from mmgp._reports import reports
from mmgp._telemetry.event_format import clean
from mmgp._telemetry.recorder import RAM, STARTED, VRAM, Failure, Recorder
from mmgp.allocator import events
from mmgp.protocol import Message

_MOST_GROUPS = 400
_MOST_CELLS = 2048
_MOST_EVENTS = 2000
_LONGEST_COMMAND = 300
_SECONDS_OF_PATIENCE = {"failure": 5, "holders": 120}


def hello(name: str) -> Message:
    return {
        "type": "hello",
        "protocol": protocol.VERSION,
        "id": name,
        "pid": os.getpid(),
        "command": clean(_command()[:_LONGEST_COMMAND]),
        "rank": variables.rank(),
        "started": time.time() - (time.perf_counter() - STARTED),
    }


def status() -> Message:
    return {
        "type": "status",
        "allocator": "simulated" if VRAM.is_simulated else "mmgp" if INSTALLATION.core else "pytorch",
        "debugging": VRAM.records_all or VRAM.is_debugging or RAM.is_debugging,
        "phase": VRAM.phase,
        "events_dropped": events.dropped(),
        "fixed": _fixed(),
    }


def _fixed() -> list[dict[str, Any]]:
    """Lists what the pager has to leave in place, by its cause. The largest comes first."""
    sites = VRAM.core.paging.sites() if VRAM.core and INSTALLATION.pager.library else []
    return [
        {"device": f"gpu{site.device}", "reason": site.reason, "line": site.line, "bytes": site.nbytes}
        for site in sorted(sites, key=lambda each: -each.nbytes)[:_MOST_GROUPS]
        if site.storages
    ]


def events_since(cursor: int) -> tuple[Message, int]:
    """Returns a message with the events after `cursor`, and the next cursor. Too many are cut to the latest ones."""
    start = max(cursor, events.cursor() - _MOST_EVENTS)
    entries, end = events.since(start)
    return {"type": "events", "events": events.as_json(entries, STARTED), "skipped": end - cursor - len(entries)}, end


def holders() -> Message:
    """Describes what is live now on each device, and what was live at its highest peak."""
    views: list[dict[str, Any]] = []
    for recorder in (VRAM, RAM):
        peaks, moments = recorder.peaks(), []
        for now in recorder.live():
            moments.append({"when": "now", "phase": recorder.phase, **reports.moment_as_json(now, _MOST_GROUPS)})
            own = [(phase, peak) for (phase, device), peak in peaks.items() if device == now.device]
            if own:
                phase, peak = max(own, key=lambda each: each[1].total)
                moments.append({"when": "peak", "phase": phase, **reports.moment_as_json(peak, _MOST_GROUPS)})
        views += _with_names(recorder, moments, "holders")
    return {"type": "holders", "views": views}


def failure(latest: Failure) -> Message:
    (view,) = _with_names(VRAM, [{"when": "failure", **reports.failure_as_json(latest, _MOST_GROUPS)}], "failure")
    return {"type": "failure", "view": view}


def pages() -> Message:
    maps = []
    for device in VRAM.ledger.devices() if VRAM.ledger else ():
        if VRAM.core is not None:
            size, cells = VRAM.core.telemetry.page_map(device, _MOST_CELLS)
            maps.append({"device": f"gpu{device}", "cell_size": size, "cells": cells})
    return {"type": "pages", "maps": maps}


def report(recorder: Recorder) -> Message:
    """Builds a report without consuming the events that the user's own next report will list."""
    entries, end = events.since(max(events.cursor() - _MOST_EVENTS, 0))
    return {"type": "report", "report": reports.build(recorder, entries, end - len(entries), _MOST_GROUPS)}


def set_debugging(on: bool) -> None:
    for recorder in (VRAM, RAM):
        recorder.set_records_all(on)


def _with_names(recorder: Recorder, moments: Sequence[dict[str, Any]], purpose: str) -> Iterable[dict[str, Any]]:
    names = recorder.describe(
        {group["origin"] for moment in moments for group in moment["groups"]}, _SECONDS_OF_PATIENCE[purpose]
    )
    for moment in moments:
        for group in moment["groups"]:
            group.update(names[group["origin"]])
            del group["stack"]
        yield {**moment, "device": f"gpu{moment['device']}" if recorder is VRAM else "ram"}


def _command() -> str:
    if "ipykernel" in sys.modules:
        return "notebook"
    program, *arguments = sys.argv or [""]
    path = Path(program)
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join([path.parent.name if path.name == "__main__.py" else path.name or "python", *arguments])
