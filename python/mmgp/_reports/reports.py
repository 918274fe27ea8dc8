"""Makes reports. docs/debugging.md gives their format."""

import json
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mmgp._reports import process, report_text
from mmgp._reports.report_files import FORMAT, VERSION, Report
from mmgp._telemetry import events
from mmgp._telemetry.recorder import STARTED, Failure, Recorder
from mmgp.native.ledger import Moment

_cursors: dict[str, int] = {}  # For each kind of report, this is the event cursor at which the last one ended.


def write(recorder: Recorder, path: str | os.PathLike[str]) -> Report:
    """Writes a report and returns it. If the files cannot be written, the next report includes these events."""
    target = Path(path)
    if target.suffix.lower() == ".md":
        raise ValueError(f"{target} is the name for the Markdown. Give that of the JSON, such as {target.stem}.json.")
    cursor = _cursors.get(recorder.kind, 0)
    entries, end = events.since(cursor)
    report = build(recorder, entries, end - cursor - len(entries))
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(json.dumps(report, indent=1), encoding="utf-8")
    beside = target.with_suffix(".md") if target.suffix.lower() == ".json" else target.with_name(f"{target.name}.md")
    beside.write_text(report_text.full(report), encoding="utf-8")
    _cursors[recorder.kind] = end
    return report


def skip_events(recorder: Recorder) -> None:
    _cursors[recorder.kind] = events.cursor()


def build(recorder: Recorder, entries: Iterable[events.Event], dropped: int, most: int | None = None) -> Report:
    """Builds a report. With `most`, it describes the present for a dashboard, and each list is cut to that length."""
    found = recorder.findings(as_at_stop=most is None)
    phases = [{"name": name, **moment_as_json(moment, most)} for name, moment in found.phases]
    failures = [failure_as_json(each, most) for each in found.failures]
    live = [moment_as_json(each, most) for each in found.live]
    busiest = sorted(found.totals, key=lambda each: -each.bytes)[:most]
    totals = {each.origin: each for each in found.totals}
    used = {group["origin"] for moment in (*phases, *failures, *live) for group in moment["groups"]}
    origins = []
    for number, names in recorder.describe(
        sorted({*used, *(each.origin for each in busiest), *(each.origin for _, each in found.largest)})
    ).items():
        total = totals.get(number)
        mean = total.lifetimes / total.freed if total and total.freed else None
        figures = {name: getattr(total, name, 0) for name in ("allocations", "bytes", "freed")}
        origins.append({"id": number, **names, **figures, "mean_lifetime_s": mean})
    report = {
        "format": FORMAT,
        "version": VERSION,
        "kind": recorder.kind,
        "simulated": recorder.is_simulated,
        "created": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "min_bytes": found.min_bytes,
        "phases": phases,
        "failures": failures,
        "live": live,
        "largest_live": [
            {"device": device, "origin": each.origin, "bytes": each.bytes, "age_s": round(each.oldest_s, 4)}
            for device, each in found.largest
        ],
        "origins": origins,
        "events": events.as_json(entries, STARTED),
        "events_dropped": dropped,
    }
    if recorder.kind == "ram":
        report |= {"process": process.ram_split(), "alive_after_release": process.alive_after_release(STARTED)}
    return report


def moment_as_json(moment: Moment, most: int | None = None) -> dict[str, Any]:
    groups = moment.groups(most)
    return {
        "device": moment.device,
        "time_s": round(moment.t - STARTED, 4),
        "total": moment.total,
        "unlisted": max(moment.total - sum(group.bytes for group in groups), 0),
        "groups": [
            {
                "origin": origin,
                "allocations": count,
                "bytes": nbytes,
                "largest": largest,
                "oldest_s": oldest,
                "newest_s": newest,
            }
            for origin, count, nbytes, largest, oldest, newest in groups
        ],
    }


def failure_as_json(failure: Failure, most: int | None = None) -> dict[str, Any]:
    return {"requested": failure.requested, "phase": failure.phase, **moment_as_json(failure.moment, most)}
