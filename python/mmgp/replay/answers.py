"""The answers of `mmgp replay`, in words and as JSON."""

import dataclasses
from typing import Any

from mmgp.replay.history import Caveats
from mmgp.replay.paging import Slowdown
from mmgp.replay.simulation import Outcome
from mmgp.sizes import in_words

CONTEXT_NOTE = "These figures are for tensors alone. A CUDA context needs more on top, often 0.3 to 1 GiB."
_NO_CAVEATS = Caveats()


def as_json(outcome: Outcome | Slowdown, caveats: Caveats) -> dict[str, Any]:
    return {
        **dataclasses.asdict(outcome),
        "complete": caveats.is_complete,
        "ends_early": caveats.ends_early,
        "fatal_ooms": [each._asdict() for each in caveats.fatal_ooms],
        "caught_ooms": caveats.caught_ooms,
        "simulated": True,
        "note": " ".join(_notes(caveats)),
    }


def describe(outcome: Outcome | Slowdown, caveats: Caveats = _NO_CAVEATS) -> str:
    if isinstance(outcome, Slowdown):
        figures = _slowdown(outcome, "the job" if caveats.is_complete else "the recorded part of the job")
    else:
        figures = _fit(outcome)
    return "\n".join([figures, *_notes(caveats)])


def _why_incomplete(caveats: Caveats) -> str:
    reasons = [
        f"The job ran out of memory on GPU {each.device} and got no further: "
        f"it asked for {in_words(each.size)} with {in_words(each.live)} in use. That request is counted."
        for each in caveats.fatal_ooms
    ]
    if caveats.ends_early:
        reasons.append("The trace ends early: the job was killed or is still running, or the disk was full.")
    return " ".join([*reasons, "The rest of the job may need more."])


def _notes(caveats: Caveats) -> list[str]:
    notes = [] if caveats.is_complete else [_why_incomplete(caveats)]
    if largest := caveats.largest_caught_oom:
        errors = (
            "an out-of-memory error" if caveats.caught_ooms == 1 else f"{caveats.caught_ooms:,} out-of-memory errors"
        )
        notes.append(
            f"The job caught {errors} and went on. Such requests are not counted. The largest was for "
            f"{in_words(largest.size)}, with {in_words(largest.live)} in use on GPU {largest.device}."
        )
    return [*notes, CONTEXT_NOTE]


def _slowdown(it: Slowdown, subject: str) -> str:
    return (
        f"With paging in {in_words(it.vram)}, {subject} takes {it.slowdown:.2f} times as long. "
        f"That is simulated, with a bus of {it.bus_rate / 1e9:g} GB/s and the recording GPU's speed:\n"
        f"  tensors at their peak  {in_words(it.peak_live)}\n"
        f"  time                   {it.seconds:.2f} s, against {it.seconds_with_room:.2f} s with room to spare\n"
        f"  waiting for copies     {it.seconds_waited:.2f} s\n"
        f"  moved                  {in_words(it.moved_out)} out and {in_words(it.moved_in)} in\n"
        f"  used in RAM, in place  {in_words(it.used_in_place)}\n"
        f"  pinned RAM             {in_words(it.ram)}"
    )


def _fit(outcome: Outcome) -> str:
    subject = "The recorded part of the job" if outcome.fits is None else "The job"
    has_failed = outcome.fits is False
    verdict = f"{subject} does not fit" if has_failed else f"{subject} fits"
    if outcome.vram is not None:
        verdict += f" in {in_words(outcome.vram)}"
    elif not has_failed:
        verdict += ", with no --vram to limit it"
    if has_failed:
        verdict += f": the trace's line {outcome.failed_line} asks for {in_words(outcome.failed_bytes or 0)}"
        if outcome.vram is not None and outcome.peak_live <= outcome.vram:
            verdict += ". The tensors alone would fit, but the rest lies in pools, or in pages that are partly in use"
    elif outcome.fits is None:
        verdict = f"It is not known whether the whole job fits. {verdict}"
    held = in_words(outcome.peak_reserved)
    if has_failed:
        held += " until then"
    elif outcome.peak_live:
        held += f" ({outcome.peak_reserved / outcome.peak_live:.3f} times as much)"
    return (
        f"{verdict}. On a simulated GPU:\n"
        f"  tensors at their peak  {in_words(outcome.peak_live)}\n"
        f"  mmgp holds             {held}\n"
        f"  driver calls           {outcome.driver_calls:,}, estimated at {outcome.driver_ms:,.0f} ms"
    )
