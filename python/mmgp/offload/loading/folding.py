"""Joins the several entries that a checkpoint has for each quantized weight into one tensor, and takes them apart."""

import json
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import torch

from mmgp.offload.packed import KINDS, PackedWeight
from mmgp.offload.packed.base import library
from mmgp.offload.packed.fp8 import Fp8Weight, is_fp8

_OURS = "mmgp_packed"  # This entry of the metadata describes the packed weights of a file that `save_model` wrote.
_VERSION = 1
_TORCHAO = "tensor_names"
_TORCHAO_FILES = "torchao.prototype.safetensors.safetensors_support"


def fold(
    tensors: Mapping[str, torch.Tensor],
    metadata: Mapping[str, str],
    own: Collection[str],
    default_dtype: torch.dtype | None,
    models_dtype: torch.dtype,
    takes_fp8: bool = False,
) -> dict[str, torch.Tensor]:
    """Returns the folded tensors. `own` has the last part of each name that the model itself has.

    With `takes_fp8` the model has layers of its own for fp8 weights, which then stay plain.
    """
    folded = dict(tensors)
    try:
        _fold_ours(folded, metadata)
        if _TORCHAO in metadata and any("._weight_" in name for name in folded):
            plain = {name: each.clone() if "._weight_" in name else each for name, each in folded.items()}
            found, rest = library(_TORCHAO_FILES, "torchao").unflatten_tensor_state_dict(plain, dict(metadata))
            folded = found | rest
        dtype = default_dtype or _commonest_dtype(folded) or models_dtype
        scaled_before = sum(isinstance(each, Fp8Weight) for each in folded.values())
        for kind in KINDS.values():
            kind.fold(folded, dtype, own)
    except KeyError as error:
        raise ValueError(f"a quantized weight lacks its {error}") from None
    # With no scale in the file and no dtype asked for, the caller casts fp8 weights by itself.
    if default_dtype or sum(isinstance(each, Fp8Weight) for each in folded.values()) > scaled_before:
        for name, tensor in folded.items():
            if is_fp8(tensor) and dtype.itemsize > 1 and not takes_fp8:
                is_weight = tensor.dim() > 1 and name.endswith("weight")
                folded[name] = Fp8Weight({"packed": tensor}, tensor.shape, dtype) if is_weight else tensor.to(dtype)
    return folded


def unfold(tensors: Mapping[str, torch.Tensor]) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Returns plain tensors, and the metadata with which `fold` makes the same weights of them again."""
    plain: dict[str, torch.Tensor] = {}
    described: dict[str, Any] = {}
    torchao = {name: each for name, each in tensors.items() if type(each).__module__.startswith("torchao.")}
    for name, tensor in tensors.items():
        if isinstance(tensor, PackedWeight):
            plain |= {f"{name}.{key}": part for key, part in tensor.tensors().items()}
            described[name] = {
                "format": next(key for key, kind in KINDS.items() if kind is type(tensor)),
                "shape": list(tensor.shape),
                "dtype": str(tensor.dtype).removeprefix("torch."),
                "parts": list(tensor.parts),
                "settings": tensor.settings,
            }
        elif name not in torchao:
            plain[name] = tensor
    metadata = {_OURS: json.dumps({"version": _VERSION, "weights": described})} if described else {}
    if torchao:
        parts, theirs = library(_TORCHAO_FILES, "torchao").flatten_tensor_state_dict(torchao)
        plain, metadata = plain | parts, metadata | theirs
    return plain, metadata


def _fold_ours(tensors: dict[str, torch.Tensor], metadata: Mapping[str, str]) -> None:
    if _OURS not in metadata:
        return
    described = json.loads(metadata[_OURS])
    if described["version"] > _VERSION:
        raise ValueError("a later version of mmgp wrote it")
    for name, entry in described["weights"].items():
        if f"{name}.packed" in tensors:  # `preprocess_sd` may have taken it out.
            parts = {key: tensors.pop(f"{name}.{key}") for key in entry["parts"]}
            dtype = getattr(torch, entry["dtype"])
            tensors[name] = KINDS[entry["format"]](parts, entry["shape"], dtype, **entry["settings"])


def _commonest_dtype(tensors: Mapping[str, torch.Tensor]) -> torch.dtype | None:
    """Counts only unquantized weights and biases, because scales have a dtype of their own."""
    counts: Counter[torch.dtype] = Counter()
    for name, tensor in tensors.items():
        if name.rpartition(".")[2] in ("weight", "bias") and tensor.is_floating_point() and not is_fp8(tensor):
            counts[tensor.dtype] += tensor.numel()
    return counts.most_common(1)[0][0] if counts else None
