"""Converts a model's floats to another dtype, or quantizes them, if the caller asks for that."""

import glob
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from mmgp import runtime, wrappers
from mmgp.errors import UnavailableError
from mmgp.offload.loading.empty import stand_in
from mmgp.offload.packed import PackedWeight
from mmgp.offload.packed.quanto import quantized_twin
from mmgp.offload.progress import progress
from mmgp.offload.weights.formats import format_of

_LOCK = "_lock_dtype"


def check_dtype(option: str, dtype: object) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError(f"{option} must be a floating-point dtype such as torch.bfloat16, not {dtype!r}")


def locked(model: nn.Module) -> set[int]:
    """Returns the ids of the tensors that have a `_lock_dtype`, or are under a module that has one."""
    under = (tensor for module in model.modules() if hasattr(module, _LOCK) for tensor in _stored(module))
    return {*map(id, under), *(id(tensor) for tensor in _stored(model) if hasattr(tensor, _LOCK))}


def convert_floats(model: nn.Module, dtype: Any, is_verbose: bool) -> None:
    exempt = locked(model)
    tensors = {id(each): each for each in _stored(model) if each.dtype == torch.float32 and id(each) not in exempt}
    aliases: dict[object, list[Tensor]] = {}
    for tensor in tensors.values():
        if isinstance(tensor, PackedWeight):
            torch.utils.swap_tensors(tensor, nn.Parameter(tensor.to(dtype), False))  # type: ignore[no-untyped-call]
        elif not wrappers.is_wrapper(tensor):
            aliases.setdefault((tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()), []).append(tensor)
    with progress("Converting", sum(group[0].nbytes for group in aliases.values()), is_verbose) as bar:
        for group in aliases.values():
            bar.update(group[0].nbytes)
            with torch.inference_mode(group[0].is_inference()):
                converted = group[0].detach().to(dtype)
                for tensor in group:
                    tensor.grad, tensor.data = None, converted


def quantization_type(given: Any, bits: Collection[int] = (8,)) -> Any:
    try:
        from optimum import quanto
    except ImportError:
        raise UnavailableError("Quantizing needs the package optimum-quanto.") from None
    types = {name: each for name, each in quanto.qtypes.items() if each.bits in bits}
    found = types.get(given) or types.get(f"q{given}") if isinstance(given, str) else given
    if found not in types.values():
        raise ValueError(f"quantizationType must be one of {', '.join(types)}, not {given!r}")
    return found


def exempt_from_quantizing(model: nn.Module) -> set[nn.Module]:
    """Returns the model itself, and the modules that have a `_lock_dtype`, are marked for RAM or are quantized."""
    from optimum import quanto

    def is_exempt(module: nn.Module) -> bool:
        is_quantized = (
            isinstance(module, quanto.QModuleMixin) or format_of(module._parameters.get("weight")) is not None
        )
        return is_quantized or hasattr(module, _LOCK) or runtime.is_marked(module)

    # quanto would replace these by plain layers, though a router or a causal convolution does more than those.
    layers = (each for each in model.modules() if isinstance(each, nn.Linear | nn.Conv2d))
    special = (each for each in layers if not _forward_of(each).__module__.startswith("torch."))
    return {model, *special, *(inner for module in model.modules() if is_exempt(module) for inner in module.modules())}


def _forward_of(module: nn.Module) -> Any:
    return vars(type(module)).get("_without_adapters", type(module)).forward


def warn_if_little_is_quantized(model: nn.Module) -> None:
    """It must be called before the model is quantized."""
    exempt, taken, left = exempt_from_quantizing(model), 0, 0
    for module in model.modules():
        size = sum(each.numel() for each in module.parameters(recurse=False))
        if isinstance(module, nn.Linear | nn.Conv2d):
            taken += size if module not in exempt or format_of(module._parameters.get("weight")) else 0
        elif not isinstance(module, nn.Embedding) and module not in exempt:
            left += size
    if left > taken:
        text = (
            f"Most of this {type(model).__name__} stays unquantized: optimum-quanto takes only nn.Linear and nn.Conv2d."
        )
        warnings.warn(text, RuntimeWarning, stacklevel=3)


def quantized(module: nn.Module, weight: Tensor, qtype: Any) -> Any:
    """Returns a quantized module with this weight in the image of the given one, or None if it has no such form."""
    if (new := quantized_twin(stand_in(module), qtype, weight.dtype, weight.device)) is not None:
        new.weight, new.bias = nn.Parameter(weight, False), module.bias
        new.freeze()
    return new


def quantize(name: str, model: nn.Module, qtype: Any, is_verbose: bool) -> None:
    from optimum import quanto

    warn_if_little_is_quantized(model)
    kept = exempt_from_quantizing(model)
    quanto.quantize(
        model, weights=qtype, exclude=[glob.escape(path) for path, each in model.named_modules() if each in kept]
    )
    fresh = [each for each in model.modules() if isinstance(each, quanto.QModuleMixin) and each not in kept]
    with progress(f"Quantizing {name}", sum(each.weight.nbytes for each in fresh), is_verbose) as bar:
        for module in fresh:
            bar.update(module.weight.nbytes)
            module.freeze()


def _stored(model: nn.Module) -> Iterator[Tensor]:
    """Yields the tensors that a checkpoint holds. Other buffers, such as rotary frequencies, need their precision."""
    for module in model.modules():
        yield from module.parameters(recurse=False)
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                yield buffer
