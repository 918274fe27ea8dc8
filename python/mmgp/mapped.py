"""Lets the GPU read parameters in place from pinned RAM. That suits a table of which only a few rows are looked up."""

import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from mmgp import pinned, runtime, wrappers
from mmgp._install.host_memory import HOST_MEMORY
from mmgp._torch.aliases import bytes_of, view_of
from mmgp.errors import RamShortError
from mmgp.sizes import in_words, parse_size

if TYPE_CHECKING:
    from torch import Tensor, UntypedStorage, nn

_OWNER = "mapped"

_Key: TypeAlias = tuple[str, int]


def supported() -> bool:
    import torch

    return torch.cuda.is_available() and torch.version.hip is None


def is_mapped(tensor: "Tensor") -> bool:
    leaves = list(_leaves(tensor))
    return bool(leaves) and all(pinned.is_on_device(leaf) for leaf in leaves)


def map_parameters(models: Mapping[str, "nn.Module"], max_reservable_memory: int, verboseLevel: int = 1) -> int:
    """Maps the parameters of the modules that `runtime.map_in_ram` has marked, and returns their bytes.

    They become CUDA tensors on the current device, as do their aliases in all of the models. If that would take all
    pinned RAM over `max_reservable_memory` (0 for no cap), or if it fails, nothing changes and a warning says why.
    """
    import torch

    if not isinstance(models, Mapping) or not all(isinstance(each, torch.nn.Module) for each in models.values()):
        raise TypeError("models must be a dict of modules")
    cap = parse_size(max_reservable_memory)
    if cap.share is not None:
        raise ValueError(f"max_reservable_memory must be bytes, not {max_reservable_memory!r}")
    modules = {f"{name}.{path}".rstrip("."): each for name, top in models.items() for path, each in top.named_modules()}
    storages = _marked_storages(modules)
    size = sum(storage.nbytes() for storage in storages.values())
    if not storages:
        return 0
    try:
        with torch.inference_mode(False), torch.no_grad():
            aliases = _map(storages, size, cap.nbytes)
            changes = _plan(modules, aliases)
    except RuntimeError as error:
        warnings.warn(f"{in_words(size)} of parameters stay as they were: {error}", RuntimeWarning, stacklevel=2)
        return 0
    heads = _products_with(modules, storages)
    for table, name, new in changes:
        if wrappers.is_wrapper(new):
            table[name] = new
        else:  # The tensor stays the same object, so that other references to it follow.
            table[name].data = new
    if heads:
        text = (
            f"{', '.join(heads)} will multiply by a weight in RAM, which is very slow. Untie it from the mapped table."
        )
        warnings.warn(text, RuntimeWarning, stacklevel=2)
    if verboseLevel >= 1:
        print(f"mmgp: {in_words(size)} of parameters are read in place from RAM.")
    return size


def _leaves(tensor: Any) -> Iterator["Tensor"]:
    import torch

    return (leaf for leaf in wrappers.leaves(tensor) if leaf.layout == torch.strided and leaf.numel() > 0)


def _key(leaf: "Tensor") -> _Key:
    return str(leaf.device), leaf.untyped_storage().data_ptr()


def _marked_storages(modules: Mapping[str, "nn.Module"]) -> dict[_Key, "UntypedStorage"]:
    storages = {}
    for path, module in modules.items():
        for name, parameter in module.named_parameters() if runtime.is_marked(module) else ():
            for leaf in _leaves(parameter):
                if leaf.is_meta:
                    raise ValueError(f"{path}.{name} is on the meta device: load its weights before mapping it")
                if not pinned.is_on_device(leaf):
                    storages[_key(leaf)] = leaf.untyped_storage()
    return storages


def _map(storages: Mapping[_Key, "UntypedStorage"], size: int, cap: int) -> dict[_Key, "UntypedStorage"]:
    """Copies each storage to pinned RAM, and returns the CUDA storages through which the GPU reads the copies."""
    import torch

    if not supported():
        raise RuntimeError("there is no CUDA device")
    held = HOST_MEMORY.capped_bytes()
    if cap and held + size > cap:
        raise RamShortError(
            f"they would exceed the cap of {in_words(cap)} on pinned RAM, of which {in_words(held)} is used"
        )
    aliases = {}
    for key, storage in storages.items():
        copy = pinned.empty(storage.nbytes(), torch.uint8, owner=_OWNER)
        copy.copy_(bytes_of(storage))
        aliases[key] = pinned.on_device(copy).untyped_storage()
    return aliases


def _plan(
    modules: Mapping[str, "nn.Module"], aliases: Mapping[_Key, "UntypedStorage"]
) -> list[tuple[dict[str, Any], str, "Tensor"]]:
    """Returns the dict, the name and the new value of each parameter or buffer that must change."""
    import torch

    def convert(leaf: "Tensor") -> "Tensor":
        return view_of(aliases[_key(leaf)], leaf) if _key(leaf) in aliases else leaf.cuda()

    changes, converted = [], {}
    tables: list[dict[str, Any]] = [table for each in modules.values() for table in (each._parameters, each._buffers)]
    for table in tables:
        for name, tensor in table.items():
            if not any(_key(leaf) in aliases for leaf in _leaves(tensor)):
                continue
            if id(tensor) not in converted:
                # Inference tensors and ordinary ones cannot be mixed.
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    converted[id(tensor)] = wrappers.rebuild_weight(tensor, convert)
            changes.append((table, name, converted[id(tensor)]))
    return changes


def _products_with(modules: Mapping[str, "nn.Module"], storages: Mapping[_Key, object]) -> list[str]:
    """Returns the paths of the linear and convolution layers whose weight is in one of the storages."""
    import torch

    return [
        path
        for path, module in modules.items()
        if isinstance(module, torch.nn.Linear | torch.nn.modules.conv._ConvNd)
        and any(_key(leaf) in storages for leaf in _leaves(module.weight))
    ]
