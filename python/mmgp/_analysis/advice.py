"""Chooses the one step that would make a job fit. Every size in here is an estimate."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mmgp._analysis.moments import Failure, Group, Moment, Origins, Situation
from mmgp._analysis.needs import NO_ORIGIN, Job, Needs, groups_of, read
from mmgp.sizes import GIB, in_words

_MOST_OF_A_CONTEXT = 2 * GIB  # Beyond this, what the allocator does not hold belongs to other processes.
_LEAST_WORTH_SAYING = 0.1  # This is a share of the peak.
_NEARLY_FULL = 0.9
_SECONDS_TO_A_FAILURE = 5
_SPILL = "mmgp.install(spill=True)"
_CHECKPOINTING = {
    "transformers": "model.gradient_checkpointing_enable()",
    "diffusers": "model.enable_gradient_checkpointing()",
    "": "x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)",
}


class _Step(NamedTuple):
    text: str
    code: str
    needs: Needs


def at_a_peak(
    moment: Moment, origins: Origins, situation: Situation, failures: Iterable[Failure] = ()
) -> dict[str, Any] | None:
    """Returns the advice's `text` and `code`, what the step `saves`, and whether the job then `fits`.

    A peak that has ended in one of the `failures` gets that one's advice.
    """
    for failure in failures:
        lower, higher = sorted((moment.total, failure.moment.total))
        if abs(failure.moment.t - moment.t) <= _SECONDS_TO_A_FAILURE and lower >= _NEARLY_FULL * higher:
            return at_a_failure(failure, origins)
    if not situation.total or not moment.total:
        return None
    groups, job, capacity = groups_of(moment), read(moment, origins, situation), situation.capacity
    held, in_ram = sum(each.bytes for each in groups), sum(each.away for each in groups)
    # Spilling begins a little below the capacity. Far below it, what is in RAM is left over from an earlier peak.
    if in_ram and held > capacity * _NEARLY_FULL:
        capacity = min(capacity, held - in_ram)
    spare, steps = capacity - held, list(_steps(job, situation))
    opening = (
        f"This fits, with {_about(spare)} to spare."
        if spare >= 0
        else f"This is {_about(-spare)} more than fits in VRAM."
    )
    if spare < 0 and (step := _first_that_fits(steps, capacity)):
        return _advice(opening, step, job, capacity)
    best = min(steps, key=lambda each: each.needs.peak, default=None)
    if best is None or best.needs.peak > job.needs.peak * (1 - _LEAST_WORTH_SAYING):
        return {"text": opening, "code": "", "saves": 0, "fits": spare >= 0}
    return _advice(opening, best, job, None if spare >= 0 else capacity)


def at_a_failure(failure: Failure, origins: Origins) -> dict[str, Any] | None:
    """Works like `at_a_peak`, and also counts the request and what the job had yet to allocate."""
    situation, requested = failure.situation, failure.requested
    if not situation.total:
        return None
    request = Group(NO_ORIGIN if failure.origin is None else failure.origin, 1, requested, requested, 0, 0, 0)
    job = read(failure.moment, origins, situation, request)
    # The request has failed, whatever the figures say.
    wanted = sum(each.bytes for each in groups_of(failure.moment)) + requested
    capacity, needed = min(situation.capacity, wanted - 1), max(job.needs.peak, wanted)
    job = job._replace(needs=replace(job.needs, rest=job.needs.rest + needed - job.needs.peak))
    opening = f"The job needs {_about(needed)} or more, and can have {in_words(capacity)}{_why_so_little(situation)}."
    steps = list(_steps(job, situation))
    if step := _first_that_fits(steps, capacity):
        return _advice(opening, step, job, capacity)
    if not situation.spills:
        text = f"{opening} Let mmgp keep idle tensors in RAM. It then fits if the RAM can take the difference."
        return {"text": text, "code": _SPILL, "saves": round(job.needs.peak - capacity), "fits": True}
    if steps:
        return _advice(opening, min(steps, key=lambda each: each.needs.peak), job, capacity)
    return {"text": f"{opening} Free the tensors that it no longer needs.", "code": "", "saves": 0, "fits": False}


def _steps(job: Job, situation: Situation) -> Iterator[_Step]:
    """Yields the steps that apply to a job. Those that cost it the least come first."""
    needs = job.needs
    if job.piled_from and needs.piled > needs.peak * _LEAST_WORTH_SAYING:
        line = job.piled_from.line
        if job.piled_from.role == "activations":
            text = f"Tensors of many passes pile up, most of them from {line}."
            text += " Keep no result on the GPU, or with its graph."
        else:  # A cache that is needed looks the same.
            text = f"Many tensors from {line} are alive at once."
            text += " If they are results of earlier passes, keep none on the GPU."
        yield _Step(text, "kept = result.detach().cpu()", replace(needs, piled=0))
    if not job.trains and needs.in_blocks + needs.outside_blocks:
        text = "No optimizer or backward pass is in sight. If the job does not train, turn autograd off."
        without = replace(needs, in_blocks=needs.one_block, outside_blocks=needs.outside_blocks / 2)
        yield _Step(text, "with torch.inference_mode():", without)
    if needs.temporaries and situation.adam_temporaries:
        text = "Make the optimizer a fused one before its first step, so that it needs no temporaries."
        yield _Step(text, 'for group in optimizer.param_groups: group["fused"] = True', replace(needs, temporaries=0))
    # With checkpoints, each block keeps only its input, and one at a time has its activations and their gradients.
    kept = needs.in_blocks / job.tensors_a_block + 2 * needs.one_block
    if job.trains and kept < needs.in_blocks and not _has(job.activation_frames, "torch/utils/checkpoint.py"):
        library = next((name for name in _CHECKPOINTING if _has(job.activation_frames, f"{name}/models/")), "")
        text = "Recompute each block's activations in the backward pass, instead of saving them."
        yield _Step(text, _CHECKPOINTING[library], replace(needs, in_blocks=kept))
    if needs.in_blocks + needs.outside_blocks + needs.working:
        halves = {name: getattr(needs, name) / 2 for name in ("in_blocks", "outside_blocks", "working", "one_block")}
        yield _Step("Halve the batch, or else the size of each input.", "batch_size //= 2", replace(needs, **halves))
    if needs.state > 2 * situation.adam_parameters > 0:
        code = "optimizer = bitsandbytes.optim.AdamW8bit(optimizer.param_groups)"
        smaller = replace(needs, state=2 * situation.adam_parameters, temporaries=0)
        yield _Step("Keep the optimizer's state in 8 bits.", code, smaller)
    if not job.trains and job.blocks > 2 and not _has(job.weight_frames, "mmgp/offload/"):
        text = f"If the job trains, call {_SPILL}. If not, leave the model on the CPU, and have its blocks streamed."
        code = 'mmgp.offload.profile({"model": model}, mmgp.profile_type.Auto)'
        yield _Step(text, code, replace(needs, weights=needs.weights * 3 / job.blocks))


def _has(frames: set[str], path: str) -> bool:
    return any(path in frame for frame in frames)


def _first_that_fits(steps: Sequence[_Step], capacity: int) -> _Step | None:
    return next((step for step in steps if step.needs.safe_peak <= capacity), None)


def _advice(opening: str, step: _Step, job: Job, capacity: int | None) -> dict[str, Any]:
    """The capacity is None for a job that fits already."""
    saves, fits = round(job.needs.peak - step.needs.peak), capacity is None or step.needs.safe_peak <= capacity
    outcome = "" if capacity is None else ", so it should fit" if fits else ", which may not be enough"
    text = f"{opening} {step.text} That saves {_about(saves)}{outcome}."
    return {"text": text, "code": step.code, "saves": saves, "fits": fits}


def _why_so_little(situation: Situation) -> str:
    if situation.limit < situation.total - situation.others:
        return " under its VRAM limit"
    if situation.others > _MOST_OF_A_CONTEXT:
        return f", as other processes and CUDA hold {in_words(situation.others)}"
    return ""


def _about(nbytes: float) -> str:
    return f"about {in_words(round(nbytes))}"
