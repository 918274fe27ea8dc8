"""Reports as Markdown: whole, in short, and the difference between two."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mmgp._reports.report_files import Report
from mmgp._telemetry.event_format import escape, table, timeline_json
from mmgp.sizes import in_words

_ROWS, _ROWS_IN_SHORT = 30, 10
_ORIGIN = ["Model", "Module", "Line", "Called from", "Tags"]


def full(report: Report) -> str:
    origins = _by_id(report)
    busiest = sorted((each for each in report["origins"] if each["bytes"]), key=lambda each: -each["bytes"])
    totals = [
        [in_words(each["bytes"]), each["allocations"], _seconds(each["mean_lifetime_s"]), *_names(each)]
        for each in busiest
    ]
    largest = [
        [in_words(each["bytes"]), _seconds(each["age_s"]), *_names(origins[each["origin"]])]
        for each in report["largest_live"]
    ]
    dropped = report["events_dropped"]
    return _join(
        *_overview(report, report["phases"], _ROWS),
        "## The largest that are still live",
        _some(["Size", "Age", *_ORIGIN], largest, _ROWS),
        "## Totals by origin",
        _some(["Allocated", "Allocations", "Mean lifetime", *_ORIGIN], totals, _ROWS),
        "## Events since the last report",
        f"{dropped} older events were dropped." if dropped else "",
        timeline_json(report["events"]),
    )


def summary(report: Report) -> str:
    return _join(*_overview(report, sorted(report["phases"], key=lambda each: -each["total"])[:1], _ROWS_IN_SHORT))


def diff(first: Report, second: Report) -> str:
    if first["kind"] != second["kind"]:
        raise ValueError(f"one report is of {first['kind'].upper()} and the other of {second['kind'].upper()}")
    before, after = (
        {_title(each, each["name"], report): each for each in report["phases"]} for report in (first, second)
    )
    parts = [f"# From the first {escape(first['kind']).upper()} report to the second"]
    for title in before | after:
        moments = [[phases[title]] if title in phases else [] for phases in (before, after)]
        parts += _changes(f"The peak of {escape(title)}", (first, moments[0]), (second, moments[1]))
    return _join(*parts, *_changes("Still live", (first, first["live"]), (second, second["live"])))


def _overview(report: Report, shown_phases: Sequence[Mapping[str, Any]], rows: int) -> Iterator[str]:
    yield f"# {escape(report['kind']).upper()} report" + " of a simulated GPU" * report["simulated"]
    yield f"Made at {escape(report['created'])}. Allocations from {in_words(report['min_bytes'])} up have an origin."
    if process := report.get("process"):
        pinned = [(f"pinned by {owner}", nbytes) for owner, nbytes in process["pinned"].items()]
        parts = [*((name, process[name]) for name in ("resident", "tensors", "cache")), *pinned]
        parts += [(name, process[name]) for name in ("spill", "rest")]
        yield "## The process's RAM"
        yield table(["Part", "Size"], [[name, in_words(nbytes)] for name, nbytes in parts])
    if alive := report.get("alive_after_release"):
        yield "## Models that are still alive after a release"
        cells = [[each["id"], each["class"], ", ".join(each["files"]), _seconds(each["released_s"])] for each in alive]
        yield table(["Model", "Class", "Files", "Released at"], cells)
    peaks = [
        [_title(each, each["name"], report), in_words(each["total"]), _seconds(each["time_s"])]
        for each in report["phases"]
    ]
    yield "## Phases"
    yield _some(["Phase", "Peak", "At"], peaks, len(peaks))
    for each in report["failures"]:
        title = f"Out of memory in {_title(each, each['phase'], report)}, asking for {in_words(each['requested'])}"
        yield from _moment(report, title, each, rows)
    for each in shown_phases:
        yield from _moment(report, f"The peak of {_title(each, each['name'], report)}", each, rows)
    for each in report["live"]:
        yield from _moment(report, _title(each, "Still live", report), each, rows)


def _moment(report: Report, title: str, moment: Mapping[str, Any], rows: int) -> Iterator[str]:
    origins = _by_id(report)
    cells = [
        [in_words(each["bytes"]), each["allocations"], _seconds(each["oldest_s"]), *_names(origins[each["origin"]])]
        for each in moment["groups"]
    ]
    yield f"## {escape(title)}"
    yield f"{in_words(moment['total'])} in all, of which {in_words(moment['unlisted'])} has no origin."
    yield _some(["Size", "Allocations", "Oldest", *_ORIGIN], cells, rows)


def _changes(title: str, *sides: tuple[Report, Sequence[Mapping[str, Any]]]) -> list[str]:
    """Lists what has changed. Origins are matched by name, because their numbers differ from run to run."""
    totals = [sum(moment["total"] for moment in moments) for _, moments in sides]
    held: list[Counter[tuple[str, ...]]] = [Counter(), Counter()]
    for counter, (report, moments) in zip(held, sides, strict=True):
        origins = _by_id(report)
        for group in (group for moment in moments for group in moment["groups"]):
            counter[_names(origins[group["origin"]])] += group["bytes"]
    changed = [(held[1][key] - held[0][key], key) for key in {**held[0], **held[1]} if held[0][key] != held[1][key]]
    changed.sort(key=lambda each: -abs(each[0]))
    cells = [[_signed(change), in_words(held[0][key]), in_words(held[1][key]), *key] for change, key in changed]
    return [
        f"## {title}",
        f"From {in_words(totals[0])} to {in_words(totals[1])} ({_signed(totals[1] - totals[0])}).",
        _some(["Change", "First", "Second", *_ORIGIN], cells, _ROWS),
    ]


def _by_id(report: Report) -> dict[int, Mapping[str, Any]]:
    return {each["id"]: each for each in report["origins"]}


def _names(origin: Mapping[str, Any]) -> tuple[str, ...]:
    caller = "" if origin["caller"] == origin["line"] else origin["caller"]
    return origin["model"], origin["module"], origin["line"], caller, " > ".join(origin["tags"])


def _title(moment: Mapping[str, Any], name: str, report: Report) -> str:
    return f"{name} on GPU {moment['device']}" if report["kind"] == "vram" else name


def _some(header: Sequence[str], rows: Sequence[Sequence[object]], most: int) -> str:
    if not rows:
        return "None."
    return table(header, rows[:most]) + (f"\n\nAnd {len(rows) - most} more." if len(rows) > most else "")


def _seconds(value: float | None) -> str:
    return "" if value is None else f"{value:.3f} s"


def _signed(change: int) -> str:
    return f"{'-' if change < 0 else '+'}{in_words(abs(change))}"


def _join(*parts: str) -> str:
    return "\n\n".join(filter(None, parts)) + "\n"
