"""Builds models with no weights, and computes what such a model lacks beside them."""

import contextlib
import copy
import threading
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from mmgp.offload.loading.fit import some


@contextlib.contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Sends the parameters that this thread registers to the meta device. Buffers are computed, on the CPU."""
    thread = threading.get_ident()

    def to_meta(module: object, name: str, weight: torch.Tensor) -> Any:
        if threading.get_ident() != thread or weight.is_meta:
            return None
        return nn.Parameter(weight.to("meta"), weight.requires_grad)

    with (
        nn.modules.module.register_module_parameter_registration_hook(to_meta),
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
    ):
        yield


def computed_buffers(model: Any, filled: Collection[str]) -> dict[str, torch.Tensor]:
    """Returns values for the meta buffers that a constructor computes, and that the checkpoint does not hold.

    They come from building the model again from its `config`. A warning names any that cannot be had in that way.
    """
    names = [name for name, each in model.named_buffers(remove_duplicate=False) if each.is_meta and name not in filled]
    found: dict[str, torch.Tensor] = {}
    if names and hasattr(model, "config"):
        build = getattr(type(model), "from_config", type(model))
        # The model's `config` may not be a constructor's argument.
        with parameters_on_meta(), contextlib.suppress(TypeError, AttributeError):
            found = dict(build(copy.deepcopy(model.config)).named_buffers(remove_duplicate=False))
    found = {name: found[name] for name in names if name in found and not found[name].is_meta}
    if left := [name for name in names if name not in found]:
        text = f"No checkpoint holds {some(left)}, which stay on the meta device. Build only the parameters there."
        warnings.warn(text, RuntimeWarning, stacklevel=3)
    return {name: value.to(model.get_buffer(name).dtype) for name, value in found.items()}


def initialized_parameters(model: Any, filled: Collection[str]) -> dict[str, torch.Tensor]:
    """Returns values for the meta parameters that the checkpoint does not hold, as transformers initializes them."""
    values = {}
    for name, weight in model.named_parameters() if hasattr(model, "_init_weights") else ():
        if weight.is_meta and name not in filled:
            path, _, key = name.rpartition(".")
            module = stand_in(model.get_submodule(path))
            module._parameters[key] = nn.Parameter(torch.zeros_like(weight, device="cpu"), False)
            with torch.random.fork_rng(devices=[]):
                model._init_weights(module)
            values[name] = getattr(module, key).detach()
    return values


def stand_in(module: nn.Module) -> nn.Module:
    """Returns a shallow copy whose own tensors are on the meta device, so that no edit reaches the module's."""

    def on_meta(tensor: torch.Tensor) -> torch.Tensor:
        made = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return nn.Parameter(made, False) if isinstance(tensor, nn.Parameter) else made

    made = object.__new__(type(module))
    vars(made).update(vars(module))
    for table in ("_parameters", "_buffers"):
        vars(made)[table] = {
            name: None if each is None else on_meta(each) for name, each in vars(module)[table].items()
        }
    return made
