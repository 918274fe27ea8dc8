"""Fills a model from safetensors files."""

import contextlib
import copy
import re
import threading
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from mmgp import pinned, wrappers
from mmgp._telemetry import holdings
from mmgp.errors import RamShortError
from mmgp.offload.loading import convert, shards
from mmgp.offload.progress import progress

if TYPE_CHECKING:
    from torch import Tensor, dtype, nn

_NAMES_SHOWN = 5
_OWNER = "checkpoint"


def load_model_data(
    model: "nn.Module",
    file_path: shards.Paths,
    *,
    writable_tensors: bool = True,
    default_dtype: "dtype | None" = None,
    preprocess_sd: Callable[[dict[str, "Tensor"]], Mapping[str, "Tensor"]] | None = None,
    ignore_unused_weights: bool = False,
    ignore_missing_keys: bool = False,
    pinToMemory: bool = False,
) -> None:
    """Fills a model, on the meta device or not, from one safetensors file, a list of them, or a sharded index.

    Weights keep the file's dtypes, unless `default_dtype` is given. With `writable_tensors=False` they are the mapped
    file itself. If it raises, the model is as it was.
    """
    import torch

    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a module, not a {type(model).__name__}")
    convert.check_dtype("default_dtype", default_dtype)
    targets = _targets(model)
    with torch.inference_mode(False), torch.no_grad():
        stored: Mapping[str, Tensor]
        stored, files = shards.read(file_path)
        if preprocess_sd is not None:
            stored = preprocess_sd(dict(stored))
            if not isinstance(stored, Mapping) or not all(isinstance(each, torch.Tensor) for each in stored.values()):
                raise TypeError("preprocess_sd must return a dict of tensors")
        stored = _with_the_models_prefix(model, stored, targets)
        ties = _ties(model, targets, stored)
        if faults := _faults(model, targets, stored, ties, ignore_unused_weights, ignore_missing_keys):
            raise ValueError(f"{shards.describe(file_path)} does not fit this {type(model).__name__}. {faults}")

        locked, values = convert.locked(model), []
        sources = [(names, stored[name]) for names in ties if (name := next(filter(stored.__contains__, names), None))]
        with progress("Loading", sum(source.nbytes for _, source in sources)) as bar:
            for names, source in sources:
                old = targets[names[0]]
                converts = default_dtype and source.is_floating_point() and source.element_size() > 1
                kind = default_dtype if converts and id(old) not in locked else source.dtype
                pinToMemory = pinToMemory and (old.is_cpu or old.is_meta)
                value = _pinned(source.to(kind)) if pinToMemory else None
                pinToMemory = value is not None
                if value is None:
                    value = source.to("cpu" if old.is_meta else old.device, kind, copy=writable_tensors)
                values.append((names, value))
                bar.update(source.nbytes)
        computed = _computed_buffers(model, targets)
        for names, value in [*values, *(([name], value) for name, value in computed.items())]:
            _put(model, names, value)
    holdings.note_files(model, files)


def _targets(model: "nn.Module") -> dict[str, "Tensor"]:
    """Returns the model's tensors that a checkpoint should hold, by name."""
    import torch

    targets: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    for name, buffer in model.named_buffers(remove_duplicate=False):
        path, _, key = name.rpartition(".")
        if key not in model.get_submodule(path)._non_persistent_buffers_set:
            targets[name] = buffer
    for name, tensor in targets.items():
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or wrappers.is_wrapper(tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}. Load a model before it is offloaded or quantized.")
    return targets


def _with_the_models_prefix(
    model: object, stored: Mapping[str, "Tensor"], targets: Collection[str]
) -> Mapping[str, "Tensor"]:
    """Adds or removes `base_model_prefix`, so that a transformers model and its base read each other's files."""
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    forms = [
        stored,
        {prefix + name if prefix + name in targets else name: each for name, each in stored.items()},
        {name.removeprefix(prefix): each for name, each in stored.items()},
    ]
    return max((form for form in forms if len(form) == len(stored)), key=lambda form: len(form.keys() & set(targets)))


def _ties(model: object, targets: Mapping[str, "Tensor"], stored: Collection[str]) -> list[list[str]]:
    """Returns a list of names for each tensor.

    Building a model on the meta device can undo a tie, so the ties that transformers declares count too.
    """
    declared = getattr(model, "all_tied_weights_keys", None) or {}
    groups: dict[int, list[str]] = {}
    for name, tensor in targets.items():
        twin = targets.get(declared.get(name, name), tensor)
        groups.setdefault(id(twin if tensor.is_meta and name not in stored else tensor), []).append(name)
    return list(groups.values())


def _faults(
    model: object,
    targets: Mapping[str, "Tensor"],
    stored: Mapping[str, "Tensor"],
    ties: Iterable[list[str]],
    ignores_unused: bool,
    ignores_missing: bool,
) -> str:
    """Describes all that keeps the checkpoint from fitting the model. The text is empty if it fits."""
    missing, differing = [], []
    for names in ties:
        present = [name for name in names if name in stored]
        missing += [] if present or ignores_missing else names[:1]
        differing += [f"{present[0]} and {name}" for name in present[1:] if not _same(stored[name], stored[present[0]])]
    obsolete = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    unused = [name for name in stored if name not in targets and not any(re.search(each, name) for each in obsolete)]
    pairs = [(name, stored[name], target) for name, target in targets.items() if name in stored]
    faults = {
        "It lacks": missing,
        "The model has no use for": [] if ignores_unused else unused,
        "The shape differs for": [
            f"{name} ({list(new.shape)}, and {list(old.shape)} in the model)"
            for name, new, old in pairs
            if new.shape != old.shape
        ],
        "The kind of number differs for": [
            f"{name} ({new.dtype}, and {old.dtype} in the model)"
            for name, new, old in pairs
            if old.requires_grad and not (new.is_floating_point() or new.is_complex())
        ],
        "It has different values for the tied": differing,
    }
    return " ".join(f"{text} {_some(names)}." for text, names in faults.items() if names)


def _same(first: "Tensor", second: "Tensor") -> bool:
    import torch

    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return torch.equal(first.reshape(-1).view(torch.uint8), second.reshape(-1).view(torch.uint8))


def _some(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _pinned(tensor: "Tensor") -> "Tensor | None":
    try:
        return pinned.pin(tensor, owner=_OWNER)
    except RamShortError as error:
        warnings.warn(f"The rest of the model is not pinned: {error}", RuntimeWarning, stacklevel=3)
        return None


def _computed_buffers(model: Any, stored: Collection[str]) -> dict[str, "Tensor"]:
    """Returns values for the meta buffers that a constructor computes, and that no checkpoint holds.

    They come from building the model again from its `config`. A warning names any that cannot be had in that way.
    """
    import torch

    names = [name for name, each in model.named_buffers(remove_duplicate=False) if each.is_meta and name not in stored]
    found: dict[str, Tensor] = {}
    if names and hasattr(model, "config"):
        build = getattr(type(model), "from_config", type(model))
        with (
            torch.nn.modules.module.register_module_parameter_registration_hook(_to_meta_in(threading.get_ident())),
            torch.random.fork_rng(devices=[]),
            torch.device("cpu"),
            contextlib.suppress(TypeError, AttributeError),  # The model's `config` may not be a constructor's argument.
        ):
            found = dict(build(copy.deepcopy(model.config)).named_buffers(remove_duplicate=False))
    found = {name: found[name] for name in names if name in found and not found[name].is_meta}
    if left := [name for name in names if name not in found]:
        text = f"No checkpoint holds {_some(left)}, which stay on the meta device. Build only the parameters there."
        warnings.warn(text, RuntimeWarning, stacklevel=3)
    return {name: value.to(model.get_buffer(name).dtype) for name, value in found.items()}


def _to_meta_in(thread: int) -> Callable[..., Any]:
    import torch

    def hook(module: object, name: str, weight: "Tensor") -> "Tensor | None":
        if threading.get_ident() != thread or weight.is_meta:
            return None
        return torch.nn.Parameter(weight.to("meta"), weight.requires_grad)

    return hook


def _put(model: "nn.Module", names: list[str], value: "Tensor") -> None:
    """Gives the named tensors their value. A tensor that was not on the meta device stays the same object."""
    import torch

    places = [(model.get_submodule(path), key) for path, _, key in (name.rpartition(".") for name in names)]
    old = getattr(*places[0])
    if not old.is_meta and not old.is_inference():
        old.grad, old.data = None, value
        value = old
    else:
        value = torch.nn.Parameter(value, old.requires_grad) if isinstance(old, torch.nn.Parameter) else value
        vars(value).update(vars(old))
    for module, key in places:
        setattr(module, key, value)
