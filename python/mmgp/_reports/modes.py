"""What the two debug modes have in common."""

from mmgp._reports import reports
from mmgp._telemetry import events
from mmgp._telemetry.census import CENSUS
from mmgp._telemetry.recorder import Recorder


def start(recorder: Recorder, min_mb: float) -> None:
    was_on = recorder.is_debugging
    recorder.start(min_mb)
    if not was_on:
        events.start()


def stop(recorder: Recorder) -> None:
    if recorder.is_debugging:
        CENSUS.take()
        recorder.stop()
        events.stop()


def reset(recorder: Recorder) -> None:
    recorder.reset()
    reports.skip_events(recorder)


def mark(recorder: Recorder, name: str) -> None:
    check_name("a phase", name)
    if recorder.is_debugging:  # The peak of the phase that ends is about to be put aside.
        CENSUS.take_if_affordable()
    recorder.begin_phase(name)
    events.record("mark", name)


def check_name(what: str, name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"the name of {what} must be text, not {name!r}")
    return name
