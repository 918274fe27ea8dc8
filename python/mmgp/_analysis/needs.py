"""Estimates from one moment what a job needs over a whole step."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from mmgp._analysis.breakdown import UNKNOWN, block_of
from mmgp._analysis.moments import PLACES, Group, Moment, Origin, Origins, Situation

NO_ORIGIN = -1
_FREED_IN_A_FORWARD = 0.25  # A forward pass frees at most this share of its activations itself.
_TINY = 1 / 16  # A tensor below this share of the largest does not count among a block's.
_USUAL_TENSORS_A_BLOCK = 8
_PASSES_IN_A_PILE, _TENSORS_IN_A_PILE = 4, 8
_LEAST_MEAN_IN_A_PILE = 1 / 4  # This is a share of the largest tensor. Passes leave alike ones, and a loader does not.
_COPIES_OF_THE_LOGITS = 4  # They are the logits, their softmax, and a gradient for each.
_MARGIN = 0.15  # The passes may take this much more than is estimated.


@dataclass(frozen=True)
class Needs:
    """What a job needs, by role. Training has two peaks: after the forward pass, and in the optimizer's step."""

    weights: float = 0
    gradients: float = 0
    gradients_to_come: float = 0
    state: float = 0
    in_blocks: float = 0  # These are the activations inside a model's repeated blocks.
    outside_blocks: float = 0
    working: float = 0  # This is what else a model's passes have made. It grows with the batch too.
    temporaries: float = 0
    piled: float = 0  # This is what is left over from earlier passes.
    rest: float = 0
    one_block: float = 0  # At the end of a backward pass, its activations and their gradients lie beside all others.

    @property
    def peak(self) -> float:
        return self._with_passes(1)

    @property
    def safe_peak(self) -> float:
        return self._with_passes(1 + _MARGIN)

    def _with_passes(self, scale: float) -> float:
        lasting = self.weights + self.gradients + self.state + self.piled + self.rest
        forward = scale * (self.in_blocks + self.outside_blocks + self.working)
        stepping = self.gradients_to_come + max(self.temporaries, scale * 3 * self.one_block)
        return lasting + max(forward, stepping if self.gradients_to_come or self.temporaries else 0)


class Job(NamedTuple):
    needs: Needs
    trains: bool
    blocks: int
    tensors_a_block: float  # This counts the saved activations of a block, but for its tiny ones.
    piled_from: Origin | None
    activation_frames: set[str]
    weight_frames: set[str]


def groups_of(moment: Moment) -> list[Group]:
    """Returns the groups that need VRAM, with one for what has no origin."""
    groups = moment.groups()
    unrecorded = Group(NO_ORIGIN, 0, max(moment.total - sum(each.bytes for each in groups), 0), 0, 0, 0, 0)
    asleep = PLACES.index("asleep")
    return [*(each for each in groups if each.where != asleep), unrecorded]


def read(moment: Moment, origins: Origins, situation: Situation, request: Group | None = None) -> Job:
    """With a `request` that has failed in a forward pass, it also counts the blocks that had yet to run."""
    rows = [(each, origins.get(each.origin, UNKNOWN)) for each in (*groups_of(moment), *filter(None, [request]))]
    piles = _piles(rows)
    held: Counter[str] = Counter(piled=piles.total())
    for index, (group, origin) in enumerate(rows):
        held[_part_of(origin)] += group.bytes - piles[index]
    begun, blocks = _count_blocks([origin for _, origin in rows])
    has_backward = any(origin.role == "backward" for _, origin in rows)
    # A backward pass frees the activations. Its own tensors do not show that one is running, as its workspace stays.
    freed = max(moment.most_saved - sum(group.bytes for group, origin in rows if origin.role == "activations"), 0)
    needs = Needs(**held)
    if request is not None and rows[-1][1].role == "activations" and freed <= moment.most_saved * _FREED_IN_A_FORWARD:
        needs = replace(needs, in_blocks=needs.in_blocks * (blocks / begun if begun else 1))
        if situation.trainable:
            logits = _hidden_states(rows) * situation.logits_ratio * _COPIES_OF_THE_LOGITS
            needs = replace(needs, outside_blocks=max(needs.outside_blocks, logits))
    if request is not None and rows[-1][1].role == "weights":
        needs = replace(needs, weights=needs.weights + max(situation.weights_elsewhere - request.bytes, 0))
    trains = bool(situation.trainable or needs.gradients or needs.state or has_backward)
    if needs.gradients or has_backward:
        needs = _with_freed_activations(needs, freed, blocks, situation.trainable)
    needs = replace(
        needs,
        gradients_to_come=max(needs.gradients_to_come, situation.trainable - needs.gradients),
        one_block=needs.in_blocks / max(blocks, 1),
        state=max(needs.state, situation.adam_state),
        temporaries=max(needs.temporaries, situation.adam_temporaries),
    )
    piled_from = rows[piles.most_common(1)[0][0]][1] if piles else None
    return Job(
        needs,
        trains,
        blocks,
        _tensors_a_block(rows, begun),
        piled_from,
        _frames(rows, "activations"),
        _frames(rows, "weights"),
    )


def _with_freed_activations(needs: Needs, freed: int, blocks: int, trainable: int) -> Needs:
    """Gradients that have taken the place of freed activations are taken to be gone again in the next forward pass."""
    if not freed:
        return needs
    needs = replace(needs, gradients=0, gradients_to_come=max(needs.gradients, trainable))
    if blocks > 2:
        return replace(needs, in_blocks=needs.in_blocks + freed)
    return replace(needs, outside_blocks=needs.outside_blocks + freed)


def _piles(rows: Sequence[tuple[Group, Origin]]) -> Counter[int]:
    """Returns, by row, the bytes that earlier passes have left. A loop in one module spans only a part of a pass."""
    # A failed request has no age.
    saved = [group for group, origin in rows if origin.role == "activations" and group.oldest_s]
    whole = max(each.oldest_s for each in saved) - min(each.newest_s for each in saved) if saved else 0
    piles: Counter[int] = Counter()
    for index, (group, origin) in enumerate(rows):
        spread = group.oldest_s - group.newest_s
        if origin.role == "activations":
            is_pile = group.allocations >= _PASSES_IN_A_PILE and spread > whole / 2
        else:
            are_alike = group.bytes >= group.allocations * group.largest * _LEAST_MEAN_IN_A_PILE
            is_pile = origin.role == "other" and group.allocations >= _TENSORS_IN_A_PILE and are_alike
        if is_pile:
            piles[index] = group.bytes - group.bytes // group.allocations
    return piles


def _count_blocks(origins: Sequence[Origin]) -> tuple[int, int]:
    """Returns how many blocks have activations, and how many there are in the lists that those belong to."""
    found: dict[str, set[tuple[str, ...]]] = {"weights": set(), "activations": set()}
    for origin in origins:
        if origin.role in found and (block := block_of(origin.module)):
            found[origin.role].add((origin.model, *block))
    begun = found["activations"]
    lists = {each[:2] for each in begun}
    return len(begun), len({each for each in found["weights"] if each[:2] in lists or not lists} | begun)


def _tensors_a_block(rows: Sequence[tuple[Group, Origin]], begun: int) -> float:
    saved = [group for group, origin in rows if _part_of(origin) == "in_blocks"]
    largest = max((each.largest for each in saved), default=0)
    count = sum(each.allocations for each in saved if each.largest >= largest * _TINY)
    return max(count / begun, 1) if begun > 1 else _USUAL_TENSORS_A_BLOCK


def _hidden_states(rows: Sequence[tuple[Group, Origin]]) -> int:
    """Returns the commonest size among the blocks' activations, but for the tiny ones."""
    sizes = Counter(group.largest for group, origin in rows if _part_of(origin) == "in_blocks")
    largest = max(sizes, default=0)
    return next((size for size, _ in sizes.most_common() if size >= largest * _TINY), 0)


def _frames(rows: Sequence[tuple[Group, Origin]], role: str) -> set[str]:
    stacks = {id(origin.stack): origin.stack for _, origin in rows if origin.role == role}
    return {frame.replace("\\", "/") for stack in stacks.values() for frame in stack}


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
