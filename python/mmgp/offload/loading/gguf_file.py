"""Reads a GGUF file, and gives a transformers model the tensors that llama.cpp has renamed and rearranged."""

from pathlib import Path
from typing import Any

import torch

from mmgp.offload.packed.base import library
from mmgp.offload.packed.gguf import GgufWeight, unpackers

ARCHITECTURE = "general.architecture"
_TRUE_SHAPE = "comfy.gguf.orig_shape."  # GGUF cannot hold every shape, so converters reshape some tensors.
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
_INTEGERS = ("I8", "I16", "I32", "I64")


def read(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Returns the tensors, as private mappings of the file, and the metadata that is text."""
    gguf = library("gguf", "gguf")
    try:
        reader = gguf.GGUFReader(path, "c")
    except (ValueError, IndexError, KeyError) as error:
        raise ValueError(f"{path} is truncated, or is no GGUF file: {error}") from None
    tensors: dict[str, torch.Tensor] = {}
    for entry in reader.tensors:
        true_shape, kind = reader.get_field(_TRUE_SHAPE + entry.name), entry.tensor_type
        shape = true_shape.contents() if true_shape else entry.shape.tolist()[::-1]
        values = torch.from_numpy(entry.data)
        if kind.name in _FLOATS or kind.name in _INTEGERS:
            tensors[entry.name] = values.view(_FLOATS.get(kind.name, values.dtype)).reshape(shape)
        elif kind in unpackers():
            tensors[entry.name] = GgufWeight({"packed": values}, shape, torch.float32, type=int(kind))
        else:
            raise ValueError(f"{entry.name} in {path} is quantized as {kind.name}, which diffusers cannot unpack")
    texts = {name: each for name, each in reader.fields.items() if each.types == [gguf.GGUFValueType.STRING]}
    return tensors, {ARCHITECTURE: ""} | {name: each.contents() for name, each in texts.items()}


def for_transformers(model: Any, tensors: dict[str, torch.Tensor], architecture: str) -> dict[str, torch.Tensor]:
    """Applies transformers' own names and rearrangements. A weight stays packed if only its rows change places."""
    from transformers import modeling_gguf_pytorch_utils as tools

    processor = tools.TENSOR_PROCESSORS.get(architecture, tools.TensorProcessor)(config=model.config.to_dict())
    try:
        names = tools.get_gguf_hf_weights_map(model, processor)
    except NotImplementedError:
        return tensors
    converted: dict[str, torch.Tensor] = {}

    def process(name: str, values: torch.Tensor, others: dict[str, torch.Tensor]) -> tuple[str | None, torch.Tensor]:
        """The processor puts what it merges or copies in `others`, and then returns no name."""
        found = {"tensors": others, "config": processor.config}
        result = processor.process(weights=values.numpy(), name=name, tensor_key_mapping=names, parsed_parameters=found)
        return names.get(result.name, result.name), torch.from_numpy(result.weights.copy())

    for key, tensor in tensors.items():
        if isinstance(tensor, GgufWeight) and tensor.dim() == 2 and len(tensor.packed) == len(tensor):
            rows = torch.arange(len(tensor))[:, None]
            name, order = process(key, rows, {})
            if name is not None and torch.equal(order.sort(0).values, rows):
                packed = tensor.packed if torch.equal(order, rows) else tensor.packed[order[:, 0]]
                converted[name] = GgufWeight({"packed": packed}, tensor.shape, tensor.dtype, **tensor.settings)
                continue
        name, values = process(key, tensor.unpack() if isinstance(tensor, GgufWeight) else tensor.float(), converted)
        if name is not None:
            converted[name] = values
    return converted
