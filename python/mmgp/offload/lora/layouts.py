"""Gives an adapter that was trained on a model's original layout the names of diffusers' model."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch

from mmgp.offload.loading import keys
from mmgp.offload.lora.names import KEY, without_prefix
from mmgp.offload.weights.formats.base import derives_from

Tensors = dict[str, torch.Tensor]

_MOST_UNDERSCORES = 8
_DROPPED = re.compile(r"dora_scale|\.diff(_.)?$")  # diffusers' converters of adapters may leave these out.


def forms(model: Any, tensors: Tensors) -> Iterator[Tensors]:
    """Yields the tensors, and then each thing that diffusers can make of them."""
    yield tensors
    if derives_from(model, "diffusers", "ModelMixin"):
        yield from _renamed_like_a_checkpoint(model, tensors)
        if not any(map(_DROPPED.search, tensors)):
            yield from _converted(model, tensors)
            yield from _converted(model, {_as_kohya(key): each for key, each in tensors.items()})


def _renamed_like_a_checkpoint(model: Any, tensors: Tensors) -> Iterator[Tensors]:
    """Where layouts differ only in names, the conversion of checkpoints tells each layer's new one."""
    parsed = {key: found for key in tensors if (found := KEY.fullmatch(key))}
    markers = {found["path"]: torch.empty(0) for found in parsed.values()}
    probes = {f"{each}.weight": marker for path, marker in markers.items() for each in _dotted(without_prefix(path))}
    layers = {f"{path}.weight" for path, _ in model.named_modules()}
    for converted in keys.from_original_layout(model, probes):
        paths = {id(marker): name.removesuffix(".weight") for name, marker in converted.items() if name in layers}
        if len(parsed) == len(tensors) and all(id(marker) in paths for marker in markers.values()):
            yield {
                paths[id(markers[found["path"]])] + key[found.end("path") :]: tensors[key]
                for key, found in parsed.items()
            }


def _dotted(path: str) -> Iterator[str]:
    """Yields each path that kohya may have written in this way."""
    words = path.split("_")
    if "." in path or len(words) > _MOST_UNDERSCORES:
        yield path
        return
    for joints in itertools.product("._", repeat=len(words) - 1):
        yield "".join(itertools.chain(*zip(words, [*joints, ""], strict=True)))


def _converted(model: Any, tensors: Tensors) -> Iterator[Tensors]:
    from diffusers import loaders

    kind = next(each.__name__ for each in type(model).__mro__ if each.__module__.startswith("diffusers."))
    families = [name.removesuffix("LoraLoaderMixin") for name in dir(loaders) if name.endswith("LoraLoaderMixin")]
    family, options = max((each for each in families if each and kind.startswith(each)), key=len, default=None), {}
    if kind == "UNet2DConditionModel":
        family, options = "StableDiffusionXL", {"unet_config": model.config}
    if family is None:
        return
    try:
        converted = getattr(loaders, f"{family}LoraLoaderMixin").lora_state_dict(
            _with_alphas_applied(tensors), **options
        )
    except (LookupError, ValueError, RuntimeError, AttributeError, TypeError):
        return
    converted = converted[0] if isinstance(converted, tuple) else converted
    yield {_without_processor(key): each for key, each in converted.items() if not key.endswith("alpha")}


def _with_alphas_applied(tensors: Tensors) -> Tensors:
    """diffusers ignores some layers' alpha. So each is multiplied in, and replaced by the rank."""
    applied = dict(tensors)
    for key, up in tensors.items():
        found = KEY.fullmatch(key)
        if found and found["kind"].endswith(("up", "B")) and (name := f"{found['path']}.alpha") in tensors:
            applied[key] = up.float() * (float(tensors[name]) / up.shape[1])
            applied[name] = torch.tensor(float(up.shape[1]))
    return applied


def _as_kohya(key: str) -> str:
    return re.sub(r"\.lora_([AB])(\.default)?\.", lambda found: ".lora_down." if found[1] == "A" else ".lora_up.", key)


def _without_processor(key: str) -> str:
    """diffusers' older names put an attention layer's adapters under its processor."""
    key = key.replace(".processor.to_out_lora.", ".to_out.0.lora.")
    return re.sub(r"\.processor\.(\w+)_lora\.", r".\1.lora.", key)
