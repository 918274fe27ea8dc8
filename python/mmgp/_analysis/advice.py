"""Chooses the one step that would make a job fit. Every size in here is an estimate."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from mmgp._analysis.breakdown import UNKNOWN, block_of
from mmgp._analysis.moments import PLACES, Failure, Group, Moment, Origin, Origins, Situation
from mmgp.sizes import GIB, in_words

_MOST_OF_A_CONTEXT = 2 * GIB  # Beyond this, what the allocator does not hold belongs to other processes.
_LEAST_WORTH_SAYING = 0.1  # A job that fits is told of a step only if that saves this share.
_TINY = 1 / 16
_NEARLY_FULL = 0.9
_NO_ORIGIN = -1
_SPILL = "mmgp.install(spill=True)"
_CHECKPOINTING = {
    "transformers": "model.gradient_checkpointing_enable()",
    "diffusers": "model.enable_gradient_checkpointing()",
    "": "x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)",
}


@dataclass(frozen=True)
class _Needs:
    """What a job needs, by role. Training has two peaks: after the forward pass, and in the optimizer's step."""

    weights: float
    gradients: float
    gradients_to_come: float
    state: float
    in_blocks: float  # These are the activations inside a model's repeated blocks.
    outside_blocks: float
    working: float  # This is what else a model's passes have made. It grows with the batch too.
    temporaries: float
    rest: float

    @property
    def peak(self) -> float:
        passes = self.in_blocks + self.outside_blocks + self.working
        return (
            self.weights
            + self.gradients
            + self.state
            + self.rest
            + max(passes, self.gradients_to_come + self.temporaries)
        )


class _Job(NamedTuple):
    needs: _Needs
    trains: bool
    blocks: int
    tensors_a_block: float  # This counts the saved activations of a block, but for its tiny ones.
    library: str
    has_checkpoints: bool
    is_offloaded: bool


class _Step(NamedTuple):
    text: str
    code: str
    needs: _Needs


def at_a_peak(moment: Moment, origins: Origins, situation: Situation) -> dict[str, Any] | None:
    """Returns the advice's `text` and `code`, what the step `saves`, and whether the job then `fits`."""
    if not situation.total or not moment.total:
        return None
    groups = _all_of(moment)
    job, capacity = _read_job(groups, origins, situation, looks_ahead=False), situation.capacity
    # Spilling begins a little below the capacity. Far below it, what is in RAM is left over from an earlier peak.
    in_ram = sum(each.away for each in groups) - sum(map(_asleep, groups))
    if in_ram and job.needs.peak > capacity * _NEARLY_FULL:
        capacity = min(capacity, round(job.needs.peak) - in_ram)
    spare, steps = capacity - job.needs.peak, list(_steps(job, situation))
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
    return _advice(opening, best, job, capacity)


def at_a_failure(failure: Failure, origins: Origins) -> dict[str, Any] | None:
    """Works like `at_a_peak`, and also counts the request and what the job had yet to allocate."""
    situation, groups = failure.situation, _all_of(failure.moment)
    if not situation.total:
        return None
    request = Group(
        _NO_ORIGIN if failure.origin is None else failure.origin, 1, failure.requested, failure.requested, 0, 0, 0
    )
    job = _read_job([*groups, request], origins, situation, looks_ahead=True)
    # The request has failed, whatever the figures say.
    capacity = min(situation.capacity, sum(each.bytes - _asleep(each) for each in groups) + failure.requested - 1)
    opening = (
        f"The job needs {_about(job.needs.peak)} or more, and can have {in_words(capacity)}{_why_so_little(situation)}."
    )
    steps = list(_steps(job, situation))
    if step := _first_that_fits(steps, capacity):
        return _advice(opening, step, job, capacity)
    if not situation.spills:
        text = f"{opening} Let mmgp keep idle tensors in RAM. It then fits if the RAM can take the difference."
        return {"text": text, "code": _SPILL, "saves": round(job.needs.peak - capacity), "fits": True}
    if steps:
        return _advice(opening, min(steps, key=lambda each: each.needs.peak), job, capacity)
    return {"text": f"{opening} Free the tensors that it no longer needs.", "code": "", "saves": 0, "fits": False}


def _all_of(moment: Moment) -> list[Group]:
    groups = moment.groups()
    return [*groups, Group(_NO_ORIGIN, 0, max(moment.total - sum(each.bytes for each in groups), 0), 0, 0, 0, 0)]


def _asleep(group: Group) -> int:
    return group.away if group.where == PLACES.index("asleep") else 0


def _read_job(groups: Sequence[Group], origins: Origins, situation: Situation, looks_ahead: bool) -> _Job:
    held: Counter[str] = Counter()
    blocks: dict[str, set[tuple[str, ...]]] = {"weights": set(), "activations": set()}
    stacks: dict[str, set[tuple[str, ...]]] = {"weights": set(), "activations": set()}
    for group in groups:
        origin = origins.get(group.origin, UNKNOWN)
        block = block_of(origin.module)
        held[_part_of(origin)] += group.bytes - _asleep(group)
        if origin.role in blocks:
            stacks[origin.role].add(origin.stack)
            if block:
                blocks[origin.role].add((origin.model, *block))
    towers = {each[:2] for each in blocks["activations"]}
    begun = len(blocks["activations"])
    count = len({each for each in blocks["weights"] if each[:2] in towers or not towers} | blocks["activations"])
    saved = [each for each in groups if _part_of(origins.get(each.origin, UNKNOWN)) == "in_blocks"]
    largest = max((each.largest for each in saved), default=0)
    tensors = sum(each.allocations for each in saved if each.largest >= largest * _TINY)
    has_backward = any(origins.get(group.origin, UNKNOWN).role == "backward" for group in groups)
    needs = _Needs(
        gradients_to_come=0, **{name: held[name] for name in _Needs.__annotations__ if name != "gradients_to_come"}
    )
    if looks_ahead:
        is_in_forward = origins.get(groups[-1].origin, UNKNOWN).role == "activations" and not has_backward
        needs = replace(
            needs,
            in_blocks=needs.in_blocks * (count / begun if is_in_forward and begun else 1),
            gradients_to_come=max(situation.trainable - needs.gradients, 0),
            state=max(needs.state, situation.adam_state),
            temporaries=max(needs.temporaries, situation.adam_temporaries),
        )
    frames = {role: {frame.replace("\\", "/") for stack in each for frame in stack} for role, each in stacks.items()}
    return _Job(
        needs,
        trains=bool(situation.trainable or needs.gradients or needs.state or has_backward),
        blocks=count,
        tensors_a_block=max(tensors / max(begun, 1), 1),
        library=next((name for name in _CHECKPOINTING if _has(frames["activations"], f"{name}/models/")), ""),
        has_checkpoints=_has(frames["activations"], "torch/utils/checkpoint.py"),
        is_offloaded=_has(frames["weights"], "mmgp/offload/"),
    )


def _part_of(origin: Origin) -> str:
    match origin.role:
        case "activations":
            return "in_blocks" if block_of(origin.module) else "outside_blocks"
        case "optimizer":
            return "state"
        case "optimizer_step":
            return "temporaries"
        case "backward":
            return "working"
        case "other":
            return "working" if origin.model else "rest"
    return origin.role


def _has(frames: set[str], path: str) -> bool:
    return any(path in frame for frame in frames)


def _steps(job: _Job, situation: Situation) -> Iterator[_Step]:
    """Yields the steps that apply to a job. Those that cost it the least come first."""
    needs = job.needs
    one_block = needs.in_blocks / max(job.blocks, 1)
    if not job.trains and needs.in_blocks + needs.outside_blocks:
        text = "No optimizer or backward pass is in sight. If the job does not train, turn autograd off."
        yield _Step(
            text,
            "with torch.inference_mode():",
            replace(needs, in_blocks=one_block, outside_blocks=needs.outside_blocks / 2),
        )
    if needs.temporaries and situation.adam_temporaries:
        code = "optimizer = torch.optim.AdamW(model.parameters(), fused=True)"
        yield _Step("Make the optimizer a fused one, which needs no temporaries.", code, replace(needs, temporaries=0))
    if job.trains and job.blocks > 2 and needs.in_blocks and not job.has_checkpoints:
        text = "Recompute each block's activations in the backward pass, instead of saving them."
        # Each block keeps only its input, and one block at a time has its activations and their gradients.
        kept = needs.in_blocks / job.tensors_a_block + 2 * one_block
        if kept < needs.in_blocks:
            yield _Step(text, _CHECKPOINTING[job.library], replace(needs, in_blocks=kept))
    if needs.in_blocks + needs.outside_blocks + needs.working:
        halves = {name: getattr(needs, name) / 2 for name in ("in_blocks", "outside_blocks", "working")}
        yield _Step("Halve the batch.", "batch_size //= 2", replace(needs, **halves))
    if needs.state > 2 * situation.adam_parameters > 0:
        code = "optimizer = bitsandbytes.optim.AdamW8bit(model.parameters())"
        yield _Step(
            "Keep the optimizer's state in 8 bits.",
            code,
            replace(needs, state=2 * situation.adam_parameters, temporaries=0),
        )
    if not job.trains and job.blocks > 2 and not job.is_offloaded:
        text = "Leave the model on the CPU, and let mmgp stream its blocks to the GPU."
        code = 'mmgp.offload.profile({"model": model}, mmgp.profile_type.Auto)'
        yield _Step(text, code, replace(needs, weights=needs.weights * 3 / job.blocks))


def _first_that_fits(steps: Sequence[_Step], capacity: int) -> _Step | None:
    return next((step for step in steps if step.needs.peak <= capacity), None)


def _advice(opening: str, step: _Step, job: _Job, capacity: int) -> dict[str, Any]:
    saves, fits = round(job.needs.peak - step.needs.peak), step.needs.peak <= capacity
    outcome = "" if job.needs.peak <= capacity else ", so it should fit" if fits else ", which is not enough"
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
