"""Loads, activates and unloads a model's adapters."""

import math
import numbers
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import nn

from mmgp import pinned
from mmgp.offload.execution import attachment
from mmgp.offload.loading import files
from mmgp.offload.lora import layers, matching

Multipliers: TypeAlias = float | Sequence[float | Sequence[float]] | None

_MULTIPLIERS = "_mmgp_multipliers"
_STEP = "_mmgp_lora_step"


def load_loras_into_model(
    model: nn.Module,
    lora_path: files.Paths,
    lora_multi: Multipliers = None,
    activate_all_loras: bool = True,
    check_only: bool = False,
    preprocess_sd: files.Process | None = None,
    pinnedLora: bool = False,
) -> list[Any]:
    """Replaces the model's adapters with those of these files, and returns the paths that fit.

    Each is named by its place in the list. One that does not fit is left out whole, with a warning, and
    `model._loras_errors` has its path and the reason.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a module, not a {type(model).__name__}")
    given: list[Any] = list(lora_path) if isinstance(lora_path, list | tuple) else [lora_path]
    steps = _steps(lora_multi, len(given))
    found, errors = {}, []
    with torch.inference_mode(False), torch.no_grad():
        for number, path in enumerate(files.listed(given) if given else []):
            try:
                found[number] = matching.read(model, path, preprocess_sd)
            except (ValueError, OSError) as error:
                errors.append((given[number], str(error)))
                warnings.warn(f"The LoRA {path} is left out: {error}", RuntimeWarning, stacklevel=2)
        vars(model)["_loras_errors"] = errors
        if not check_only:
            terms = {
                str(number): {module: _copied(module, term, pinnedLora) for module, term in each.items()}
                for number, each in found.items()
            }
            attachment.change(model, lambda: _replace(model, terms))
            if activate_all_loras:
                activate_loras(model, list(terms), [steps[number] for number in found])
    return [given[number] for number in found]


def activate_loras(model: nn.Module, lora_nos: Iterable[str | int], lora_multi: Multipliers = None) -> None:
    """Applies these adapters and no others. A multiplier is a number, or a list with one for each step."""
    names = [str(each) for each in ([lora_nos] if isinstance(lora_nos, str | int) else lora_nos)]
    steps = dict(zip(names, _steps(lora_multi, len(names)), strict=True))
    multipliers = _multipliers(model)
    if unknown := [name for name in names if name not in multipliers]:
        raise ValueError(
            f"there is no adapter {unknown[0]!r}. The model has {', '.join(map(repr, multipliers)) or 'none'}."
        )
    for name, multiplier in multipliers.items():
        multiplier.is_active, multiplier.steps = name in steps, steps.get(name, [1.0])
    set_step_no_for_lora(model, vars(model).get(_STEP, 0))


def set_step_no_for_lora(model: nn.Module, step_no: int) -> None:
    """Picks each adapter's multiplier for this step. The last of a list also holds for all later steps."""
    if not isinstance(step_no, numbers.Integral) or step_no < 0:
        raise ValueError(f"step_no must be a count, not {step_no!r}")
    vars(model)[_STEP] = step_no
    for multiplier in _multipliers(model).values():
        multiplier.value.fill_(multiplier.steps[min(step_no, len(multiplier.steps) - 1)])


def unload_loras_from_model(model: nn.Module) -> None:
    if _multipliers(model):
        attachment.change(model, lambda: _replace(model, {}))


def _multipliers(model: nn.Module) -> dict[str, layers.Multiplier]:
    found: dict[str, layers.Multiplier] = getattr(model, _MULTIPLIERS, {})
    return found


def _replace(model: nn.Module, adapters: Mapping[str, Mapping[nn.Module, matching.Term]]) -> None:
    for module in model.modules():
        layers.clear(module)
    multipliers = {name: layers.Multiplier(name) for name in adapters}
    vars(model).update({_MULTIPLIERS: multipliers, _STEP: 0})
    for name, terms in adapters.items():
        for module, term in terms.items():
            layers.add(module, multipliers[name], term.tensors, term.scale)


def _copied(module: nn.Module, term: matching.Term, pins: bool) -> matching.Term:
    """Returns the term with tensors of its own, where the layer's are, and in the dtype in which it computes."""
    own = list(module.parameters(recurse=False))
    floats = (each.dtype for each in own if each.is_floating_point() and each.element_size() > 1)
    dtype = getattr(module, "compute_dtype", None) or next(floats, None)
    device = "cpu" if not own or own[0].is_meta or attachment.is_attached(module) else own[0].device

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        values = tensor.to(device, dtype or tensor.dtype, copy=True, memory_format=torch.contiguous_format)
        return pinned.pin(values, owner="lora") if pins and values.is_cpu and torch.cuda.is_available() else values

    return matching.Term({kind: copy(tensor) for kind, tensor in term.tensors.items()}, term.scale)


def _steps(given: Any, count: int) -> list[list[float]]:
    """Returns a list of multipliers for each of `count` adapters. Those that are not given are 1."""
    each_adapter = [given] * count if isinstance(given, numbers.Real) else [] if given is None else given
    if not isinstance(each_adapter, list | tuple) or len(each_adapter) > count:
        raise ValueError(
            f"lora_multi must be a number, or a list with one entry for each of {count} adapters, not {given!r}"
        )
    steps = [list(each) if isinstance(each, list | tuple) else [each] for each in each_adapter]
    if not all(each and all(isinstance(one, numbers.Real) and math.isfinite(one) for one in each) for each in steps):
        raise ValueError(f"each entry of lora_multi must be a number or a list of numbers, and it is {given!r}")
    return [[float(one) for one in each] for each in steps] + [[1.0]] * (count - len(steps))
