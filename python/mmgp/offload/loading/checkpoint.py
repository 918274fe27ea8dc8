"""Fills a model from a checkpoint."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.weight_norm import WeightNorm

from mmgp._telemetry import holdings
from mmgp.offload.loading import convert, empty, files, folding, gguf_file, keys
from mmgp.offload.loading.fit import Fit, some
from mmgp.offload.loading.values import Values
from mmgp.offload.packed.fp8 import SCALES
from mmgp.offload.packed.quanto import ACTIVATION_SCALES
from mmgp.offload.progress import progress
from mmgp.offload.weights.formats.base import derives_from


def load_model_data(
    model: nn.Module,
    file_path: files.Paths,
    *,
    writable_tensors: bool = True,
    default_dtype: torch.dtype | None = None,
    preprocess_sd: files.Process | None = None,
    ignore_unused_weights: bool = False,
    ignore_missing_keys: bool = False,
    pinToMemory: bool = False,
    modelPrefix: str | None = None,
    postprocess_sd: files.Process | None = None,
    do_quantize: bool = False,
    quantizationType: Any = "qint8",
    verboseLevel: int = 1,
) -> None:
    """Fills a model, on the meta device or not, from a file, a list of files, a sharded index or a model's folder.

    Weights keep the file's dtypes, unless `default_dtype` is given, and quantized ones stay packed. With
    `writable_tensors=False` they are the mapped file itself. If it raises, the model is as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a module, not a {type(model).__name__}")
    convert.check_dtype("default_dtype", default_dtype)
    qtype = convert.quantization_type(quantizationType, bits=(8, 4, 2)) if do_quantize else None
    fit = Fit(model)
    if qtype:
        convert.warn_if_little_is_quantized(model)
    with torch.inference_mode(False), torch.no_grad():
        checkpoint = files.read(file_path, lazily=writable_tensors and preprocess_sd is None and postprocess_sd is None)
        is_gguf = gguf_file.ARCHITECTURE in checkpoint.metadata
        try:
            checkpoint.tensors = files.processed("preprocess_sd", preprocess_sd, checkpoint.tensors)
            tensors = files.processed(
                "postprocess_sd", postprocess_sd, _converted(model, fit, checkpoint, modelPrefix, default_dtype)
            )
            if faults := fit.faults(tensors, ignore_unused_weights, ignore_missing_keys):
                raise _Misfit(faults)
        except _Misfit as error:
            raise ValueError(f"{files.describe(file_path)} does not fit this {type(model).__name__}. {error}") from None
        if (left_out := fit.other_parts(tensors)) and not ignore_unused_weights:
            warnings.warn(f"This {type(model).__name__} has no use for {some(left_out)}.", RuntimeWarning, stacklevel=2)

        # A GGUF file's dtypes say how tensors are stored, and not how the model computes.
        values = Values(model, fit.targets, default_dtype, is_gguf, writable_tensors, pinToMemory, qtype)
        ties = {name: names for names in fit.ties(tensors) if (name := next(filter(tensors.__contains__, names), ""))}
        in_files_order = [name for name in tensors if name in ties]
        with progress("Loading", sum(tensors[name].nbytes for name in ties), verboseLevel > 0) as bar:
            for name in in_files_order:
                bar.update(tensors[name].nbytes)
                values.add(ties[name], tensors.pop(name))
        replaced = {f"{path}.{name}" for path in values.modules for name in ACTIVATION_SCALES}
        filled = {*(name for names in ties.values() for name in names), *replaced}
        computed = empty.computed_buffers(model, filled | (set(fit.targets) if ignore_missing_keys else set()))
        computed |= empty.initialized_parameters(model, filled)
        values.put(computed)
        _derive_weights(model)
    holdings.note_files(model, [path.name for path in checkpoint.files])


class _Misfit(Exception):
    pass


def _converted(
    model: nn.Module, fit: Fit, checkpoint: files.Checkpoint, prefix: str | None, dtype: torch.dtype | None
) -> dict[str, Tensor]:
    """Takes the checkpoint's tensors, and returns them under the model's names."""
    own = {name.rpartition(".")[2] for name in fit.targets}
    floats = (each.dtype for each in fit.targets.values() if each.is_floating_point() and each.element_size() > 1)
    try:
        tensors = folding.fold(
            checkpoint.tensors, checkpoint.metadata, own, dtype, next(floats, torch.float32), fit.takes_fp8()
        )
        checkpoint.tensors = {}
        if prefix and not (tensors := keys.under(prefix, tensors)):
            raise ValueError(f"it has no key under the modelPrefix {prefix}")
        # This comes first, because a library's conversion may drop the keys that it does not know.
        if scales := [
            name for name in tensors if (leaf := name.rpartition(".")[2]).startswith(SCALES) and leaf not in own
        ]:
            raise ValueError(f"it is quantized in a way that mmgp does not know, with the scale {some(scales)}")
        architecture = checkpoint.metadata.get(gguf_file.ARCHITECTURE)
        if architecture and derives_from(model, "transformers") and any("blk." in name for name in tensors):
            tensors = gguf_file.for_transformers(model, tensors, architecture)
        return keys.convert(model, tensors, fit.targets, fit.lacks, prefix)
    except ValueError as error:
        text = str(error).rstrip(".")
        raise _Misfit(f"{text[:1].upper()}{text[1:]}.") from None


def _derive_weights(model: nn.Module) -> None:
    """The old `weight_norm` keeps its product as a plain attribute, which no checkpoint fills."""
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, WeightNorm):
                hook(module, None)
