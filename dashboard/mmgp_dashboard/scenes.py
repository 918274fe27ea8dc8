"""Puts together all that the page shows of one process, so that no two of its parts come from different times."""

import math
from typing import Annotated, Literal

from pydantic import BaseModel, Field, FiniteFloat

from mmgp._analysis.moments import Failure
from mmgp_dashboard import models, trends, views
from mmgp_dashboard.process import Process

_EVENTS_SHOWN = 200
_HOLDERS_SHOWN = 100
# These durations are in seconds.
_FATAL_WITHIN = 3
_TRAFFIC_OVER = 5
_PRESENT_WITHIN = 3


class Choice(BaseModel):
    """What the user has picked. If a process died of a failure, that is shown until a GPU or a moment is picked."""

    gpu: str = ""
    memory: Literal["vram", "ram"] = "vram"
    when: models.When | None = None
    span: Annotated[FiniteFloat, Field(ge=0, description="The seconds up to the present, or 0 for all.")] = 0
    start: Annotated[FiniteFloat | None, Field(description="With `end`, the range takes the place of the span.")] = None
    end: FiniteFloat | None = None
    since: Annotated[FiniteFloat | None, Field(description="With `until`, a part of the range to look at.")] = None
    until: FiniteFloat | None = None
    filter: Annotated[str, Field(max_length=1000, description="Words that an event must have.")] = ""
    points: Annotated[int, Field(ge=0, le=5000, description="The samples for a chart, or 0 for none.")] = 0

    def looked_at(self) -> tuple[float, float]:
        """Returns the times that the holders and the events come from."""
        for start, end in ((self.since, self.until), (self.start, self.end)):
            if start is not None and end is not None:
                return start, end
        return -math.inf, math.inf


def compose(process: Process, choice: Choice) -> models.Scene:
    """It may run in another thread."""
    summary, latest = process.summary(), process.latest_time
    since, until = choice.looked_at()
    until = min(until, latest)
    failures = process.holdings.failures_until(until)
    fatal = next((each for each in failures[-1:] if _is_fatal(process, each)), None)
    gpus = sorted(
        {name.partition(".")[0] for name in summary.latest if name.startswith("gpu")}
        | {f"gpu{each.device}" for each in failures},
        key=lambda name: (len(name), name),
    )
    gpu = choice.gpu if choice.gpu in gpus else f"gpu{fatal.device}" if fatal else next(iter(gpus), None)
    device = gpu if gpu and choice.memory == "vram" else "ram"
    failure = next((each for each in reversed(failures) if f"gpu{each.device}" == device), None)
    when = choice.when or ("failure" if fatal else "now")
    when = "now" if when == "failure" and failure is None else when
    sample = process.history.at(until)
    view = _view(process, device, when, failure, since, until)
    if choice.start is not None and choice.end is not None:
        start, end = choice.start, choice.end
    else:
        start, end = max(latest - choice.span, 0) if choice.span else 0, latest
    is_present = latest - until <= _PRESENT_WITHIN
    return models.Scene(
        process=summary,
        start=start,
        end=end,
        gpus=gpus,
        gpu=gpu,
        sample=sample,
        series=process.series(start, end, choice.points) if choice.points else None,
        when=when,
        view=view and view.model_copy(update={"holders": view.holders[:_HOLDERS_SHOWN]}),
        is_nearby=view is not None and when != "failure" and _is_outside(view.time_s, when, since, until, latest),
        highest=_higher_than(view, process, device, since, until) if when == "peak" else None,
        failures=[_failed(each, each is fatal) for each in failures],
        events=process.events.search(since, until, choice.filter, _EVENTS_SHOWN),
        leaks=trends.leaks(process, device, until),
        traffic=trends.traffic(process, gpu, since if since > -math.inf else until - _TRAFFIC_OVER, until)
        if gpu
        else None,
        present=_present(process, gpu) if is_present else None,
    )


def _view(
    process: Process, device: str, when: models.When, failure: Failure | None, since: float, until: float
) -> models.View | None:
    if when == "failure" and failure is not None:
        return views.of_a_failure(process, failure)
    if when == "peak":
        peak = views.peak_in(process, device, since, until)
        return peak and views.of_a_peak(process, device, peak, since, until)
    # A moment that is later than the last sample is the peak of a window that the tiles do not show yet.
    is_sampled = process.state == "running" or until < process.latest_time
    state = views.state_at(process, device, process.history.at(until).get("t", until) if is_sampled else until)
    return state and views.of_a_state(process, device, state, until)


def _is_outside(time: float, when: models.When, since: float, until: float, latest: float) -> bool:
    if when == "peak":
        return not since <= time <= until
    return until < latest and not until - _PRESENT_WITHIN <= time <= until


def _higher_than(view: models.View | None, process: Process, device: str, since: float, until: float) -> float | None:
    """A sample's peak lies somewhere between it and the sample before, so both must be in the range."""
    inside = [each for each in process.history.samples if since <= each["t"] <= until]
    highest = max((each.get(f"{device}.peak", 0) for each in inside[1:]), default=0)
    return highest if device in process.holdings.archives and highest > 1.02 * (view.total if view else 0) else None


def _is_fatal(process: Process, failure: Failure) -> bool:
    is_last = failure is process.holdings.failures[-1]
    has_ended_soon = process.latest_time - failure.moment.t <= _FATAL_WITHIN
    has_no_other_cause = process.state in ("killed", "gone") or process.error.startswith("SystemExit")
    return is_last and ("out of memory" in process.error.lower() or (has_no_other_cause and has_ended_soon))


def _failed(failure: Failure, is_fatal: bool) -> models.Failed:
    moment = failure.moment
    figures = {"time_s": moment.t, "requested": failure.requested, "total": moment.total}
    return models.Failed.model_validate({"device": f"gpu{failure.device}", "is_fatal": is_fatal, **figures})


def _present(process: Process, gpu: str | None) -> models.Present:
    return models.Present(
        map=next((each for each in process.maps if each.device == gpu), None),
        fixed=[each for each in process.status.fixed if each.device == gpu],
        pinned=process.status.pinned,
    )
