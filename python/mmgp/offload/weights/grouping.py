"""Sorts the placeholders' spans into parcels: one for each layer, and one for a model's tiny weights."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from mmgp import wrappers
from mmgp.offload.planning import plan
from mmgp.offload.weights import discovery
from mmgp.offload.weights.groups import Parcel, Slot, Span, bytes_in
from mmgp.offload.weights.model_weights import Weights
from mmgp.offload.weights.placeholder import Placeholder
from mmgp.sizes import KIB, MIB

_TINY = 64 * KIB
_TINY_IN_A_PARENT = MIB  # It would be in the buffer's way for as long as the children run.
_TINY_SHARE = 64  # A tiny weight is also this many times smaller than the model's largest.


def pack(models: Mapping[str, nn.Module]) -> dict[str, Weights]:
    found = {module: list(_placeholders(module)) for model in models.values() for module in model.modules()}
    users: dict[Span, dict[nn.Module, None]] = {}
    owners: dict[Span, set[str]] = {}
    large: set[Span] = set()
    for name, model in models.items():
        spans = [(module, span) for module in model.modules() for _, span in found[module]]
        largest = max((span.nbytes for _, span in spans), default=0)
        for module, span in spans:
            users.setdefault(span, {})[module] = None
            owners.setdefault(span, set()).add(name)
            is_parent = any(found[child] for child in module.modules() if child is not module)
            if span.nbytes > min(_TINY_IN_A_PARENT if is_parent else _TINY, largest // _TINY_SHARE):
                large.add(span)
    groups: dict[object, list[Span]] = {}
    for span, modules in users.items():
        groups.setdefault(tuple(modules) if span in large else frozenset(owners[span]), []).append(span)
    for group in groups.values():
        Parcel(group)
    for slot, span in (each for pairs in found.values() for each in pairs):
        span.parcel.slots.append(slot)
    own = {module: list(dict.fromkeys(span.parcel for _, span in pairs)) for module, pairs in found.items()}
    layers = {span.parcel for span in large}
    return {name: _weights(model, own, layers) for name, model in models.items()}


def _weights(model: nn.Module, own: Mapping[nn.Module, list[Parcel]], layers: set[Parcel]) -> Weights:
    parcels = dict.fromkeys(parcel for module in model.modules() for parcel in own[module])
    has_weights = [module for module in model.modules() if any(own[each] for each in module.modules())]
    needs = {module: [each for each in own[module] if each in layers] for module in [model, *has_weights]}
    block_of = {
        parcel: number
        for number, block in enumerate(discovery.blocks(model))
        for module in block.modules()
        for parcel in own[module]
    }
    company: dict[Parcel, int] = {}

    def visit(module: nn.Module, above: frozenset[Parcel], path: frozenset[nn.Module]) -> None:
        held = above.union(needs[module])
        for parcel in needs[module]:
            company[parcel] = max(company.get(parcel, 0), bytes_in(held) - parcel.nbytes)
        for child in module.children():
            if child in needs and child not in path:
                visit(child, held, path | {child})

    visit(model, frozenset(), frozenset([model]))
    ordered = [parcel for parcel in parcels if parcel in layers]
    sizes = [plan.Layer(parcel.nbytes, block_of.get(parcel), company[parcel]) for parcel in ordered]
    return Weights([parcel for parcel in parcels if parcel not in layers], ordered, sizes, needs)


def _placeholders(module: nn.Module) -> Iterator[tuple[Slot, Span]]:
    def within(holder: Any, entries: Mapping[str, Any]) -> Iterator[tuple[Slot, Span]]:
        for key, tensor in entries.items():
            if isinstance(tensor, Placeholder):
                yield Slot(holder, key, discovery.has_diffusers_hook(module, "layerwise_casting")), tensor.span
            elif wrappers.is_wrapper(tensor):
                yield from within(tensor, wrappers.parts(tensor))

    for table in discovery.tables(module):
        yield from within(table, table)
