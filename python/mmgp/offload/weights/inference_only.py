"""Keeps autograd from holding weights on the GPU.

A forward pass may record gradients, as it does by default, but it saves no tensors and its backward pass raises.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch


@contextlib.contextmanager
def no_saved_tensors(model: str) -> Iterator[None]:
    """Turns off autograd's saved tensors and autocast's cache, each of which would keep every weight in VRAM."""
    was_caching = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: model, _refuse):
            yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)


def without_gradient(weight: torch.Tensor, model: str) -> torch.Tensor:
    """Returns an alias that requires a gradient but is not a leaf, so that no autograd graph keeps its memory."""
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    alias: torch.Tensor = _Untrainable.apply(anchor, [weight], model)
    return alias


def _refuse(model: str) -> NoReturn:
    raise RuntimeError(
        f"backward() has reached {model}, which is offloaded for inference: training through it cannot work. "
        "To train a model that is larger than the VRAM, call mmgp.install(spill=True) in place of mmgp.offload."
    )


class _Untrainable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, hidden: list[torch.Tensor], model: str) -> torch.Tensor:
        context.model = model
        return hidden[0].detach()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> NoReturn:
        _refuse(context.model)
