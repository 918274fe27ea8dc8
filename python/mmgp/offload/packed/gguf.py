"""Weights in GGUF's block formats, which diffusers' functions unpack."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from mmgp.offload.packed.base import PackedWeight, library


class GgufWeight(PackedWeight):
    """Its setting `type` is the number of a `gguf.GGMLQuantizationType`."""

    def unpack(self) -> torch.Tensor:
        kind = self.settings["type"]
        elements, nbytes = library("gguf", "gguf").GGML_QUANT_SIZES[kind]
        values: torch.Tensor = unpackers()[kind](self.packed.reshape(-1, nbytes), elements, nbytes)
        return values.reshape(self.shape).to(self.dtype)

    def rows(self, start: int, end: int) -> Mapping[str, torch.Tensor] | None:
        return {"packed": self.packed[start:end]} if self.dim() > 1 and len(self.packed) == len(self) else None

    @classmethod
    def of_live(cls, module: nn.Module, weight: Any) -> PackedWeight | None:
        if type(weight).__name__ != "GGUFParameter":
            return None
        with torch._C.DisableTorchFunctionSubclass():
            parts = {"packed": weight.detach()}
        dtype = getattr(module, "compute_dtype", None) or torch.float32
        return cls(parts, weight.quant_shape, dtype, type=int(weight.quant_type))


def unpackers() -> Mapping[int, Any]:
    functions: Mapping[int, Any] = library("diffusers.quantizers.gguf.utils", "diffusers").dequantize_functions
    return functions
