"""Writes a model, with its config and its quantization, to one safetensors file."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from mmgp import wrappers
from mmgp.offload.loading import building, convert, files, folding
from mmgp.offload.packed import KINDS
from mmgp.offload.progress import progress
from mmgp.offload.weights.placeholder import in_ram, while_at_rest


def save_model(
    model: nn.Module,
    file_path: str | os.PathLike[str],
    do_quantize: bool = False,
    quantizationType: Any = "qint8",
    config_file_path: str | os.PathLike[str] | None = None,
    filter_sd: files.Process | None = None,
) -> None:
    """Saves a model, offloaded or not, which stays as it is. If it raises, an older file at the path is whole."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a module, not a {type(model).__name__}")
    qtype = convert.quantization_type(quantizationType, bits=(8, 4, 2)) if do_quantize else None
    config = _config_of(model) if config_file_path is None else building.read_config(config_file_path)
    metadata = {"format": "pt"} | ({} if config is None else {building.CONFIG: json.dumps(config)})
    if (generation := getattr(model, "generation_config", None)) is not None:
        metadata[building.GENERATION_CONFIG] = generation.to_json_string()

    def save() -> None:
        tensors = _state_of(model)
        if qtype:
            convert.warn_if_little_is_quantized(model)
            _quantize(model, tensors, qtype)
        plain, formats = folding.unfold(files.processed("filter_sd", filter_sd, tensors))
        _write(_apart(plain), metadata | formats, Path(file_path))

    with torch.inference_mode(False), torch.no_grad():
        while_at_rest(model, save)


def _config_of(model: Any) -> dict[str, Any] | None:
    if hasattr(model, "to_json_string"):
        return dict(json.loads(model.to_json_string()))
    if hasattr(getattr(model, "config", None), "to_json_string"):
        return {**json.loads(model.config.to_json_string()), "architectures": [type(model).__name__]}
    return None


def _state_of(model: nn.Module) -> dict[str, Tensor]:
    """Returns the state dict in RAM, with one name for each tied weight and one tensor for each quantized one."""
    state: dict[str, Any] = {
        name: each for name, each in model.state_dict(keep_vars=True).items() if isinstance(each, Tensor)
    }
    for path, module in model.named_modules(remove_duplicate=False):
        weight, start = module._parameters.get("weight"), f"{path}." if path else ""
        found = (kind.of_live(module, weight) for kind in KINDS.values())
        if (packed := next((each for each in found if each is not None), None)) is not None:
            for key in [
                key for key in state if key.startswith((f"{start}weight.", f"{start}weight_format", f"{start}SCB"))
            ]:
                del state[key]
            state[f"{start}weight"] = packed
    if meta := [name for name, each in state.items() if each.is_meta]:
        raise ValueError(f"{meta[0]} is on the meta device, so there is nothing to save")
    first_names = {id(each): name for name, each in reversed(state.items())}
    return {name: wrappers.rebuild(each, in_ram) for name, each in state.items() if first_names[id(each)] == name}


def _quantize(model: nn.Module, tensors: dict[str, Tensor], qtype: Any) -> None:
    exempt = convert.exempt_from_quantizing(model)
    layers = {path: each for path, each in model.named_modules() if each not in exempt and "weight" in each._parameters}
    weights = {path: weight for path, each in layers.items() if (weight := each._parameters["weight"]) is not None}
    needed = {id(weight) for weight in weights.values()}
    with progress("Quantizing", sum(weight.nbytes for weight in weights.values())) as bar:
        for path, weight in weights.items():
            bar.update(weight.nbytes)
            if (
                weight.element_size() > 1
                and (new := convert.quantized(layers[path], in_ram(weight), qtype)) is not None
            ):
                tensors.pop(f"{path}.weight", None)
                new.weight.save_to_state_dict(tensors, f"{path}.weight.", False)
            elif id(weight) in needed:  # The name under which a tied weight was kept may have been quantized.
                needed.remove(id(weight))
                tensors.setdefault(f"{path}.weight", in_ram(weight))


def _apart(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Gives each tensor a storage object of its own, because safetensors takes neighbours in one for tied."""
    apart, addresses = {}, set()
    for name, tensor in tensors.items():
        if type(tensor) is not Tensor:
            raise TypeError(f"{name} is a {type(tensor).__name__}, which save_model cannot write")
        tensor = (
            tensor.contiguous()
            if tensor.data_ptr() not in addresses
            else tensor.clone(memory_format=torch.contiguous_format)
        )
        addresses.add(tensor.data_ptr())
        start = int(tensor.storage_offset()) * tensor.element_size()
        storage = tensor.untyped_storage()[start : start + tensor.nbytes]
        apart[name] = tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())
    return apart


def _write(tensors: dict[str, Tensor], metadata: dict[str, str], path: Path) -> None:
    target = path.resolve()
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as folder:
        save_file(tensors, Path(folder, target.name), metadata)
        os.replace(Path(folder, target.name), target)
