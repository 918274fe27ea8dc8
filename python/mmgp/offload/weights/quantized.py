"""What optimum-quanto's tensors need while they are offloaded."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.utils import _pytree

from mmgp import wrappers


def guard(weight: Any) -> Any:
    """optimum-quanto applies an edit to a dequantized temporary, so a fused LoRA would vanish without a word."""
    kind: type = type(weight)
    weight.__class__ = _guarded(kind)
    return weight


def list_parts(module: Any, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Runs `_save_to_state_dict`, which would take a placeholder for one more wrapper."""
    weight = module.weight
    vars(weight)["save_to_state_dict"] = functools.partial(_save, weight)
    try:
        return original(*args, **kwargs)
    finally:
        del weight.save_to_state_dict


def _save(tensor: Any, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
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
    def dispatch(cls: type, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op._schema.is_mutable and isinstance((kwargs or {}).get("out", args[0]), cls):
            _refuse()
        args, kwargs = _pytree.tree_map_only(cls, _unguarded, (args, kwargs or {}))
        result = kind.__torch_dispatch__(op, types, args, kwargs)
        return guard(result) if op is torch.ops.aten.detach.default else result

    members = {
        "__torch_dispatch__": classmethod(dispatch),
        "__reduce_ex__": lambda self, protocol: _unguarded(self).__reduce_ex__(protocol),
        "data": property(lambda self: self.detach(), _refuse),
    }
    return type(kind.__name__, (kind,), members)
