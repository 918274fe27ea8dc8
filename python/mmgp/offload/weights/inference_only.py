"""A forward pass may record gradients, as one does by default. It keeps nothing for them, and a backward one fails."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch


@contextlib.contextmanager
def no_saved_tensors() -> Iterator[None]:
    """Autograd and autocast would each hold every weight that has passed."""
    was_caching = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, _refuse):
            yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)


def without_gradient(weight: torch.Tensor) -> torch.Tensor:
    """An alias that requires a gradient and is no leaf, so that a graph does not keep its memory."""
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    alias: torch.Tensor = _Untrainable.apply(anchor, [weight])
    return alias


def _refuse(*unused: object) -> NoReturn:
    raise RuntimeError("mmgp.offload is for inference: training through it cannot work. Call release() to train.")


class _Untrainable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, hidden: list[torch.Tensor]) -> torch.Tensor:
        return hidden[0].detach()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> NoReturn:
        _refuse()
