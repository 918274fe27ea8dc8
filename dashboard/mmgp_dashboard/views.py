"""Turns a process's moments into what the API says of them. Each function may run in another thread."""

import math
from typing import Any

from mmgp._analysis import advice, report
from mmgp._analysis.breakdown import UNKNOWN, break_down
from mmgp._analysis.moments import Failure, Moment, Situation
from mmgp.sizes import MIB
from mmgp_dashboard import messages, models
from mmgp_dashboard.process import Process

_MOST_GROUPS_IN_A_REPORT = 400
_MOST_EVENTS_IN_A_REPORT = 2000
_LONGEST_GAP = 3  # This many seconds may pass between two moments that the agent takes.
_USUAL_MIN_BYTES = 2 * MIB


def all_views(process: Process) -> list[models.View]:
    """Returns each device's present and highest moment, and the latest failure."""
    views = []
    for device in sorted(process.holdings.archives):
        if state := state_at(process, device, math.inf):
            views.append(_with_groups(process, of_a_state(process, device, state), state))
        if peak := peak_in(process, device):
            views.append(_with_groups(process, of_a_peak(process, device, peak), peak))
    for failure in process.holdings.failures[-1:]:
        views.append(_with_groups(process, of_a_failure(process, failure), failure.moment))
    return views


def state_at(process: Process, device: str, time: float) -> Moment | None:
    """If the moment of that time is no longer kept, it returns a nearby one of the same size, or None."""
    archive = process.holdings.archives.get(device)
    moment = archive.at(time) if archive else None
    if archive is None or moment is None or moment is archive.moments[-1] or time - moment.until <= _LONGEST_GAP:
        return moment
    sample = process.history.at(time)
    parts = ("tensors",) if device == "ram" else ("live", "spilled", "asleep")
    return archive.nearest_of_size(time, sum(sample.get(f"{device}.{name}", 0) for name in parts))


def peak_in(process: Process, device: str, start: float = -math.inf, end: float = math.inf) -> Moment | None:
    """Returns the highest moment that is kept in a range. If none is, it works like `state_at`."""
    archive = process.holdings.archives.get(device)
    if archive is None:
        return None
    if peak := archive.highest(start, end):
        return peak
    reached = max((each.get(f"{device}.peak", 0) for each in process.history.between(start, end, 1)[1:]), default=0)
    return archive.nearest_of_size(end, reached)


def of_a_state(process: Process, device: str, moment: Moment, end: float = math.inf) -> models.View:
    return _view(process, device, "now", moment, max(min(moment.until, end), moment.t))


def of_a_peak(
    process: Process, device: str, moment: Moment, start: float = -math.inf, end: float = math.inf
) -> models.View:
    failures = [each for each in process.holdings.failures_until(end) if f"gpu{each.device}" == device]
    tip = advice.at_a_peak(
        moment, process.holdings.origins_on(device), situation_at(process, device, moment.t), failures
    )
    return _view(process, device, "peak", moment, min(max(moment.t, start), moment.until), tip)


def of_a_failure(process: Process, failure: Failure) -> models.View:
    device = f"gpu{failure.device}"
    tip = advice.at_a_failure(failure, process.holdings.origins_on(device))
    return _view(process, device, "failure", failure.moment, failure.moment.t, tip, failure.requested)


def situation_at(process: Process, device: str, time: float) -> Situation:
    """Takes the GPU's figures from the first sample that has them, from this time on."""
    later = (each for each in process.history.between(time, time, 1)[::-1] if f"{device}.total" in each)
    sample = next(later, process.latest)
    total, limit, others = (round(sample.get(f"{device}.{name}", 0)) for name in ("total", "limit", "others"))
    training = process.status.training.get(device, messages.Training()).model_dump()
    return Situation(total, limit, others, spills=process.status.spills, **training)


def report_at(process: Process, kind: str, start: float, end: float) -> dict[str, Any]:
    """Builds a report from the moments that are kept. Each device has one phase, that of its peak in the range."""
    names = [name for name in sorted(process.holdings.archives) if (name == "ram") == (kind == "ram")]
    devices = {0 if name == "ram" else int(name.removeprefix("gpu")): name for name in names}
    peaks = [(number, peak) for number, name in devices.items() if (peak := peak_in(process, name, start, end))]
    found = report.Findings(
        0 if process.status.records_all else _USUAL_MIN_BYTES,
        peaks,
        process.holdings.failures_until(end) if kind == "vram" else [],
        [(number, state) for number, name in devices.items() if (state := state_at(process, name, end))],
        {number: situation_at(process, devices[number], peak.t) for number, peak in peaks},
    )
    is_simulated = process.status.allocator == "simulated" and kind == "vram"
    built = report.assemble(kind, is_simulated, found, process.holdings.origins_on(kind), _MOST_GROUPS_IN_A_REPORT)
    matches = process.events.search(start, end, "", _MOST_EVENTS_IN_A_REPORT)
    events = [event.model_dump(mode="json") for event in matches.events]
    return built | {"events": events, "events_dropped": matches.unsearched + matches.count - len(events)}


def _view(
    process: Process,
    device: str,
    when: models.When,
    moment: Moment,
    time: float,
    tip: dict[str, Any] | None = None,
    requested: int | None = None,
) -> models.View:
    groups, origins = moment.groups(), process.holdings.origins_on(device)
    return models.View.model_validate(
        {"device": device, "when": when, "phase": moment.phase, "time_s": time, "total": moment.total}
        | {"unlisted": max(moment.total - sum(group.bytes for group in groups), 0), "groups": []}
        | {"requested": requested, "advice": tip, **break_down(groups, origins, moment.total, time - moment.t)}
    )


def _with_groups(process: Process, view: models.View, moment: Moment) -> models.View:
    """Adds a row for each origin. The page does not need those, and they can be many."""
    origins, rows = process.holdings.origins_on(view.device), report.by_origin(moment.groups(), view.time_s - moment.t)
    groups = [models.Group.model_validate(origins.get(row["origin"], UNKNOWN)._asdict() | row) for row in rows]
    return view.model_copy(update={"groups": groups})
