"""The weight format of optimum-quanto."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

from mmgp import wrappers
from mmgp.offload.weights.formats.base import WeightFormat, derives_from

# The package's other tensor types are packed for the kernels of one device.
_PORTABLE_TYPES = ("WeightQBytesTensor", "WeightQBitsTensor")


class QuantoFormat(WeightFormat):
    def recognises(self, tensor: object) -> bool:
        return derives_from(tensor, "optimum.quanto")

    def for_gpu(self, module: nn.Module, weight: Any, device: torch.device) -> Any:
        """These weights get packed for a kernel of PyTorch's. Packing the others would take a CUDA compiler."""
        return weight.to(device) if weight.qtype.bits == 4 and weight.dtype == torch.bfloat16 else weight

    def for_cpu(self, weight: Any) -> Any:
        return weight if type(weight).__name__ in _PORTABLE_TYPES else weight.cpu()

    def guard(self, weight: Any) -> None:
        """optimum-quanto applies an edit to a dequantized temporary, so a fused LoRA would be lost silently."""
        _guard(weight)

    def unguard(self, weight: Any) -> None:
        if "_is_guarded" in vars(type(weight)):
            weight.__class__ = type(weight).__base__

    def save(self, module: nn.Module, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """optimum-quanto takes any tensor subclass for a wrapper, so its own code would try to unpack a placeholder."""
        attributes = vars(module.weight)
        attributes["save_to_state_dict"] = functools.partial(_save, _portable(module.weight))
        try:
            return original(*args, **kwargs)
        finally:
            del attributes["save_to_state_dict"]


def _guard(weight: Any) -> Any:
    kind: type = type(weight)
    if "_is_guarded" not in vars(kind):
        weight.__class__ = _guarded(kind)
    return weight


def _portable(weight: Any) -> Any:
    if type(weight).__name__ in _PORTABLE_TYPES:
        return weight
    packed = _unguarded(weight)
    unpacked = packed.weight_qbytes_tensor() if weight.qtype.bits == 8 else packed.weight_qbits_tensor()
    return wrappers.rebuild(unpacked, torch.Tensor.cpu)


def _save(tensor: Any, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    """Adds the inner tensors to a state dict, under the keys that optimum-quanto gives them."""
    for name, part in wrappers.parts(tensor).items():
        if wrappers.is_wrapper(part):
            _save(part, destination, f"{prefix}{name}.", keep_vars)
        else:
            destination[prefix + name] = part if keep_vars else part.detach()


def _unguarded(weight: Any) -> Any:
    return wrappers.rebuild(weight, lambda leaf: leaf)


@functools.cache
def _guarded(kind: Any) -> type:
    """Returns a subclass of the quantized tensor type that raises on any edit, and otherwise behaves the same."""

    def dispatch(cls: type, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op._schema.is_mutable and isinstance((kwargs or {}).get("out", args[0]), cls):
            wrappers.refuse_edit()
        args, kwargs = _pytree.tree_map_only(cls, _unguarded, (args, kwargs or {}))
        result = kind.__torch_dispatch__(op, types, args, kwargs)
        return _guard(result) if op is torch.ops.aten.detach.default else result

    members = {
        "_is_guarded": True,
        "__torch_dispatch__": classmethod(dispatch),
        "__reduce_ex__": lambda self, protocol: _unguarded(self).__reduce_ex__(protocol),
        "data": property(lambda self: self.detach(), wrappers.refuse_edit),
    }
    return type(kind.__name__, (kind,), members)
