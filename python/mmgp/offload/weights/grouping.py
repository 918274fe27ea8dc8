"""Sorts the placeholders' slices into weight groups: one for each layer, and one for a model's tiny weights."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from mmgp import wrappers
from mmgp.offload.planning import plan
from mmgp.offload.weights import discovery, slots
from mmgp.offload.weights.groups import HostSlice, Slot, WeightGroup, bytes_in
from mmgp.offload.weights.model_weights import Mixture, ModelWeights
from mmgp.offload.weights.placeholder import Placeholder
from mmgp.sizes import KIB, MIB

_TINY = 64 * KIB
# A parent's streamed weight would occupy the prefetch buffer for as long as the children run, so the limit is higher
# there.
_TINY_IN_A_PARENT = MIB
_TINY_SHARE = 64  # A tiny weight is also this many times smaller than the model's largest.


def group_weights(models: Mapping[str, nn.Module]) -> dict[str, ModelWeights]:
    """Groups the weights of models that already hold placeholders. Models that share a weight share its group."""
    found = {module: list(_placeholders(module)) for model in models.values() for module in model.modules()}
    users: dict[HostSlice, dict[nn.Module, None]] = {}
    owners: dict[HostSlice, set[str]] = {}
    large: set[HostSlice] = set()
    for name, model in models.items():
        slices = [(module, host_slice) for module in model.modules() for _, host_slice in found[module]]
        largest = max((host_slice.nbytes for _, host_slice in slices), default=0)
        for module, host_slice in slices:
            users.setdefault(host_slice, {})[module] = None
            owners.setdefault(host_slice, set()).add(name)
            is_parent = any(found[child] for child in module.modules() if child is not module)
            if host_slice.nbytes > min(_TINY_IN_A_PARENT if is_parent else _TINY, largest // _TINY_SHARE):
                large.add(host_slice)
    by_users: dict[object, list[HostSlice]] = {}
    for host_slice, modules in users.items():
        key = tuple(modules) if host_slice in large else frozenset(owners[host_slice])
        by_users.setdefault(key, []).append(host_slice)
    for members in by_users.values():
        WeightGroup(members, min(owners[members[0]]))  # The constructor sets each member's `group`.
    for slot, host_slice in (each for pairs in found.values() for each in pairs):
        host_slice.group.slots.append(slot)
    own = {module: list(dict.fromkeys(host_slice.group for _, host_slice in pairs)) for module, pairs in found.items()}
    layers = {host_slice.group for host_slice in large}
    return {name: _weights(model, own, layers) for name, model in models.items()}


def slices_of(modules: list[nn.Module]) -> list[HostSlice]:
    return list(dict.fromkeys(host_slice for module in modules for _, host_slice in _placeholders(module)))


def _weights(model: nn.Module, own: Mapping[nn.Module, list[WeightGroup]], layers: set[WeightGroup]) -> ModelWeights:
    groups = dict.fromkeys(group for module in model.modules() for group in own[module])
    has_weights = discovery.modules_with_weights(model)
    layers_of = {module: [each for each in own[module] if each in layers] for module in has_weights}
    block_of = {
        group: number
        for number, block in enumerate(discovery.blocks(model))
        for module in block.modules()
        for group in own[module]
    }
    ancestor_bytes: dict[WeightGroup, int] = {}

    def visit(module: nn.Module, above: frozenset[WeightGroup], path: frozenset[nn.Module]) -> None:
        held = above.union(layers_of[module])
        for group in layers_of[module]:
            ancestor_bytes[group] = max(ancestor_bytes.get(group, 0), bytes_in(held) - group.nbytes)
        for child in module.children():
            if child in layers_of and child not in path:
                visit(child, held, path | {child})

    visit(model, frozenset(), frozenset([model]))
    ordered = [group for group in groups if group in layers]
    mixtures = {
        router: Mixture(count, frozenset(group for each in experts.modules() for group in layers_of.get(each, ())))
        for router, experts, count in discovery.mixtures(model)
    }
    experts = {group for mixture in mixtures.values() for group in mixture.layers}
    sizes = [plan.Layer(each.nbytes, block_of.get(each), ancestor_bytes[each], each in experts) for each in ordered]
    return ModelWeights([group for group in groups if group not in layers], ordered, sizes, layers_of, mixtures)


def _placeholders(module: nn.Module) -> Iterator[tuple[Slot, HostSlice]]:
    """Yields the slot and the slice of each of the module's own placeholders, also inside quantized tensors."""

    is_recast = discovery.has_diffusers_hook(module, "layerwise_casting")

    def within(root: dict[str, Any], path: tuple[str, ...], key: str, tensor: Any) -> Iterator[tuple[Slot, HostSlice]]:
        if isinstance(tensor, Placeholder):
            yield Slot(module, root, path, key, is_recast), tensor.host_slice
        elif wrappers.is_wrapper(tensor):
            for name, part in wrappers.parts(tensor).items():
                yield from within(root, (*path, key), name, part)

    for table, key in slots.every(module):
        yield from within(table, (), key, table[key])
