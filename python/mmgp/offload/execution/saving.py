"""Lets `save_pretrained` write an offloaded model straight from RAM."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from mmgp import wrappers
from mmgp.offload.execution.scheduler import Scheduler
from mmgp.offload.packed import PackedWeight
from mmgp.offload.weights.placeholder import in_ram


def save_pretrained(
    scheduler: Scheduler, model: nn.Module, original: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Runs the model's method while its state dict has ordinary CPU tensors, which every library can write."""

    def to_ram(module: nn.Module, state: dict[str, Any], *unused: object) -> None:
        for name, tensor in state.items():
            if isinstance(tensor, PackedWeight):
                raise RuntimeError(f"save_pretrained cannot write the packed {name}. Use mmgp.offload.save_model().")
            if isinstance(tensor, torch.Tensor):
                state[name] = wrappers.rebuild(tensor, in_ram)

    def save() -> Any:
        with model._register_state_dict_hook(to_ram):  # type: ignore[no-untyped-call]
            return original(*args, **kwargs)

    return scheduler.exclusively(save)
