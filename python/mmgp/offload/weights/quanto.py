"""The weight format of optimum-quanto. It does not import that package, which is optional."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils import _pytree

from mmgp import wrappers

_PACKAGE = "optimum.quanto."
# The package's other tensor types are packed for the kernels of one device.
_MOVABLE_TYPES = ("WeightQBytesTensor", "WeightQBitsTensor", "PackedTensor")


class QuantoFormat:
    """Implements `formats.WeightFormat`."""

    def recognises(self, tensor: object) -> bool:
        return any(kind.__module__.startswith(_PACKAGE) for kind in type(tensor).__mro__)

    def can_offload(self, tensor: torch.Tensor) -> bool:
        return type(tensor).__module__.startswith(_PACKAGE) and type(tensor).__name__ in _MOVABLE_TYPES

    def guard(self, weight: torch.Tensor) -> None:
        """optimum-quanto applies an edit to a dequantized temporary, so a fused LoRA would be lost silently."""
        _guard(weight)

    def save(self, module: nn.Module, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """optimum-quanto takes any tensor subclass for a wrapper, so its own code would try to unpack a placeholder."""
        attributes = vars(module.weight)
        attributes["save_to_state_dict"] = functools.partial(_save, module.weight)
        try:
            return original(*args, **kwargs)
        finally:
            del attributes["save_to_state_dict"]


def _guard(weight: Any) -> Any:
    kind: type = type(weight)
    weight.__class__ = _guarded(kind)
    return weight


def _save(tensor: Any, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    """Adds the inner tensors to a state dict, under the keys that optimum-quanto gives them."""
    for name, part in wrappers.parts(tensor).items():
        if wrappers.is_wrapper(part):
            _save(part, destination, f"{prefix}{name}.", keep_vars)
        else:
            destination[prefix + name] = part if keep_vars else part.detach()


def _refuse(*unused: object) -> NoReturn:
    raise RuntimeError("A quantized weight cannot be edited. Leave a LoRA unfused, or fuse it before quantizing.")


def _unguarded(weight: Any) -> Any:
    return wrappers.rebuild(weight, lambda leaf: leaf)


@functools.cache
def _guarded(kind: Any) -> type:
    """Returns a subclass of the quantized tensor type that raises on any edit, and otherwise behaves the same."""

    def dispatch(cls: type, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op._schema.is_mutable and isinstance((kwargs or {}).get("out", args[0]), cls):
            _refuse()
        args, kwargs = _pytree.tree_map_only(cls, _unguarded, (args, kwargs or {}))
        result = kind.__torch_dispatch__(op, types, args, kwargs)
        return _guard(result) if op is torch.ops.aten.detach.default else result

    members = {
        "__torch_dispatch__": classmethod(dispatch),
        "__reduce_ex__": lambda self, protocol: _unguarded(self).__reduce_ex__(protocol),
        "data": property(lambda self: self.detach(), _refuse),
    }
    return type(kind.__name__, (kind,), members)
