"""Builds a transformers or diffusers model from its config, and fills it from a checkpoint."""

import importlib
import importlib.util
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from mmgp.offload.loading import empty, files
from mmgp.offload.loading.checkpoint import load_model_data

CONFIG = "config"  # This entry of a file's metadata holds the model's config.
GENERATION_CONFIG = "generation_config"
_LIBRARIES = {"_class_name": "diffusers", "architectures": "transformers"}


def fast_load_transformers_model(
    model_path: files.Paths,
    *,
    modelClass: type[nn.Module] | None = None,
    forcedConfigPath: str | os.PathLike[str] | None = None,
    defaultConfigPath: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Any:
    """Builds a model with no weights, and fills it with `load_model_data`, which gets the other keywords.

    The config is the forced one, else the file's own, else `config.json` beside the file, else the default one.
    """
    folder = files.resolve(model_path)[0].parent
    metadata = files.read(model_path, lazily=True).metadata
    config, origin = _config(model_path, metadata, folder, forcedConfigPath, defaultConfigPath)
    kind: Any = modelClass or _class_named_in(config, origin)
    part = getattr(getattr(kind, "config_class", None), "base_config_key", "")  # As for CLIP's text model alone.
    config = config[part] if isinstance(config.get(part), dict) else config
    config.pop("quantization_config", None)  # The weights themselves tell how they are quantized.
    if not hasattr(kind, "config_class") and not hasattr(kind, "from_config"):
        raise TypeError(f"modelClass must be a model's class from transformers or diffusers, not {kind!r}")
    try:
        with empty.parameters_on_meta():
            model = (
                kind(kind.config_class.from_dict(config)) if hasattr(kind, "config_class") else kind.from_config(config)
            )
    except Exception as error:  # The libraries raise errors of any kind for a wrong value.
        raise ValueError(f"{origin} does not describe a {kind.__name__}: {type(error).__name__}: {error}") from error
    load_model_data(model.eval(), model_path, **options)
    if getattr(model, GENERATION_CONFIG, None) is not None:
        beside = folder / f"{GENERATION_CONFIG}.json"
        if GENERATION_CONFIG in metadata or beside.exists():
            settings = json.loads(metadata[GENERATION_CONFIG]) if GENERATION_CONFIG in metadata else read_config(beside)
            model.generation_config = type(model.generation_config).from_dict(settings)
    return model


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    return _checked(files.read_json(Path(path)), str(path))


def _checked(config: object, origin: str) -> dict[str, Any]:
    if not isinstance(config, dict):
        raise ValueError(f"{origin} is no model's config: it holds a {type(config).__name__}, and not a JSON object")
    return config


def _config(
    paths: files.Paths, metadata: Mapping[str, str], folder: Path, forced: Any, default: Any
) -> tuple[dict[str, Any], str]:
    if forced is None and (text := metadata.get(CONFIG)) is not None:
        origin = f"the config in {files.describe(paths)}"
        try:
            return _checked(json.loads(text), origin), origin
        except json.JSONDecodeError as error:
            raise ValueError(f"{origin} is not JSON: {error}") from None
    beside = folder / "config.json"
    if (path := forced or (beside if beside.exists() else default)) is None:
        raise FileNotFoundError(
            f"{files.describe(paths)} has no config in it, and no config.json beside it. Give defaultConfigPath."
        )
    return read_config(path), str(path)


def _class_named_in(config: Mapping[str, Any], origin: str) -> type:
    for key, library in _LIBRARIES.items():
        name = config.get(key)
        if isinstance(name := name[0] if isinstance(name, list) and name else name, str):
            found = getattr(importlib.import_module(library), name, None) if importlib.util.find_spec(library) else None
            if not (isinstance(found, type) and issubclass(found, nn.Module)):
                raise ValueError(
                    f"{origin} names {name}, which is no model of an installed {library}. Give modelClass."
                )
            return found
    raise ValueError(f"{origin} names no class of transformers or diffusers. Give modelClass.")
