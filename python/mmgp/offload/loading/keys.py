"""Gives a checkpoint's tensors the model's names, by the libraries' own conversions, and finds a prefix."""

import copy
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from mmgp.offload.loading.empty import stand_in
from mmgp.offload.weights.formats.base import derives_from

Tensors = dict[str, torch.Tensor]

_DEEPEST_PREFIX = 4
_LEAST_SHARE_UNDER_A_PREFIX = 0.25  # A file may hold several of the model's tensors as one.


def under(prefix: str, tensors: Mapping[str, torch.Tensor]) -> Tensors:
    """Returns the tensors under a prefix, without it."""
    start = f"{prefix.rstrip('.')}."
    return {name.removeprefix(start): each for name, each in tensors.items() if name.startswith(start)}


def convert(
    model: nn.Module, tensors: Tensors, targets: Collection[str], lacks: Callable[[Tensors], int], prefix: str | None
) -> Tensors:
    """Returns the form of the checkpoint that fits the model best. `lacks` counts the tensors that a form cannot fill.

    `prefix` has been taken off already. Raises ValueError if it fits under more than one prefix.
    """
    best = _best_form(model, tensors, targets, lacks)
    if lacks(best) == 0:
        return best
    if prefix:  # Some of diffusers' conversions look for the prefix themselves.
        whole = {f"{prefix.rstrip('.')}.{name}": each for name, each in tensors.items()}
        best = min(best, _best_form(model, whole, targets, lacks), key=lacks)
    forms = {each: _best_form(model, under(each, tensors), targets, lacks) for each in _prefixes(tensors, len(targets))}
    least = min(map(lacks, forms.values()), default=lacks(best))
    if least >= lacks(best):
        return best
    first, *others = (prefix for prefix, form in forms.items() if lacks(form) == least)
    # A model's own prefix, or one that a library's conversion drops, can be a part of the found one.
    if others := [each for each in others if not each.startswith(first)]:
        raise ValueError(f"it fits under both {first} and {others[0]}. Choose one with modelPrefix")
    return forms[first]


def _prefixes(names: Collection[str], wanted: int) -> list[str]:
    """Returns the prefixes that have enough tensors under them, the shortest first."""
    parts = [name.split(".")[:-1] for name in names]
    counts = Counter(
        ".".join(each[:depth]) + "." for depth in range(1, _DEEPEST_PREFIX + 1) for each in parts if len(each) >= depth
    )
    return [prefix for prefix, count in counts.items() if count >= _LEAST_SHARE_UNDER_A_PREFIX * wanted]


def _best_form(model: Any, tensors: Tensors, targets: Collection[str], lacks: Callable[[Tensors], int]) -> Tensors:
    best = None
    for form in _forms(model, tensors, targets):
        _run_load_hooks(model, form)
        if best is None or lacks(form) < lacks(best):
            best = form
        if lacks(best) == 0:
            break
    assert best is not None
    return best


def _forms(model: Any, tensors: Tensors, targets: Collection[str]) -> Iterator[Tensors]:
    yield dict(tensors)
    if derives_from(model, "transformers", "PreTrainedModel"):
        yield _as_transformers_does(model, tensors, targets)
    elif prefix := getattr(model, "base_model_prefix", None):
        yield {f"{prefix}.{name}" if f"{prefix}.{name}" in targets else name: each for name, each in tensors.items()}
        if len(shorter := {name.removeprefix(f"{prefix}."): each for name, each in tensors.items()}) == len(tensors):
            yield shorter
    if derives_from(model, "diffusers", "ModelMixin"):
        yield model._fix_state_dict_keys_on_load(renamed := dict(tensors)) or renamed
        yield from from_original_layout(model, tensors)


def _as_transformers_does(model: Any, tensors: Tensors, targets: Collection[str]) -> Tensors:
    try:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:  # Before version 5 it only adds or removes the prefix of the base model.
        prefix = f"{model.base_model_prefix}."
        return {
            prefix + name if prefix + name in targets else name.removeprefix(prefix): each
            for name, each in tensors.items()
        }
    rules = get_model_conversion_mapping(model)
    renamings = [each for each in rules if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in rules if isinstance(each, loading.WeightConverter)]
    known = dict.fromkeys(targets, True)
    converted: Tensors = {}
    pending: dict[str, Any] = {}
    for key in sorted(tensors, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if name not in known and (key in known or pattern is not None):
            name, pattern = key, None
        if pattern is None:
            converted[key if name in converted else name] = tensors[key]
        else:
            if name not in pending:
                pending[name] = copy.deepcopy(next(each for each in converters if pattern in each.source_patterns))
            pending[name].add_tensor(name, key, pattern, tensors[key])
    for name, converter in pending.items():
        try:
            results = converter.convert(name, model=model, config=model.config)
        except (RuntimeError, ValueError, KeyError) as error:
            raise ValueError(f"transformers cannot make {name} of its tensors: {error}") from None
        converted |= {key: each[0] if isinstance(each, list) else each for key, each in results.items()}
    return converted


def from_original_layout(model: Any, tensors: Tensors) -> Iterator[Tensors]:
    """Yields what `from_single_file` makes of the tensors, unless they are in another layout than it expects."""
    from diffusers.loaders import single_file_model

    if name := single_file_model._get_single_file_loadable_mapping_class(type(model)):
        function = single_file_model.SINGLE_FILE_LOADABLE_CLASSES[name]["checkpoint_mapping_fn"]
        left = dict(tensors)
        try:
            converted = function(config=dict(model.config), checkpoint=left)
        except (LookupError, ValueError, RuntimeError, AttributeError, TypeError):
            return
        yield _ignored(tensors, left, converted) | {key: each for key, each in converted.items() if each is not None}


def _ignored(tensors: Tensors, left: Tensors, converted: Tensors) -> Tensors:
    """Returns what a conversion that takes its tensors out of the dict has left there, beside those that it took."""
    still_there, used = {id(each) for each in left.values()}, {id(each) for each in converted.values()}
    taken = [name for name, each in tensors.items() if id(each) not in still_there]
    if 2 * len(taken) < len(converted) or not taken:
        return {}
    prefix = ".".join(os.path.commonprefix([name.split(".") for name in taken]))  # noqa: RUF071
    unused = still_there - used
    return {name: each for name, each in tensors.items() if name.startswith(prefix) and id(each) in unused}


def _run_load_hooks(model: nn.Module, tensors: Tensors) -> None:
    """Lets each module rename, add and drop entries as in `load_state_dict`. An empty copy stands in for the module."""
    for path, module in model.named_modules():
        is_special = type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
        if module._load_state_dict_pre_hooks or (is_special and not derives_from(module, "optimum.quanto")):
            settings = {"assign_to_params_buffers": True}
            stand_in(module)._load_from_state_dict(tensors, f"{path}." if path else "", settings, False, [], [], [])
