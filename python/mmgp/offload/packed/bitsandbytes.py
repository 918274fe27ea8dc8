"""Weights that bitsandbytes has quantized, which its own kernels multiply."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from mmgp.offload.packed.base import PackedWeight, WithOwnProduct, library

_STATE = ".quant_state.bitsandbytes__"
_STATISTICS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_USUAL_THRESHOLD = 6.0  # A checkpoint does not hold it. This is the default of transformers and diffusers.


def _bitsandbytes() -> Any:
    return library("bitsandbytes", "bitsandbytes")


def _name(dtype: torch.dtype | None) -> str | None:
    return None if dtype is None else str(dtype).removeprefix("torch.")


class FourBitWeight(WithOwnProduct):
    def unpack(self) -> torch.Tensor:
        values: torch.Tensor = _bitsandbytes().functional.dequantize_4bit(self.packed, self._state())
        return values.to(self.dtype)

    def linear(self, inputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        dtype = getattr(torch, self.settings["compute_dtype"] or "", inputs.dtype)
        bias = None if bias is None else bias.to(inputs.dtype).to(dtype)
        product = _bitsandbytes().matmul_4bit(inputs.to(dtype), self.packed.t(), quant_state=self._state(), bias=bias)
        result: torch.Tensor = product.to(inputs.dtype)
        return result

    def _state(self) -> Any:
        state, parts, settings = _bitsandbytes().functional.QuantState, self.tensors(), self.settings
        nested = None
        if "offset" in parts:
            nested = state(parts["nested_absmax"], None, parts["nested_code"], settings["nested"], None, torch.float32)
        known = (settings["blocksize"], settings["type"], getattr(torch, settings["stored_dtype"]))
        return state(parts["absmax"], self.shape, parts["code"], *known, parts.get("offset"), nested)

    @classmethod
    def _of(cls, packed: torch.Tensor, state: Any, dtype: torch.dtype, compute: torch.dtype | None) -> PackedWeight:
        parts = {"packed": packed, "absmax": state.absmax, "code": state.code}
        if state.nested:
            parts |= {"nested_absmax": state.state2.absmax, "nested_code": state.state2.code, "offset": state.offset}
        return cls(
            parts,
            state.shape,
            dtype,
            type=state.quant_type,
            blocksize=state.blocksize,
            nested=state.state2.blocksize if state.nested else None,
            stored_dtype=_name(state.dtype),
            compute_dtype=_name(compute),
        )

    @classmethod
    def fold(cls, tensors: dict[str, torch.Tensor], dtype: torch.dtype, own: Collection[str]) -> None:
        for key in [key for key in tensors if _STATE in key]:
            name = key.partition(_STATE)[0]
            keys = [key, *(f"{name}.{each}" for each in _STATISTICS if f"{name}.{each}" in tensors)]
            entries = {each: tensors.pop(each).clone() for each in keys}
            state = _bitsandbytes().functional.QuantState.from_dict(entries, "cpu")
            tensors[name] = cls._of(tensors[name], state, dtype, None)

    @classmethod
    def of_live(cls, module: nn.Module, weight: Any) -> PackedWeight | None:
        if type(weight).__name__ != "Params4bit" or weight.quant_state is None:
            return None
        state = weight.quant_state
        return cls._of(weight.data, state, state.dtype, getattr(module, "compute_dtype", None))


class Int8Weight(WithOwnProduct):
    scale: torch.Tensor

    def unpack(self) -> torch.Tensor:
        values: torch.Tensor = _bitsandbytes().functional.int8_vectorwise_dequant(self.packed, self.scale)
        return values.to(self.dtype)

    def linear(self, inputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        state = _bitsandbytes().MatmulLtState(CB=self.packed, SCB=self.scale)
        state.threshold, state.has_fp16_weights, state.is_training = self.settings["threshold"], False, False
        bias = None if bias is None else bias.to(inputs.dtype)
        result: torch.Tensor = _bitsandbytes().matmul(inputs, self.packed, bias=bias, state=state)
        return result

    @classmethod
    def fold(cls, tensors: dict[str, torch.Tensor], dtype: torch.dtype, own: Collection[str]) -> None:
        for path in [
            key.removesuffix("SCB") for key in tensors if key.rpartition(".")[2] == "SCB" and "SCB" not in own
        ]:
            _bitsandbytes()
            if int(tensors.pop(f"{path}weight_format", torch.zeros(()))) != 0:
                raise ValueError(f"{path}weight is in a layout that bitsandbytes no longer reads")
            parts = {"packed": tensors[f"{path}weight"], "scale": tensors.pop(f"{path}SCB")}
            tensors[f"{path}weight"] = cls(parts, parts["packed"].shape, dtype, threshold=_USUAL_THRESHOLD)

    @classmethod
    def of_live(cls, module: Any, weight: Any) -> PackedWeight | None:
        if type(weight).__name__ != "Int8Params" or weight.dtype != torch.int8:
            return None
        parts = {"packed": weight.data, "scale": module.state.SCB if weight.SCB is None else weight.SCB}
        return cls(parts, weight.shape, torch.float16, threshold=module.state.threshold)
