"""The weight formats of bitsandbytes, which keep their scales in objects beside the weight."""

from collections.abc import Iterable
from typing import Any

import torch

from mmgp.offload.weights.formats.base import WeightFormat, derives_from


class FourBitFormat(WeightFormat):
    def recognises(self, tensor: object) -> bool:
        return derives_from(tensor, "bitsandbytes", "Params4bit")

    def for_gpu(self, module: Any, weight: Any, device: torch.device) -> Any:
        """A layer is quantized as it first moves, and one that has run on the CPU may have been packed for that."""
        if not weight.bnb_quantized or getattr(weight.quant_state, "packing_format_for_cpu", False):
            weight = weight.cuda(device)
            module.quant_state = weight.quant_state
        return weight

    def companions(self, module: Any, weight: Any) -> Iterable[tuple[object, str]]:
        states = [state for state in (weight.quant_state, getattr(weight.quant_state, "state2", None)) if state]
        return [(state, name) for state in states for name in ("absmax", "code", "offset")]


class Int8Format(WeightFormat):
    def recognises(self, tensor: object) -> bool:
        return derives_from(tensor, "bitsandbytes", "Int8Params")

    def for_gpu(self, module: Any, weight: Any, device: torch.device) -> Any:
        """A layer's first call would hand the bytes and the scales from the weight to the layer's state."""
        if weight.has_fp16_weights:
            return weight
        if weight.dtype != torch.int8:
            weight = weight.to(device)
        holder = getattr(module, "state", weight)
        if holder is not weight and weight.SCB is not None:
            holder.SCB, weight.SCB = weight.SCB, None
        weight.CB = None
        holder.CB = weight.data
        return weight

    def companions(self, module: Any, weight: Any) -> Iterable[tuple[object, str]]:
        holder = getattr(module, "state", weight)
        return () if weight.has_fp16_weights else [(holder, "CB"), (holder, "SCB")]
