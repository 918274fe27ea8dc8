"""Makes reports. docs/debugging.md gives their format."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from mmgp._analysis.report import Report, assemble
from mmgp._reports import process, report_text
from mmgp._telemetry import events
from mmgp._telemetry.census import CENSUS
from mmgp._telemetry.recorder import STARTED, Recorder

_cursors: dict[str, int] = {}  # For each kind of report, this is the event cursor at which the last one ended.


def write(recorder: Recorder, path: str | os.PathLike[str]) -> Report:
    """Writes a report and returns it. If the files cannot be written, the next report includes these events."""
    target = Path(path)
    if target.suffix.lower() == ".md":
        raise ValueError(f"{target} is the name for the Markdown. Give that of the JSON, such as {target.stem}.json.")
    cursor = _cursors.get(recorder.kind, 0)
    entries, end = events.since(cursor)
    CENSUS.take()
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
    found = recorder.findings(as_at_stop=most is None, most=most)
    report = assemble(recorder.kind, recorder.is_simulated, found, recorder.describe(found.origins()), most)
    report |= {"events": events.as_json(entries, STARTED), "events_dropped": dropped}
    if recorder.kind == "ram":
        report |= {"process": process.ram_split(), "alive_after_release": process.alive_after_release(STARTED)}
    return report
