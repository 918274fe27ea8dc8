"""Reads an adapter's file, and finds the model's layer for each of its tensors."""

import json
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from mmgp import wrappers
from mmgp.offload.loading import building, files
from mmgp.offload.loading.fit import some
from mmgp.offload.lora.layers import DIFF, DIFF_BIAS, DOWN, UP, shape_of
from mmgp.offload.weights.formats.base import derives_from

Tensors = dict[str, torch.Tensor]

_KEY = re.compile(
    r"(?P<path>.+?)\.(?P<kind>lora_A|lora_B|lora[._]down|lora[._]up|alpha|diff_b|diff)(\.[^.]+)??(?P<bias>\.bias)?(\.weight)?"
)
_KINDS = {"lora_A": DOWN, "lora_down": DOWN, "lora.down": DOWN, "lora_B": UP, "lora_up": UP, "lora.up": UP}
_MAIN = (
    "base_model.model.",
    "model.diffusion_model.",
    "diffusion_model.",
    "transformer.",
    "unet.",
    "lora_unet_",
    "lora_transformer_",
    "lycoris_",
)
# One file may hold adapters for a pipeline's text encoders beside the one for its main model.
_ENCODER = re.compile(r"text_encoder(_\d)?\.|lora_te\d?_")


class Term(NamedTuple):
    """What one adapter adds to one layer."""

    tensors: Tensors
    scale: float


def read(model: nn.Module, path: Path, preprocess: Callable[[Tensors], Any] | None) -> dict[nn.Module, Term]:
    """Returns the terms by layer, as mappings of the file. Raises ValueError or OSError if the file does not fit."""
    path = path / "adapter_model.safetensors" if (path / "adapter_model.safetensors").exists() else path
    checkpoint = files.read(path)
    tensors = checkpoint.tensors if preprocess is None else preprocess(checkpoint.tensors)
    if not isinstance(tensors, Mapping) or not all(isinstance(each, torch.Tensor) for each in tensors.values()):
        raise TypeError("preprocess_sd must return a dict of tensors")
    parts: dict[str, Tensors] = {}
    for key, tensor in tensors.items():
        parts.setdefault(found[0] if (found := _ENCODER.match(key)) else "", {})[key] = tensor
    faults = []
    for name in sorted(parts):
        settings = _peft_settings(checkpoint, name)
        for form in _forms(model, parts[name]):
            try:
                terms = _match(model, form, settings)
            except ValueError as error:
                faults.append(str(error))
                continue
            if others := [each.rstrip("._") or "the main model" for each in parts if each != name]:
                text = f"{path} also has an adapter for {', '.join(others)}. Load it into that model too."
                warnings.warn(text, RuntimeWarning, stacklevel=3)
            return terms
    raise ValueError(faults[0] if faults else "it holds no tensor")


def _peft_settings(checkpoint: files.Checkpoint, part: str) -> dict[str, Any]:
    """PEFT keeps alpha beside the file, and diffusers in its metadata."""
    if text := checkpoint.metadata.get("lora_adapter_metadata"):
        pairs = ((key.partition("."), value) for key, value in json.loads(text).items())
        return {
            name: value
            for (owner, _, name), value in pairs
            if f"{owner}." == part or not (part or _ENCODER.match(f"{owner}."))
        }
    beside = checkpoint.files[0].with_name("adapter_config.json")
    return building.read_config(beside) if checkpoint.files[0].stem == "adapter_model" and beside.exists() else {}


def _forms(model: Any, tensors: Tensors) -> Iterator[Tensors]:
    """Yields the tensors, and then what diffusers makes of those that were trained on a model's original layout."""
    yield tensors
    if not derives_from(model, "diffusers", "ModelMixin"):
        return
    from diffusers import loaders

    kind = next(each.__name__ for each in type(model).__mro__ if each.__module__.startswith("diffusers."))
    families = [name.removesuffix("LoraLoaderMixin") for name in dir(loaders) if name.endswith("LoraLoaderMixin")]
    family = max((each for each in families if each and kind.startswith(each)), key=len, default=None)
    options = {}
    if kind == "UNet2DConditionModel":
        family, options = "StableDiffusionXL", {"unet_config": model.config}
    if family is None:
        return
    try:
        converted = getattr(loaders, f"{family}LoraLoaderMixin").lora_state_dict(dict(tensors), **options)
    except (LookupError, ValueError, RuntimeError, AttributeError, TypeError):
        return
    if isinstance(converted, tuple):
        alphas = {key: torch.tensor(alpha) for key, alpha in (converted[1] or {}).items()}
        converted = converted[0] | alphas
    if not any("dora_scale" in key for key in tensors):  # diffusers drops those.
        yield _without_processors(converted)


def _without_processors(tensors: Tensors) -> Tensors:
    """diffusers' older names put an attention layer's adapters under its processor."""

    def rename(key: str) -> str:
        key = re.sub(r"\.processor\.to_out_lora\.", ".to_out.0.lora.", key)
        key = re.sub(r"\.processor\.(\w+)_lora\.", r".\1.lora.", key)
        return re.sub(r"(\.lora\.down)?(\.weight)?\.alpha$", ".alpha", key)

    return {rename(key): tensor for key, tensor in tensors.items()}


def _match(model: nn.Module, tensors: Tensors, settings: Mapping[str, Any]) -> dict[nn.Module, Term]:
    modules = {path.replace("_orig_mod.", ""): each for path, each in model.named_modules(remove_duplicate=False)}
    underscored = {path.replace(".", "_"): path for path in modules}
    found: dict[str, Tensors] = {}
    unknown, homeless = [], []
    for key, tensor in tensors.items():
        if not (parsed := _KEY.fullmatch(key)) or parsed["bias"]:
            unknown.append(key)
        elif (
            path := next((underscored[each] for each in _paths(parsed["path"]) if each in underscored), None)
        ) is None:
            homeless.append(parsed["path"])
        else:
            found.setdefault(path, {})[_KINDS.get(parsed["kind"], parsed["kind"])] = tensor
    if unknown:
        raise ValueError(f"it is no plain LoRA: it has {some(unknown)}")
    if homeless:
        raise ValueError(f"the model has no layer {some(list(dict.fromkeys(homeless)))}")
    terms = {modules[path]: _term(path, modules[path], each, settings) for path, each in found.items()}
    return {module: term for module, term in terms.items() if term.tensors}


def _paths(path: str) -> Iterator[str]:
    """Yields the path with underscores, as it is and without each of the usual prefixes."""
    yield path.replace(".", "_")
    prefix = (
        found[0] if (found := _ENCODER.match(path)) else next((each for each in _MAIN if path.startswith(each)), "")
    )
    if prefix:
        yield from _paths(path.removeprefix(prefix))
    elif path.startswith(("text_model.", "text_model_")):  # transformers 5 has dropped this level from CLIP.
        yield from _paths(path[len("text_model.") :])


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
