"""Runs models that are larger than the VRAM. Their weights stay in RAM, and cross the bus as they are needed."""

from typing import TYPE_CHECKING, Any

from mmgp.offload.loading.checkpoint import load_model_data
from mmgp.offload.options import profile_type

if TYPE_CHECKING:
    from mmgp.offload.manager import Manager

__all__ = ["all", "load_model_data", "profile", "profile_type"]


def profile(
    pipe: Any, profile_no: int = profile_type.VerylowRAM_LowVRAM, verboseLevel: int = 1, **overrides: Any
) -> "Manager":
    """Offloads a diffusers pipeline, a dict of models or one model, which is then used as if it were on the GPU.

    `profile_no` says what is pinned and whether a model comes whole. Any option overrides it.
    """
    from mmgp.offload.manager import Manager

    return Manager(pipe, profile_no, {"verboseLevel": verboseLevel, **overrides})


def all(pipe: Any, **options: Any) -> "Manager":
    """Offloads as `profile` does, but by default pins nothing and loads one whole model at a time."""
    from mmgp.offload.manager import Manager

    return Manager(pipe, None, options)
