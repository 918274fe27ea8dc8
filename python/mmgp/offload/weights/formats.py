"""The kinds of quantized tensor that can be offloaded. To add one, implement `WeightFormat` and list it here."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn

from mmgp.offload.weights.quanto import QuantoFormat


class WeightFormat(Protocol):
    """What offloading must know about one library's tensor subclasses.

    The subclasses must implement PyTorch's `__tensor_flatten__` and `__tensor_unflatten__`. `mmgp.wrappers` uses those
    to list a weight's inner tensors and to rebuild it around placeholders, in the same way for every format.
    """

    def recognises(self, tensor: object) -> bool:
        """Returns whether the tensor belongs to this format. That includes a tensor that has been guarded."""

    def can_offload(self, tensor: torch.Tensor) -> bool:
        """Returns whether a tensor of this format stays valid when its inner tensors move to another device."""

    def guard(self, weight: torch.Tensor) -> None:
        """Makes an offloaded weight raise RuntimeError on any edit that would be lost."""

    def save(self, module: nn.Module, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs `original`, the `_save_to_state_dict` of a module whose `weight` has this format and is offloaded."""


_FORMATS: tuple[WeightFormat, ...] = (QuantoFormat(),)


def format_of(tensor: object) -> WeightFormat | None:
    """Returns None for an ordinary tensor, and for a subclass that no format recognises."""
    return next((each for each in _FORMATS if each.recognises(tensor)), None)
