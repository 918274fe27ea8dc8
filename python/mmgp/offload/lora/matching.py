"""Reads an adapter's file, and finds the model's layer for each of its tensors."""

import json
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from mmgp import wrappers
from mmgp.offload.loading import building, files
from mmgp.offload.loading.fit import some
from mmgp.offload.lora import layouts
from mmgp.offload.lora.layers import DIFF, DIFF_BIAS, DOWN, UP, shape_of
from mmgp.offload.lora.names import ENCODER, KEY, without_prefix

Tensors = dict[str, torch.Tensor]

_KINDS = {"lora_A": DOWN, "lora_down": DOWN, "lora.down": DOWN, "lora_B": UP, "lora_up": UP, "lora.up": UP}
_UP_BIAS = "up's bias"


class Term(NamedTuple):
    """What one adapter adds to one layer."""

    tensors: Tensors
    scale: float


def read(model: nn.Module, path: Path, preprocess: files.Process | None) -> dict[nn.Module, Term]:
    """Returns the terms by layer, as mappings of the file. Raises ValueError or OSError if the file does not fit."""
    path = path / "adapter_model.safetensors" if (path / "adapter_model.safetensors").exists() else path
    checkpoint = files.read(path)
    tensors = files.processed("preprocess_sd", preprocess, checkpoint.tensors)
    parts: dict[str, Tensors] = {}
    for key, tensor in tensors.items():
        parts.setdefault(found[0] if (found := ENCODER.match(key)) else "", {})[key] = tensor
    faults: dict[str, str] = {}
    for name in sorted(parts):
        settings = _peft_settings(checkpoint, name)
        for form in layouts.forms(model, parts[name]):
            try:
                terms = _match(model, form, settings)
            except ValueError as error:
                faults[name] = str(error)  # A converted form comes later, and has got further.
                continue
            if others := [each.rstrip("._") or "the main model" for each in parts if each != name]:
                text = f"{path} also has an adapter for {', '.join(others)}. Load it into that model too."
                warnings.warn(text, RuntimeWarning, stacklevel=3)
            return terms
    raise ValueError(next(iter(faults.values()), "it holds no tensor"))


def _peft_settings(checkpoint: files.Checkpoint, part: str) -> dict[str, Any]:
    """PEFT keeps alpha beside the file, and diffusers in its metadata."""
    if text := checkpoint.metadata.get("lora_adapter_metadata"):
        settings = json.loads(text)
        owners = {key.partition(".")[0] + "." for key in settings if "." in key}  # A lone model's keys have none.
        owner = part or next((each for each in owners if not ENCODER.match(each)), "")
        return {key.removeprefix(owner): value for key, value in settings.items()}
    beside = checkpoint.files[0].with_name("adapter_config.json")
    return building.read_config(beside) if checkpoint.files[0].stem == "adapter_model" and beside.exists() else {}


def _match(model: nn.Module, tensors: Tensors, settings: Mapping[str, Any]) -> dict[nn.Module, Term]:
    modules = {path.replace("_orig_mod.", ""): each for path, each in model.named_modules(remove_duplicate=False)}
    underscored = {path.replace(".", "_"): path for path in modules}
    found: dict[str, Tensors] = {}
    unknown, homeless = [], []
    for key, tensor in tensors.items():
        if not (parsed := KEY.fullmatch(key)) or (parsed["bias"] and _KINDS.get(parsed["kind"]) != UP):
            unknown.append(key)
        elif (
            path := next((underscored[each] for each in _paths(parsed["path"]) if each in underscored), None)
        ) is None:
            homeless.append(parsed["path"])
        else:
            found.setdefault(path, {})[_UP_BIAS if parsed["bias"] else _KINDS.get(parsed["kind"], parsed["kind"])] = (
                tensor
            )
    if unknown:
        raise ValueError(f"it is no plain LoRA: it has {some(unknown)}")
    if homeless:
        raise ValueError(f"the model has no layer {some(list(dict.fromkeys(homeless)))}")
    terms = {modules[path]: _term(path, modules[path], each, settings) for path, each in found.items()}
    return {module: term for module, term in terms.items() if term.tensors}


def _paths(path: str) -> Iterator[str]:
    """Yields the path with underscores, as it is and without each of the usual prefixes."""
    yield path.replace(".", "_")
    if (shorter := without_prefix(path)) != path:
        yield from _paths(shorter)


def _term(path: str, module: nn.Module, tensors: Tensors, settings: Mapping[str, Any]) -> Term:
    alpha, shape, scale = tensors.pop("alpha", None), shape_of(module), 1.0
    if alpha is not None and alpha.numel() != 1:
        raise ValueError(f"the alpha of {path} is not one number")
    if (DOWN in tensors) != (UP in tensors):
        raise ValueError(f"it has only one of the two matrices for {path}")
    if DOWN in tensors:
        if shape is None:
            raise ValueError(f"{path} is a {type(module).__name__}, which cannot take a LoRA")
        rank = len(tensors[DOWN])
        tensors[DOWN] = _shaped(path, tensors[DOWN], (rank, *shape[1:]))
        tensors[UP] = _shaped(path, tensors[UP], (shape[0], rank, *[1] * (len(shape) - 2)))
        scale = _scale(path, rank, None if alpha is None else float(alpha), settings)
    if _UP_BIAS in tensors:
        tensors[DIFF_BIAS] = tensors.pop(_UP_BIAS) * scale + tensors.get(DIFF_BIAS, 0)
    for kind, name in ((DIFF, "weight"), (DIFF_BIAS, "bias")):
        if kind in tensors and shape is not None:
            is_transposed = kind == DIFF and type(module).__name__ == "Conv1D"
            tensors[kind] = _shaped(
                path, tensors[kind].t() if is_transposed else tensors[kind], shape if kind == DIFF else shape[:1]
            )
        elif kind in tensors:
            own = module._parameters.get(name)
            if own is None or wrappers.is_wrapper(own) or isinstance(module, nn.Linear):
                raise ValueError(f"{path} has no {name} to which a difference can be added")
            tensors[kind] = _shaped(path, tensors[kind], tuple(own.shape))
    return Term(tensors, scale)


def _shaped(path: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """A linear layer and a convolution of size 1 take each other's adapters."""
    if [each for each in tensor.shape if each != 1] != [
        each for each in shape if each != 1
    ] or not tensor.is_floating_point():
        raise ValueError(
            f"{path} needs floats of the shape {list(shape)}, and it has {tensor.dtype} of {list(tensor.shape)}"
        )
    return tensor.reshape(shape)


def _scale(path: str, rank: int, alpha: float | None, settings: Mapping[str, Any]) -> float:
    if alpha is None:
        patterns = settings.get("alpha_pattern") or {}
        own = (value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", path))
        alpha = next(own, settings.get("lora_alpha"))
    return 1.0 if alpha is None else alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
