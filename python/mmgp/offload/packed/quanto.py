"""Carries optimum-quanto's entries for one weight from a checkpoint to its module, which quanto's own then replaces."""

import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from mmgp.offload.packed.base import PackedWeight, library

ACTIVATION_SCALES = ("input_scale", "output_scale")


class QuantoWeight(PackedWeight):
    """With fewer than 8 bits, a checkpoint does not tell the weight's shape, and this has that of its bytes."""

    scale: torch.Tensor
    shift: torch.Tensor

    def unpack(self) -> torch.Tensor:
        if "shift" in self.parts:
            raise ValueError("optimum-quanto's weights of 4 and 2 bits load only under the model's own names")
        return (self.packed.to(self.scale.dtype) * self.scale).to(self.dtype)

    def fits(self, shape: torch.Size) -> bool:
        if "shift" not in self.parts:
            return self.shape == shape
        return self._bits(shape) is not None

    def replace(self, module: nn.Module) -> Any:
        """Returns a quantized module in the image of this one, which stays as it is."""
        quanto = library("optimum.quanto", "optimum-quanto")
        weight: Any = module.weight
        if "shift" in self.parts:
            qtype = quanto.qtypes[f"qint{self._bits(weight.shape)}"]
            shift = self.shift.to(self.dtype) if self.shift.is_floating_point() else self.shift
            entries = {"weight._data._data": self.packed, "weight._shift": shift}
        else:
            qtype = next(each for each in quanto.qtypes.values() if (each.bits, each.dtype) == (8, self.packed.dtype))
            entries = {"weight._data": self.packed}
        new = quantized_twin(module, qtype, self.dtype, self.device)
        if new is None:
            raise ValueError(f"optimum-quanto has no quantized form of a {type(module).__name__}")
        new.load_state_dict(entries | {"weight._scale": self.scale.to(self.dtype)}, strict=False, assign=True)
        return new

    def _bits(self, shape: torch.Size) -> int | None:
        groups, length = self.scale.numel(), self.packed.shape[1:].numel()
        fitting = (bits for bits in (4, 2) if len(self.packed) == -(-groups * bits // 8))
        return next(fitting, None) if groups * length == shape.numel() else None

    @classmethod
    def fold(cls, tensors: dict[str, torch.Tensor], dtype: torch.dtype, own: Collection[str]) -> None:
        for name in [key.removesuffix("._scale") for key in tensors if key.endswith("weight._scale")]:
            parts = {"scale": tensors.pop(f"{name}._scale")}
            if f"{name}._data" in tensors:
                parts["packed"] = tensors.pop(f"{name}._data")
            else:
                parts |= {"packed": tensors.pop(f"{name}._data._data"), "shift": tensors.pop(f"{name}._shift")}
            tensors[name] = cls(parts, parts["packed"].shape, parts["scale"].dtype)
            scales = [tensors.pop(name.removesuffix("weight") + each, None) for each in ACTIVATION_SCALES]
            if any(each is not None and float(each) != 1 for each in scales):
                text = "This checkpoint also quantizes activations. mmgp leaves those in full precision."
                warnings.warn(text, RuntimeWarning, stacklevel=1)


def quantized_twin(module: nn.Module, qtype: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Returns quanto's module for this one, with the same parameters, or None if quanto has none."""
    new = library("optimum.quanto", "optimum-quanto").quantize_module(module, weights=qtype)
    if new is not None:
        for name in ACTIVATION_SCALES:
            setattr(new, name, torch.ones((), dtype=dtype, device=device))
        new.train(module.training)
    return new
