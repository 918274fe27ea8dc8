"""Compares a checkpoint's tensors with a model's."""

import re
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from mmgp import wrappers
from mmgp.offload.loading import stored
from mmgp.offload.packed.base import WithOwnProduct
from mmgp.offload.packed.fp8 import is_fp8
from mmgp.offload.packed.quanto import ACTIVATION_SCALES, QuantoWeight
from mmgp.offload.weights.formats.base import derives_from

_NAMES_SHOWN = 5


class Fit:
    """`targets` has the model's tensors that a checkpoint should hold, by name."""

    def __init__(self, model: nn.Module) -> None:
        self._model: Any = model
        self.targets: dict[str, torch.Tensor] = dict(model.named_parameters(remove_duplicate=False))
        for name, buffer in model.named_buffers(remove_duplicate=False):
            path, _, key = name.rpartition(".")
            module = model.get_submodule(path)
            is_quantos = key in ACTIVATION_SCALES and derives_from(module, "optimum.quanto")
            if key not in module._non_persistent_buffers_set and not (is_quantos and module.activation_qtype is None):
                self.targets[name] = buffer
        for name, tensor in self.targets.items():
            if type(tensor) not in (torch.Tensor, nn.Parameter) or wrappers.is_wrapper(tensor):
                raise TypeError(
                    f"{name} is a {type(tensor).__name__}. Load a model before it is offloaded or quantized."
                )

    def ties(self, tensors: Mapping[str, torch.Tensor]) -> list[list[str]]:
        """Returns a list of names for each tensor. It reads values, as transformers unties what a file has apart."""
        unties = derives_from(self._model, "transformers", "PreTrainedModel")
        ties = []
        for names in self._ties_by_name(tensors):
            present = [name for name in names if name in tensors]
            ties += _split(
                names, [name for name in present[1:] if unties and not _same(tensors[name], tensors[present[0]])]
            )
        return ties

    def _ties_by_name(self, tensors: Mapping[str, torch.Tensor]) -> list[list[str]]:
        """Building a model on the meta device can undo a tie, so the ties that transformers declares count too.

        Quantizing undoes one for good.
        """
        declared = getattr(self._model, "all_tied_weights_keys", None) or {}
        groups: dict[object, list[str]] = {}
        for name, tensor in self.targets.items():
            twin = self.targets.get(declared.get(name, name), tensor)
            groups.setdefault(id(twin if tensor.is_meta and name not in tensors else tensor), []).append(name)
        ties = []
        for names in groups.values():
            present = [name for name in names if name in tensors]
            ties += _split(names, [name for name in present if wrappers.is_wrapper(tensors[name]) and len(present) > 1])
        return ties

    def takes_fp8(self) -> bool:
        """Returns whether the model has fp8 weights already, or layers that keep a scale beside their weight."""
        places = [name.rpartition(".") for name in self.targets]
        scaled = {f"{path}{dot}weight" for path, dot, leaf in places if "scale" in leaf}
        return any(is_fp8(each) or (name in scaled and each.dim() > 1) for name, each in self.targets.items())

    def lacks(self, tensors: Mapping[str, torch.Tensor]) -> int:
        """Counts the model's tensors that these cannot fill. One that is absent counts twice."""
        return 2 * len(self._missing(tensors)) + len(self._misshapen(tensors))

    def faults(self, tensors: Mapping[str, torch.Tensor], ignores_unused: bool, ignores_missing: bool) -> str:
        """Describes all that keeps the checkpoint from fitting the model. The text is empty if it fits."""
        weights = [name for name, each in self.targets.items() if isinstance(each, nn.Parameter)] or self.targets
        if self.targets and not any(name in tensors for name in weights):
            return (
                f"None of its keys match. It has {some(list(tensors)) or 'none'}, and the model {some(list(weights))}."
            )
        present = [[name for name in names if name in tensors] for names in self.ties(tensors)]
        unused = self._unused(tensors)
        accepted = set(self.other_parts(tensors))
        faults = {
            "It lacks": [] if ignores_missing else self._missing(tensors),
            "The model has no use for": [] if ignores_unused else [name for name in unused if name not in accepted],
            "The shape differs for": [
                f"{name} ({list(tensors[name].shape)}, and {list(self.targets[name].shape)} in the model)"
                for name in self._misshapen(tensors)
            ],
            "The kind of number differs for": [
                f"{name} ({new.dtype}, and {old.dtype} in the model)"
                for name, old in self.targets.items()
                if (new := tensors.get(name)) is not None
                and (old.requires_grad or (isinstance(old, nn.Parameter) and old.is_floating_point()))
                and not (new.is_floating_point() or new.is_complex())
            ],
            "It has different values for the tied": [
                f"{names[0]} and {name}"
                for names in present
                for name in names[1:]
                if not _same(tensors[name], tensors[names[0]])
            ],
        }
        return " ".join(f"{text} {some(names)}." for text, names in faults.items() if names)

    def other_parts(self, tensors: Mapping[str, torch.Tensor]) -> list[str]:
        """Returns the tensors of whole parts that a transformers model does without, such as another task's head."""
        if not derives_from(self._model, "transformers", "PreTrainedModel"):
            return []
        tops = {".".join(name.split(".")[:depth]) for name in self.targets for depth in (1, 2, 3)}
        base = f"{self._model.base_model_prefix}."

        def is_other(name: str) -> bool:
            is_in_base = name.startswith(base) and self._model.base_model is not self._model
            path = name.removeprefix(base).split(".")[:-1]
            if is_in_base or self._model.base_model is self._model:
                return bool(path) and (base if is_in_base else "") + path[0] not in tops
            # Heads may share a parent, as BERT's do.
            return bool(path) and not path[:2][-1].isdecimal() and ".".join(path[:2]) not in tops

        unused = self._unused(tensors)
        # The whole of which this model is a part may have tensors of its own, as CLIP has.
        return [name for name in unused if is_other(name) or "." not in name] if any(map(is_other, unused)) else []

    def _missing(self, tensors: Mapping[str, torch.Tensor]) -> list[str]:
        missing = [names[0] for names in self._ties_by_name(tensors) if not any(name in tensors for name in names)]
        optional = getattr(self._model, "_keys_to_ignore_on_load_missing", None) or ()
        return [name for name in missing if not any(re.search(each, name) for each in optional)]

    def _misshapen(self, tensors: Mapping[str, torch.Tensor]) -> list[str]:
        def fits(name: str, new: torch.Tensor, shape: torch.Size) -> bool:
            if isinstance(new, QuantoWeight):
                return new.fits(shape)
            return new.shape == (shape[::-1] if needs_a_linear_layer(self._model, name, new) else shape)

        return [
            name for name, old in self.targets.items() if name in tensors and not fits(name, tensors[name], old.shape)
        ]

    def _unused(self, tensors: Mapping[str, torch.Tensor]) -> list[str]:
        buffers = dict(self._model.named_buffers(remove_duplicate=False))
        obsolete = getattr(self._model, "_keys_to_ignore_on_load_unexpected", None) or ()
        unused = [name for name in tensors if name not in self.targets and name not in buffers]
        report = types.SimpleNamespace(missing_keys=set(), unexpected_keys=set(unused))
        if derives_from(self._model, "transformers") and hasattr(self._model, "all_tied_weights_keys"):
            self._model._adjust_missing_and_unexpected_keys(report)
        return [
            name
            for name in unused
            if name in report.unexpected_keys and not any(re.search(each, name) for each in obsolete)
        ]


def needs_a_linear_layer(model: nn.Module, name: str, weight: torch.Tensor) -> bool:
    """bitsandbytes quantizes GPT-2's `Conv1D` as a linear layer, whose weight is the transpose."""
    return (
        isinstance(weight, WithOwnProduct) and type(model.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D"
    )


def some(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _split(names: list[str], apart: list[str]) -> list[list[str]]:
    """Returns the names that stay tied, if any do, and then each of the others alone."""
    tied = [name for name in names if name not in apart]
    return ([tied] if tied else []) + [[name] for name in apart]


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return torch.equal(*(stored.view(each).reshape(-1).view(torch.uint8) for each in (first, second)))
