"""Weights in 8-bit floats, with a scale for the tensor, for each row or for each block, or with none."""

from collections.abc import Collection, Mapping

import torch

from mmgp.offload.packed.base import PackedWeight

SCALES = ("scale_weight", "weight_scale", "weight_scale_inv")
# These serve only kernels that also quantize their input, or only mark the file.
_NOT_NEEDED = ("scale_input", "input_scale", "comfy_quant")
_MARKER = "scaled_fp8"


class Fp8Weight(PackedWeight):
    scale: torch.Tensor  # It is float32, and has the weight's rank, so that the product is rounded only once.

    def unpack(self) -> torch.Tensor:
        values = self.packed.to(self.dtype, copy=True)
        if "scale" not in self.parts:
            return values
        scale = self.scale
        for dimension, (count, size) in enumerate(zip(scale.shape, self.shape, strict=True)):
            if count not in (1, size):
                scale = scale.repeat_interleave(_block(size, count), dimension).narrow(dimension, 0, size)
        return values.mul_(scale)

    def rows(self, start: int, end: int) -> Mapping[str, torch.Tensor] | None:
        parts = self.tensors() | {"packed": self.packed[start:end]}
        if "scale" not in parts or len(self.scale) == 1:
            return parts
        return parts | {"scale": self.scale[start:end]} if len(self.scale) == len(self) else None

    @classmethod
    def fold(cls, tensors: dict[str, torch.Tensor], dtype: torch.dtype, own: Collection[str]) -> None:
        for key in list(tensors):
            leaf = key.rpartition(".")[2]
            path = key.removesuffix(leaf)
            if leaf == _MARKER and leaf not in own:
                del tensors[key]
            if leaf not in SCALES or leaf in own or (weight := tensors.get(f"{path}weight")) is None:
                continue
            if (scale := _with_rank_of(weight, tensors[key])) is not None:
                tensors[f"{path}weight"] = cls({"packed": weight, "scale": scale}, weight.shape, dtype)
                for name in (leaf, *_NOT_NEEDED):
                    tensors.pop(path + name, None)


def is_fp8(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 1


def _block(size: int, count: int) -> int:
    """Returns the least power of two of which `count` blocks cover `size`. The last block may be shorter."""
    return 1 << (-(-size // count) - 1).bit_length()


def _with_rank_of(weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor | None:
    """Returns None unless the scale is of a kind that we know."""
    if (
        isinstance(weight, PackedWeight)
        or not weight.is_floating_point()
        or not scale.is_floating_point()
        or is_fp8(scale)
    ):
        return None
    if scale.numel() == 1 or scale.shape == weight.shape[:1]:
        scale = scale.reshape([-1, *[1] * (weight.dim() - 1)])
    if scale.dim() != weight.dim() or scale.numel() == 0:
        return None
    pairs = zip(scale.shape, weight.shape, strict=True)
    return (
        scale.float()
        if all(count in (1, size) or -(-size // _block(size, count)) == count for count, size in pairs)
        else None
    )
