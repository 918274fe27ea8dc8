"""Converts a model's floats to another dtype, or quantizes them, if the caller asks for that."""

import glob
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from mmgp import runtime, wrappers
from mmgp.errors import UnavailableError
from mmgp.offload.progress import progress

if TYPE_CHECKING:
    from torch import Tensor, nn

_LOCK = "_lock_dtype"


def check_dtype(option: str, dtype: object) -> None:
    import torch

    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError(f"{option} must be a floating-point dtype such as torch.bfloat16, not {dtype!r}")


def locked(model: "nn.Module") -> set[int]:
    """Returns the ids of the tensors that have a `_lock_dtype`, or are under a module that has one."""
    under = (tensor for module in model.modules() if hasattr(module, _LOCK) for tensor in _stored(module))
    return {*map(id, under), *(id(tensor) for tensor in _stored(model) if hasattr(tensor, _LOCK))}


def convert_floats(model: "nn.Module", dtype: Any, is_verbose: bool) -> None:
    import torch

    exempt = locked(model)
    tensors = {id(each): each for each in _stored(model) if each.dtype == torch.float32 and id(each) not in exempt}
    aliases: dict[object, list[Tensor]] = {}
    for tensor in tensors.values():
        if not wrappers.is_wrapper(tensor):
            aliases.setdefault((tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()), []).append(tensor)
    with progress("Converting", sum(group[0].nbytes for group in aliases.values()), is_verbose) as bar:
        for group in aliases.values():
            bar.update(group[0].nbytes)
            with torch.inference_mode(group[0].is_inference()):
                converted = group[0].detach().to(dtype)
                for tensor in group:
                    tensor.grad, tensor.data = None, converted


def quantization_type(given: Any) -> Any:
    try:
        from optimum import quanto
    except ImportError:
        raise UnavailableError("Quantizing needs the package optimum-quanto.") from None
    types = {name: each for name, each in quanto.qtypes.items() if each.bits == 8}
    found = types.get(given) or types.get(f"q{given}") if isinstance(given, str) else given
    if found not in types.values():
        raise ValueError(f"quantizationType must be one of {', '.join(types)}, not {given!r}")
    return found


def quantize(name: str, model: "nn.Module", qtype: Any, is_verbose: bool) -> None:
    """Quantizes the model, except for modules that have a `_lock_dtype`, are marked for RAM or are quantized."""
    from optimum import quanto

    kept = {
        inner
        for module in model.modules()
        if hasattr(module, _LOCK) or runtime.is_marked(module) or isinstance(module, quanto.QModuleMixin)
        for inner in module.modules()
    }
    exempt = [glob.escape(path) for path, module in model.named_modules() if module in kept or module is model]
    quanto.quantize(model, weights=qtype, exclude=exempt)
    fresh = [each for each in model.modules() if isinstance(each, quanto.QModuleMixin) and each not in kept]
    with progress(f"Quantizing {name}", sum(each.weight.nbytes for each in fresh), is_verbose) as bar:
        for module in fresh:
            bar.update(module.weight.nbytes)
            module.freeze()


def _stored(model: "nn.Module") -> Iterator["Tensor"]:
    """Yields the tensors that a checkpoint holds. Other buffers, such as rotary frequencies, need their precision."""
    for module in model.modules():
        yield from module.parameters(recurse=False)
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                yield buffer
