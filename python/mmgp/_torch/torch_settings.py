"""PyTorch's own allocator settings."""

import os
import re
import sys

from mmgp.errors import UnavailableError

VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # PyTorch reads the first that is set.


def enable_expandable_segments() -> None:
    """Turns on expandable segments and keeps the user's other settings. Child processes inherit the result."""
    import torch

    if sys.platform != "linux":
        raise UnavailableError("PyTorch has expandable segments on Linux only.")
    if (name := torch.cuda.get_allocator_backend()) != "native":
        raise RuntimeError(f"Expandable segments need PyTorch's native allocator, but its settings chose {name}.")
    # A value may be a [list, of, pairs].
    entries = [entry.strip() for entry in re.split(r",(?![^\[]*\])", _in_force())]
    kept = [entry for entry in entries if entry and entry.split(":")[0].strip() != "expandable_segments"]
    settings = ",".join([*kept, "expandable_segments:True"])
    _apply(settings)
    os.environ[_variable()] = settings


def parse_now() -> None:
    """Makes PyTorch parse its settings before the swap, because a `backend:` setting must name the current allocator.

    PyTorch reads the environment once, so a setting that the application adds later is then never parsed.
    """
    _apply(_in_force())


def _variable() -> str:
    return next((each for each in VARIABLES if each in os.environ), VARIABLES[0])


def _in_force() -> str:
    import torch

    return getattr(torch._C, "_accelerator_getAllocatorSettings", str)() or os.environ.get(_variable(), "")


def _apply(settings: str) -> None:
    import torch

    apply = getattr(torch._C, "_accelerator_setAllocatorSettings", None) or torch.cuda.memory._set_allocator_settings
    apply(settings)
