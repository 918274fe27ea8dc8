"""What offloading must know about a kind of quantized tensor."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from mmgp import wrappers


class WeightFormat:
    """This class itself serves every wrapper that has `__tensor_flatten__` and `__tensor_unflatten__`, as torchao's do.

    A wrapper is rebuilt around placeholders. The other kind of quantized tensor is a subclass of `nn.Parameter` that
    holds its packed bytes itself. Its placeholder keeps its class and its attributes.
    """

    # If it is set, it replaces the module's `_save_to_state_dict`. It gets the module, that method, and its arguments.
    save: Callable[..., Any] | None = None

    def recognises(self, tensor: object) -> bool:
        """Returns whether the tensor has this format, whether or not it is offloaded."""
        return wrappers.is_wrapper(tensor)

    def for_gpu(self, module: nn.Module, weight: Any, device: torch.device) -> Any:
        """Returns the weight as its library would keep it on the GPU. It need not go there if that changes nothing."""
        return weight

    def for_cpu(self, weight: Any) -> Any:
        """Undoes `for_gpu` for an offloaded weight."""
        return weight

    def companions(self, module: nn.Module, weight: Any) -> Iterable[tuple[object, str]]:
        """Returns the object and the attribute of each tensor that lies outside the weight, and must move with it."""
        return ()

    def guard(self, weight: Any) -> None:
        """Makes an offloaded weight raise RuntimeError on any edit that would be lost."""

    def unguard(self, weight: Any) -> None:
        """Undoes `guard`, for as long as a compiler sees the weight."""


def derives_from(thing: object, package: str, name: str | None = None) -> bool:
    """Returns whether the thing is an instance of a class of that package, or of the one with that name."""
    return any(
        kind.__module__.startswith(f"{package}.") and name in (None, kind.__name__) for kind in type(thing).__mro__
    )
