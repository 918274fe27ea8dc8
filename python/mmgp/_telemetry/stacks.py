"""Reads from a Python stack the line that a user would look at, and what its allocations are for."""

import contextlib
import functools
import os
import re
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mmgp._analysis.moments import Role
from mmgp._telemetry.event_format import clean
from mmgp.native.ledger import Frame

# Paths are compared after `normcase`: on Windows, one folder has many spellings.
_OWN_FOLDER = os.path.normcase(Path(__file__).parents[1]) + os.sep
_DEMO_FOLDER = _OWN_FOLDER + "cli" + os.sep + "demo"
_STANDARD_FOLDER = os.path.normcase(sysconfig.get_path("stdlib")) + os.sep
_PACKAGES = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
# Loaders make a model's weights under the first of these functions, and a module does in the second ones.
_LOAD_WEIGHTS = frozenset(("load_state_dict", "from_pretrained", "set_module_tensor_to_device", "_materialize_copy"))
_MAKE_WEIGHTS = frozenset(("__init__", "_apply", "reset_parameters"))
_MAKE_BUCKETS = frozenset(("_ddp_init_helper", "_pre_forward"))
_MAKE_STATE = frozenset(("_init_group", "init_state", "_process_value_according_to_param_policy"))


class Stack(NamedTuple):
    line: str
    caller: str = ""
    texts: tuple[str, ...] = ()
    frames: Sequence[Frame] = ()
    role: Role | None = None  # This is set if the code alone tells the role.

    def makes_weights_in(self, index: int) -> bool:
        """Says whether the module in this frame is being built or moved."""
        return index < len(self.frames) and self.frames[index][1] in _MAKE_WEIGHTS

    def copies_in(self, index: int) -> bool:
        """Says whether the module in this frame is not running, but being copied."""
        return index < len(self.frames) and self.frames[index][0].endswith(("/copy.py", "\\copy.py"))


def read(frames: Sequence[Frame]) -> Stack:
    if not frames:
        return Stack("no Python code: backward(), or a native thread")
    seen = [_frame(*frame) for frame in frames]
    return Stack(
        line=min(seen, key=lambda frame: frame.is_framework).text,
        caller=next((frame.text for frame in seen if not frame.is_framework and not frame.is_installed), ""),
        texts=tuple(frame.text for frame in seen),
        frames=frames,
        role=_role_in(frames, seen),
    )


def _role_in(frames: Sequence[Frame], seen: Sequence["_Frame"]) -> Role | None:
    is_optimizers_own = True  # An optimizer's step may run a closure, whose allocations are not the optimizer's.
    for (file, function, _), frame in zip(frames, seen, strict=True):
        path = file.replace("\\", "/")
        is_in_optimizer = "/optim/" in path
        is_optimizers_own &= is_in_optimizer or frame.is_framework
        if function in ("forward", "backward"):
            return None
        if is_in_optimizer and is_optimizers_own and (function in _MAKE_STATE or function == "step"):
            return "optimizer_step" if function == "step" else "optimizer"
        if function in _MAKE_BUCKETS and path.endswith("parallel/distributed.py"):
            return "gradients"
        if function in _LOAD_WEIGHTS or path.endswith("mmgp/offload/gpu.py"):
            return "weights"
    return None


class _Frame(NamedTuple):
    text: str
    is_framework: bool
    is_installed: bool


@functools.lru_cache(maxsize=1 << 14)
def _frame(file: str, function: str, line: int) -> _Frame:
    return _Frame(clean(f"{_short(file)}:{line} in {function}"), _is_framework(file), bool(_PACKAGES.match(file)))


def _is_framework(file: str) -> bool:
    file = os.path.normcase(file)
    torch_file = os.path.normcase(getattr(sys.modules.get("torch"), "__file__", None) or _OWN_FOLDER)
    torch_folder = os.path.dirname(torch_file) + os.sep
    is_standard = file.startswith((_STANDARD_FOLDER, "<frozen")) and not _PACKAGES.match(file)
    return is_standard or (file.startswith((torch_folder, _OWN_FOLDER)) and not file.startswith(_DEMO_FOLDER))


def _short(file: str) -> str:
    """Shortens a file's path. A notebook's cell gets its number, which only IPython knows."""
    with contextlib.suppress(KeyError, AttributeError, TypeError):
        return " ".join(sys.modules["IPython"].get_ipython().compile.format_code_name(file))
    short = _PACKAGES.sub("", file)
    with contextlib.suppress(OSError):  # The working directory may have been deleted.
        here = os.getcwd() + os.sep
        if os.path.normcase(short[: len(here)]) == os.path.normcase(here):
            return short[len(here) :]
    return short
