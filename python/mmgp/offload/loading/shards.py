"""Reads a checkpoint: one safetensors file, several, or those that an index lists."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def read(paths: Paths) -> tuple[dict[str, "Tensor"], list[str]]:
    """Returns the tensors and their files' names. The tensors are private mappings, so no write reaches a file."""
    tensors: dict[str, Tensor] = {}
    origins: dict[str, Path] = {}
    for given in _listed(paths):
        promised = _read_index(given) if given.suffix.lower() == ".json" else {given: []}
        for path, names in promised.items():
            found = _read_file(path)
            if absent := [name for name in names if name not in found]:
                raise ValueError(f"{path} lacks {absent[0]}, which {given.name} says that it holds")
            for name, tensor in found.items():
                if name in origins:
                    raise ValueError(f"{name} is in both {origins[name]} and {path}")
                tensors[name], origins[name] = tensor, path
    return tensors, [path.name for path in dict.fromkeys(origins.values())]


def describe(paths: Paths) -> str:
    first, *others = _listed(paths)
    return f"{first} with {len(others)} more" if others else str(first)


def _listed(paths: Paths) -> list[Path]:
    listed: list[Any] = list(paths) if isinstance(paths, list | tuple) else [paths]
    if not listed or not all(isinstance(each, str | os.PathLike) for each in listed):
        raise TypeError(f"file_path must be a path or a list of paths, not {paths!r}")
    return [Path(each) for each in listed]


def _read_index(path: Path) -> dict[Path, list[str]]:
    try:
        index = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a whole JSON file: {error}") from None
    files = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(files, dict) or not all(isinstance(each, str) for each in files.values()):
        raise ValueError(f'{path} is not a checkpoint\'s index: it needs a "weight_map" from tensors to files')
    promised: dict[Path, list[str]] = {}
    for name, file in files.items():
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise ValueError(f"{path} names {file}, which is outside its folder")
        promised.setdefault(path.parent / file, []).append(name)
    return promised


def _read_file(path: Path) -> dict[str, "Tensor"]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    with path.open("rb"):  # The errors of `open` name the path, and tell a folder from a missing file.
        try:
            return load_file(path)
        except SafetensorError as error:
            raise ValueError(f"{path} is truncated, or is no safetensors file: {error}") from None
