"""Finds the models in a pipeline, their repeated blocks, and anything in them that cannot be offloaded."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from mmgp import wrappers
from mmgp.offload.options import MAIN_IDS
from mmgp.offload.weights import slots
from mmgp.offload.weights.formats import format_of
from mmgp.offload.weights.formats.base import derives_from
from mmgp.offload.weights.offloaded_tensor import OffloadedTensor


def find_models(pipe: Any) -> dict[str, nn.Module]:
    """Returns the models by id. A model that is given alone gets the id "transformer"."""
    if isinstance(pipe, nn.Module):
        return {MAIN_IDS[0]: pipe}
    if is_transformers_pipeline(pipe):
        return {MAIN_IDS[0]: pipe.model}
    parts = pipe if isinstance(pipe, Mapping) else getattr(pipe, "components", None)
    if not isinstance(parts, Mapping):
        raise TypeError(f"give a pipeline, a dict of models or a model, not a {type(pipe).__name__}")
    models = {name: part for name, part in parts.items() if isinstance(part, nn.Module)}
    if not models:
        raise ValueError(f"this {type(pipe).__name__} holds no model")
    for name in models:
        if not isinstance(name, str) or name == "*" or "\0" in name:
            raise ValueError(f"a model's id must be a name, not {name!r}")
    return models


def is_transformers_pipeline(pipe: object) -> bool:
    return derives_from(pipe, "transformers", "Pipeline")


def bytes_in(model: nn.Module, device: torch.device | None = None) -> int:
    """Returns the bytes that the model's tensors take, or those of them that are on the device."""
    tensors = (table[key] for module in model.modules() for table, key in slots.every(module))
    leaves = [leaf for each in tensors for leaf in wrappers.leaves(each) if device in (None, leaf.device)]
    return sum({(leaf.device, leaf.data_ptr()): leaf.nbytes for leaf in leaves}.values())


def modules_with_weights(model: nn.Module) -> list[nn.Module]:
    """Returns the model, and its modules that have a tensor or a submodule with one."""
    holders = {each for each in model.modules() if any(slots.registered(each))}
    return [each for each in model.modules() if each is model or not holders.isdisjoint(each.modules())]


def has_diffusers_hook(module: nn.Module, name: str) -> bool:
    return name in getattr(vars(module).get("_diffusers_hook"), "hooks", ())


def check_module(path: str, module: nn.Module) -> None:
    """Raises TypeError or ValueError if the module, or one of its own tensors, cannot be offloaded."""
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(f"{path} is a {type(module).__name__}, whose layers cannot be offloaded")
    if hasattr(module, "_hf_hook"):
        raise ValueError(
            f"{path} is already placed by accelerate. Load it with no device_map, or first call a pipeline's "
            "remove_all_hooks() or accelerate.hooks.remove_hook_from_module(model, recurse=True)."
        )
    if has_diffusers_hook(module, "group_offloading"):
        raise ValueError(f"{path} is already placed by diffusers. Leave out the call of enable_group_offload().")
    for table, name in slots.registered(module):
        _check_tensor(f"{path}.{name}", table[name])


def blocks(model: nn.Module) -> Iterator[nn.Module]:
    """Yields the model's repeated blocks, such as a transformer's.

    They are the members of each outermost container in which at least half of the members have the same class and
    parameter shapes as another member.
    """
    members = [child for child in model.children() if next(child.parameters(), None) is not None]
    if isinstance(model, nn.ModuleList | nn.Sequential | nn.ModuleDict) and members:
        kinds = Counter((type(each), *(weight.shape for weight in each.parameters())) for each in members)
        if 2 * sum(count for count in kinds.values() if count > 1) >= len(members):
            yield from members
            return
    for member in members:
        yield from blocks(member)


def blocks_to_compile(model: nn.Module) -> list[nn.Module]:
    """Returns the blocks that a diffusers model declares for compiling, or else its repeated blocks."""
    declared = getattr(model, "_repeated_blocks", None) or ()
    return [each for each in model.modules() if type(each).__name__ in declared] or list(blocks(model))


def mixtures(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module, int]]:
    """Yields each mixture of experts: the module that routes, the one that holds the experts, and their number.

    The experts are a child of that name. It is a list of modules, or has weights whose first dimension counts them.
    """
    for module in model.modules():
        experts = module._modules.get("experts")
        if isinstance(experts, nn.ModuleList | nn.ModuleDict):
            yield module, experts, len(experts)
        elif experts is not None and (counts := {len(each) for each in experts.parameters() if each.dim() == 3}):
            yield module, experts, min(counts)


def _check_tensor(path: str, tensor: torch.Tensor) -> None:
    kind = type(tensor)
    if isinstance(tensor, OffloadedTensor):
        raise ValueError(f"{path} is already offloaded. Call its manager's release() first.")
    if wrappers.is_wrapper(tensor):
        for name, part in wrappers.parts(tensor).items():
            _check_tensor(f"{path}.{name}", part)
    elif kind not in (torch.Tensor, nn.Parameter) and not format_of(tensor):
        raise TypeError(f"{path} is a {kind.__name__}, which mmgp cannot move safely")
    elif (
        tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    ):
        form = tensor.dtype if tensor.is_quantized else tensor.layout
        raise TypeError(f"{path} is not an ordinary dense tensor ({form}), so mmgp cannot move it safely")
    elif tensor.is_meta:
        raise ValueError(f"{path} is on the meta device: load its weights first, as with load_model_data")
