"""Reports as Markdown: whole, in short, and the difference between two."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mmgp._analysis.breakdown import ROLES, break_down
from mmgp._analysis.moments import Group, Origin
from mmgp._analysis.report import Report
from mmgp._telemetry.event_format import escape, table, timeline_json
from mmgp.sizes import in_words

_ROWS, _ROWS_IN_SHORT = 30, 10
_ORIGIN = ["Model", "Module", "Line", "Called from", "Tags"]


class MismatchError(ValueError):
    """Two reports cannot be compared."""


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
        raise MismatchError(f"one report is of {first['kind'].upper()} and the other of {second['kind'].upper()}")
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
    yield f"Made at {escape(report['created'])}. Allocations from {in_words(report['min_bytes'])} up are all recorded."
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
    sums = moment if "models" in moment else _sums_of_groups(report, moment)
    has_roles = sums is moment
    unowned = moment["total"] - sum(each["bytes"] for each in sums["models"])
    yield f"## {escape(title)}"
    yield f"{in_words(moment['total'])} in all, of which {in_words(max(unowned, 0))} has no origin."
    if sums["away"]:
        yield f"Not in VRAM: {escape(_away(sums))}."
    if advice := moment.get("advice"):
        yield escape(advice["text"])
        yield "    " + " ".join(advice["code"].split()) if advice["code"] and advice["code"].isprintable() else ""
    if not sums["models"]:
        return
    roles = ROLES if has_roles else {}
    models = [
        [
            each["name"] or "outside any model",
            in_words(each["bytes"]),
            *(in_words(each["roles"][role]) for role in roles),
            _away(each),
        ]
        for each in sums["models"]
    ]
    modules = [(each["name"], module) for each in sums["models"] if each["name"] for module in each["modules"]]
    modules.sort(key=lambda each: -each[1]["bytes"])
    holders = [
        [
            in_words(each["bytes"]),
            each["allocations"],
            _seconds(each["oldest_s"]),
            *_names(each),
            ROLES.get(each["role"], ""),
            _away(each),
        ]
        for each in sums["holders"]
    ]
    yield _some(["Model", "Size", *(name.capitalize() for name in roles.values()), "Not in VRAM"], models, _ROWS)
    if modules:
        yield _some(
            ["Model", "Module", "Size"], [[name, each["name"], in_words(each["bytes"])] for name, each in modules], rows
        )
    yield _some(["Size", "Allocations", "Oldest", *_ORIGIN, "Role", "Not in VRAM"], holders, rows)


def _sums_of_groups(report: Report, moment: Mapping[str, Any]) -> Mapping[str, Any]:
    """A report of mmgp 0.5 has no sums of its own."""
    origins = {
        number: Origin(each["model"], each["module"], "", each["line"], each["caller"], tuple(each["tags"]))
        for number, each in _by_id(report).items()
    }
    groups = (
        Group(each["origin"], each["allocations"], each["bytes"], 0, 0, each["oldest_s"], 0)
        for each in moment["groups"]
    )
    return break_down(groups, origins, moment["total"])


def _away(sums: Mapping[str, Any]) -> str:
    return ", ".join(f"{in_words(nbytes)} {place.replace('_', ' ')}" for place, nbytes in sums["away"].items())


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
