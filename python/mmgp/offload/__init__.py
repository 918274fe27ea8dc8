"""Runs models that are larger than the VRAM. Their weights stay in RAM, and cross the bus as they are needed."""

import importlib
from typing import TYPE_CHECKING, Any

from mmgp.offload import migration
from mmgp.offload.options import profile_type

if TYPE_CHECKING:
    from mmgp.offload.loading.building import fast_load_transformers_model
    from mmgp.offload.loading.checkpoint import load_model_data
    from mmgp.offload.loading.saving import save_model
    from mmgp.offload.lora.adapters import (
        activate_loras,
        load_loras_into_model,
        set_step_no_for_lora,
        unload_loras_from_model,
    )
    from mmgp.offload.manager import Manager

__all__ = [
    "activate_loras",
    "all",
    "fast_load_transformers_model",
    "load_loras_into_model",
    "load_model_data",
    "profile",
    "profile_type",
    "save_model",
    "set_step_no_for_lora",
    "unload_loras_from_model",
]

# These modules import torch, so they are imported only when one of their names is used.
_HOMES = {
    "fast_load_transformers_model": "loading.building",
    "load_model_data": "loading.checkpoint",
    "save_model": "loading.saving",
    "activate_loras": "lora.adapters",
    "load_loras_into_model": "lora.adapters",
    "set_step_no_for_lora": "lora.adapters",
    "unload_loras_from_model": "lora.adapters",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(
        migration.explain(name) if name in migration.ABSENT else f"{__name__} has no attribute {name!r}"
    )


def profile(
    pipe: Any, profile_no: int = profile_type.VerylowRAM_LowVRAM, verboseLevel: int = 1, **overrides: Any
) -> "Manager":
    """Offloads a pipeline, a dict of models or one model, which is then used as if it were on the GPU.

    `profile_no` says what is pinned and whether a model comes whole. Any option overrides it.
    """
    from mmgp.offload.manager import Manager

    return Manager(pipe, profile_no, {"verboseLevel": verboseLevel, **overrides})


def all(pipe: Any, **options: Any) -> "Manager":
    """Offloads as `profile` does, but by default pins nothing and loads one whole model at a time."""
    from mmgp.offload.manager import Manager

    return Manager(pipe, None, options)
