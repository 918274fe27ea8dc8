"""Reads a checkpoint's files: safetensors, GGUF or PyTorch's, given alone, in a list, by an index or by a folder."""

import json
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import torch
from safetensors import SafetensorError, safe_open

from mmgp.offload.loading import gguf_file
from mmgp.offload.loading.stored import Reader, StoredTensor

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Process: TypeAlias = Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]]

# A folder's checkpoint is the one file that the first of these patterns finds.
_USUAL_STEMS = ("model", "diffusion_pytorch_model", "pytorch_model")
_ENDINGS = (".safetensors.index.json", ".safetensors", ".bin.index.json", ".bin")
_OTHER_PATTERNS = ("*.safetensors.index*.json", "*.safetensors", "*.gguf", "*.pth", "*.pt", "*.ckpt")
_INNER_DICTS = ("state_dict", "model_state_dict", "model", "module")


@dataclass
class Checkpoint:
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)


def read(paths: Paths, lazily: bool = False) -> Checkpoint:
    """Returns tensors that are private mappings, so that no write reaches a file, or with `lazily`, stored tensors."""
    checkpoint, reader = Checkpoint(), Reader() if lazily else None
    origins: dict[str, Path] = {}
    for given in resolve(paths):
        index = _read_index(given) if given.suffix.lower() == ".json" else {}
        for path in dict.fromkeys(index.values()) or [given]:
            found, metadata = _read_file(path, reader)
            if absent := [name for name, home in index.items() if home == path and name not in found]:
                raise ValueError(f"{path} lacks {absent[0]}, which {given.name} says that it holds")
            for name, tensor in found.items():
                if index.get(name, path) != path:
                    continue
                if name in origins:
                    raise ValueError(f"{name} is in both {origins[name]} and {path}")
                checkpoint.tensors[name], origins[name] = tensor, path
            checkpoint.metadata |= metadata
            checkpoint.files.append(path)
    return checkpoint


def processed(option: str, function: Process | None, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Applies the function that the user has given for this option, if there is one."""
    result = tensors if function is None else function(dict(tensors))
    if not isinstance(result, Mapping) or not all(isinstance(each, torch.Tensor) for each in result.values()):
        raise TypeError(f"{option} must return a dict of tensors")
    return dict(result)


def describe(paths: Paths) -> str:
    first, *others = listed(paths)
    return f"{first} with {len(others)} more" if others else str(first)


def listed(paths: Paths) -> list[Path]:
    given: list[Any] = list(paths) if isinstance(paths, list | tuple) else [paths]
    if not given or not all(isinstance(each, str | os.PathLike) for each in given):
        raise TypeError(f"a checkpoint must be a path or a list of paths, not {paths!r}")
    return [Path(each) for each in given]


def resolve(paths: Paths) -> list[Path]:
    """Returns the paths, with each folder replaced by the checkpoint in it."""
    for path in listed(paths):
        if not path.exists() and not path.suffix[1:].isalpha() and len(path.parts) <= 2 and not path.is_absolute():
            text = "huggingface_hub.snapshot_download() gives the folder of a model on the Hub"
            raise FileNotFoundError(f"There is no file or folder {path}. If you need it, {text}.")
    return [_in_folder(each) if each.is_dir() else each for each in listed(paths)]


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a whole JSON file: {error}") from None


def _in_folder(folder: Path) -> Path:
    if (folder / "model_index.json").exists():
        raise ValueError(f"{folder} holds a whole pipeline. Give the folder of one of its models.")
    for pattern in (*(stem + ending for ending in _ENDINGS for stem in _USUAL_STEMS), *_OTHER_PATTERNS):
        if len(found := sorted(each for each in folder.glob(pattern) if not each.name.startswith("."))) == 1:
            return found[0]
        if found:
            raise ValueError(f"{folder} holds {', '.join(each.name for each in found)}. Give the ones to load.")
    raise FileNotFoundError(f"{folder} holds no checkpoint")


def _read_index(path: Path) -> dict[str, Path]:
    index = read_json(path)
    files = index.get("weight_map") if isinstance(index, dict) else None
    if not files or not isinstance(files, dict) or not all(isinstance(each, str) for each in files.values()):
        raise ValueError(f'{path} is not a checkpoint\'s index: it needs a "weight_map" from tensors to files')
    for file in files.values():
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise ValueError(f"{path} names {file}, which is outside its folder")
    return {name: path.parent / file for name, file in files.items()}


def _read_file(path: Path, reader: Reader | None) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    with path.open("rb") as file:  # The errors of `open` name the path.
        start = file.read(32)
    if any(start[4:8]):  # A safetensors file starts with the length of its header, in eight bytes.
        if start.startswith(b"GGUF"):
            return gguf_file.read(path)
        if start.startswith((b"PK\x03\x04", b"\x80")):
            return _read_pickle(path, is_zip=start.startswith(b"PK")), {}
        if start.startswith(b"version https://git-lfs"):
            raise ValueError(f"{path} is only a pointer of Git LFS. Run `git lfs pull` to get the weights.")
    try:
        with safe_open(path, "pt") as opened:
            tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
            metadata = opened.metadata() or {}
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is no safetensors file: {error}") from None
    if reader is not None:
        tensors = {name: StoredTensor.of(each, reader, path, name) for name, each in tensors.items()}
    return tensors, metadata


def _read_pickle(path: Path, is_zip: bool) -> dict[str, torch.Tensor]:
    try:
        found = torch.load(path, "cpu", weights_only=True, mmap=is_zip)
    except pickle.UnpicklingError:
        raise ValueError(f"{path} is damaged, or holds more than tensors, and mmgp runs no code from a file") from None
    except (RuntimeError, EOFError, OSError, IndexError) as error:
        raise ValueError(f"{path} is truncated, or is no file of torch.save: {error}") from None
    if isinstance(found, Mapping):
        found = next((found[name] for name in _INNER_DICTS if isinstance(found.get(name), Mapping)), found)
    if not isinstance(found, Mapping):
        raise ValueError(f"{path} holds a {type(found).__name__}, and not a dict of tensors")
    return {str(name): each.detach() for name, each in found.items() if isinstance(each, torch.Tensor)}
