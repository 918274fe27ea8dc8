"""Carries out `to`, `half` and the like, which are all built on `Module._apply`, for offloaded modules."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import nn

from mmgp.offload.weights import slots, swap
from mmgp.offload.weights.placeholder import RELEASE_FIRST, Placeholder

Convert = Callable[[torch.Tensor], torch.Tensor]


class Owner(Protocol):
    """The part of `Attachment` that a conversion needs."""

    device: torch.device
    parked: set[nn.Module]

    def invalidate(self, modules: list[nn.Module]) -> None: ...

    def unpark(self, modules: list[nn.Module]) -> None: ...

    def adopt(self, modules: list[nn.Module]) -> int: ...


def apply(
    owner: Owner, path: str, modules: list[nn.Module], convert: Convert, apply_to_rest: Callable[[Convert], object]
) -> None:
    """Converts the offloaded weights one at a time, and then gives `apply_to_rest` a conversion for all other tensors.

    Modules that are sent to the CPU are *parked*: they are ordinary modules until they are sent back. If the conversion
    cannot work, it raises RuntimeError before anything has changed.
    """
    parked = [each for each in modules if each in owner.parked]
    if parked and _target(path, convert, torch.device("cpu"), owner.device) == owner.device:
        owner.unpark(parked)
    if _target(path, convert, owner.device, owner.device) != owner.device:
        owner.invalidate(modules)
        owner.parked.update(modules)
        swap.restore(modules)
    elif _changes_weights(modules, convert):
        owner.invalidate(modules)
        for module in modules:
            _convert_weights(owner, module, convert)
    apply_to_rest(lambda tensor: tensor if swap.is_offloaded(tensor) else convert(tensor))


def _offloaded(modules: list[nn.Module]) -> list[tuple[dict[str, torch.Tensor], str]]:
    return [(table, key) for each in modules for table, key in slots.registered(each) if swap.is_offloaded(table[key])]


def _target(path: str, convert: Convert, source: torch.device, gpu: torch.device) -> torch.device:
    """Returns the device to which the conversion sends a tensor from `source`."""
    once = convert(torch.empty(2, device=source))
    if once.device not in (gpu, torch.device("cpu")):
        raise RuntimeError(f"{path} is offloaded to {gpu}, so .to() cannot move it to {once.device}. {RELEASE_FIRST}")
    return once.device


def _changes_weights(modules: list[nn.Module], convert: Convert) -> bool:
    """Tries the conversion on a small sample of each kind of offloaded weight."""
    weights = (table[key] for table, key in _offloaded(modules))
    kinds = {(each.dtype, each.device, _dimensions_by_stride(each)) for each in weights}
    samples = (
        torch.empty_permuted([2] * len(order), order, dtype=dtype, device=device) for dtype, device, order in kinds
    )
    return any(convert(sample) is not sample for sample in samples)


def _convert_weights(owner: Owner, module: nn.Module, convert: Convert) -> None:
    for table, key in _offloaded([module]):
        weight = table[key]
        with torch.no_grad():
            new = convert(weight)
        if new is weight:
            continue
        if isinstance(weight, Placeholder):
            weight.data = new
        else:
            swap.put(table, key, new)
            owner.adopt([module])


def _dimensions_by_stride(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True))
