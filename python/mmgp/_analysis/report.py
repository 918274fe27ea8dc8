"""Puts moments into the form of a report. docs/debugging.md gives the format."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mmgp._analysis import advice
from mmgp._analysis.breakdown import UNKNOWN, break_down
from mmgp._analysis.moments import Failure, Group, Moment, Origins, Situation

FORMAT = "mmgp-report"
VERSION = 1
_MOST_HOLDERS = 400

Report = dict[str, Any]


class Findings(NamedTuple):
    """What a report tells. Each moment and each group is paired with its device."""

    min_bytes: int
    peaks: Sequence[tuple[int, Moment]]
    failures: Sequence[Failure]
    live: Sequence[tuple[int, Moment]]
    situations: Mapping[int, Situation]
    largest: Sequence[tuple[int, Group]] = ()
    totals: Mapping[int, Mapping[str, Any]] = {}

    def origins(self) -> set[int]:
        moments = (moment.origins() for _, moment in (*self.peaks, *self.live))
        failures = (each.origins() for each in self.failures)
        return {each.origin for _, each in self.largest}.union(self.totals, *moments, *failures)


def assemble(kind: str, is_simulated: bool, found: Findings, origins: Origins, most: int | None = None) -> Report:
    """Returns a report without its events. With `most`, lists of origins are cut to that length, but no sum is."""

    def as_json(device: int, moment: Moment) -> dict[str, Any]:
        return _moment(device, moment, origins, most)

    def advice_for(device: int, peak: Moment) -> dict[str, Any] | None:
        failures = [each for each in found.failures if each.device == device]
        return advice.at_a_peak(peak, origins, found.situations.get(device, Situation()), failures)

    phases = [
        {"name": moment.phase, **as_json(device, moment), "advice": advice_for(device, moment)}
        for device, moment in found.peaks
    ]
    failures = [
        {"requested": each.requested, "phase": each.moment.phase, **as_json(each.device, each.moment)}
        | {"advice": advice.at_a_failure(each, origins)}
        for each in found.failures
    ]
    live = [as_json(*each) for each in found.live]
    listed = {group["origin"] for moment in (*phases, *failures, *live) for group in moment["groups"]}
    listed |= {*found.totals, *(each.origin for _, each in found.largest)}
    no_totals = {"allocations": 0, "bytes": 0, "freed": 0, "mean_lifetime_s": None}
    return {
        "format": FORMAT,
        "version": VERSION,
        "kind": kind,
        "simulated": is_simulated,
        "created": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "min_bytes": found.min_bytes,
        "phases": phases,
        "failures": failures,
        "live": live,
        "largest_live": [
            {"device": device, "origin": each.origin, "bytes": each.bytes, "age_s": round(each.oldest_s, 4)}
            for device, each in found.largest
        ],
        "origins": [
            {"id": number, **origins.get(number, UNKNOWN).as_json(), **found.totals.get(number, no_totals)}
            for number in sorted(listed)
        ],
    }


def by_origin(groups: Iterable[Group], age: float = 0) -> list[dict[str, Any]]:
    """Joins the groups that differ only in where their bytes are, and lists the largest first."""
    rows: dict[int, dict[str, Any]] = {}
    for group in groups:
        oldest, newest = round(group.oldest_s + age, 4), round(group.newest_s + age, 4)
        first = {"origin": group.origin, "allocations": 0, "bytes": 0, "largest": 0}
        row = rows.setdefault(group.origin, {**first, "oldest_s": oldest, "newest_s": newest})
        row["allocations"] += group.allocations
        row["bytes"] += group.bytes
        row["largest"] = max(row["largest"], group.largest)
        row["oldest_s"], row["newest_s"] = max(row["oldest_s"], oldest), min(row["newest_s"], newest)
    return sorted(rows.values(), key=lambda row: -row["bytes"])


def _moment(device: int, moment: Moment, origins: Origins, most: int | None) -> dict[str, Any]:
    groups = moment.groups()
    listed = by_origin(each for each in groups if not each.is_minor)[:most]
    sums = break_down(groups, origins, moment.total)
    return {
        "device": device,
        "time_s": moment.t,
        "total": moment.total,
        "unlisted": max(moment.total - sum(each["bytes"] for each in listed), 0),
        "groups": listed,
        **sums,
        "holders": sums["holders"][:_MOST_HOLDERS],
    }
