"""Replaces the tensors of modules with placeholders, and later restores them."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from mmgp import pinned, wrappers
from mmgp._torch.aliases import bytes_of, view_of
from mmgp.offload.gpu import Gpu
from mmgp.offload.weights import slots
from mmgp.offload.weights.formats import format_of
from mmgp.offload.weights.formats.base import WeightFormat
from mmgp.offload.weights.groups import HostLocation, HostSlice
from mmgp.offload.weights.offloaded_tensor import attributes_of, dress, kind_of
from mmgp.offload.weights.placeholder import Handle, Materializer, Placeholder
from mmgp.sizes import MIB

STREAMED_PREFIX = "_mmgp_"  # A buffer with such a name is never written, and so is treated as a weight.
_SMALL_BUFFER = MIB
_ALL_SMALL_BUFFERS = 16 * MIB


@dataclass
class _Extent:
    """A range of bytes in one storage, and the tensors that lie in it."""

    storage: torch.UntypedStorage
    start: int
    end: int
    stays_on_gpu: bool
    leaves: list[int] = field(default_factory=list)  # These are the tensors' ids.
    largest_element: int = 1


def is_offloaded(tensor: torch.Tensor) -> bool:
    return any(isinstance(leaf, Placeholder) for leaf in wrappers.leaves(tensor))


def to_placeholders(modules: list[nn.Module], gpu: Gpu, materializer: Materializer) -> int:
    """Replaces the modules' parameters and buffers with placeholders, unless they are that already.

    Small buffers and the weights of recurrent layers move to the GPU permanently instead. Returns their bytes.
    """
    for module in modules:
        if _repack(module, lambda weight_format, weight: _for_gpu(weight_format, module, weight, gpu)):  # noqa: B023
            _offload([module], gpu, materializer)  # Repacking has left the weight on the GPU.
    return _offload(modules, gpu, materializer)


def restore(modules: list[nn.Module]) -> None:
    """Makes all of the modules' tensors ordinary CPU tensors, also those added since. Aliases stay shared."""
    moved: dict[tuple[torch.device, int], tuple[torch.UntypedStorage, Any]] = {}

    def on_cpu(leaf: torch.Tensor) -> torch.Tensor:
        if isinstance(leaf, Placeholder):
            ram, start, _, _ = leaf.host_slice.location
            return view_of(ram.untyped_storage(), leaf, start)
        if not leaf.is_cuda:
            return leaf
        if wrappers.is_wrapper(leaf) or leaf.layout != torch.strided or leaf.numel() == 0:
            return leaf.detach().cpu()
        storage = leaf.untyped_storage()
        if (key := (leaf.device, storage.data_ptr())) not in moved:
            moved[key] = (storage, bytes_of(storage).cpu().untyped_storage())
        return view_of(moved[key][1], leaf)

    for module in modules:
        _repack(module, lambda weight_format, weight: weight_format.for_cpu(weight))
    _replace(modules, on_cpu)


def move_cached_to_cpu(modules: list[nn.Module]) -> None:
    """Moves the tensors that the modules keep as plain attributes."""
    for attributes in map(vars, modules):
        cached = {name: each for name, each in attributes.items() if isinstance(each, torch.Tensor) and each.is_cuda}
        attributes.update({name: each.detach().cpu() for name, each in cached.items()})


def put(table: dict[str, Any], key: str, new: torch.Tensor) -> None:
    """Gives a slot a new tensor, as a parameter if it holds one. Other references follow where PyTorch allows it."""
    old = table[key]
    if isinstance(old, nn.Parameter) and not isinstance(new, nn.Parameter):
        new = nn.Parameter(new, old.requires_grad)
    table[key] = _replace_in_place(old, new)


def _for_gpu(weight_format: WeightFormat, module: nn.Module, weight: torch.Tensor, gpu: Gpu) -> Any:
    return weight if is_offloaded(weight) else weight_format.for_gpu(module, weight, gpu.device)


def _repack(module: nn.Module, change: Callable[[WeightFormat, torch.Tensor], torch.Tensor]) -> bool:
    """Changes each quantized weight, and returns whether that has brought one to the GPU."""
    has_moved = False
    for table, key in slots.registered(module):
        if weight_format := format_of(old := table[key]):
            was_on_gpu = old.is_cuda
            if (new := change(weight_format, old)) is not old:
                put(table, key, new)
            has_moved |= table[key].is_cuda and not was_on_gpu
    return has_moved


def _offload(modules: list[nn.Module], gpu: Gpu, materializer: Materializer) -> int:
    converters: dict[int, Callable[[torch.Tensor], torch.Tensor]] = {}
    staying = 0
    for extent in _extents(modules):
        converters |= dict.fromkeys(extent.leaves, _converter_for(extent, gpu, materializer))
        staying += extent.end - extent.start if extent.stays_on_gpu else 0
    _replace(modules, lambda leaf: converters[id(leaf)](leaf) if id(leaf) in converters else leaf.to(gpu.device))
    for module in modules:
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
        for weight in module._parameters.values():
            if weight_format := format_of(weight):
                weight_format.guard(weight)
    return staying


def _converter_for(extent: _Extent, gpu: Gpu, materializer: Materializer) -> Callable[[torch.Tensor], torch.Tensor]:
    """Returns a function that makes the placeholder, or the permanent GPU tensor, for a tensor in the extent."""
    start = extent.start - extent.start % extent.largest_element
    whole = bytes_of(extent.storage)
    if extent.stays_on_gpu:
        storage = whole[start : extent.end].to(gpu.device, copy=True).untyped_storage()
        return lambda leaf: view_of(storage, leaf, -start)
    location = HostLocation(whole[start : extent.end].cpu(), 0, False)
    if whole.is_cpu:
        location = HostLocation(whole, start, gpu.is_pinned(whole), is_original=True)
    handle = Handle(HostSlice(location, extent.end - start), materializer)
    return lambda leaf: Placeholder.of(handle, leaf, gpu.device, -start)


def _ids_kept_on_gpu(modules: Iterable[nn.Module]) -> set[int]:
    """Returns the ids of the tensors that must stay on the GPU.

    Kernels update a norm's statistics without changing their version counter, and may do so to any small buffer. cuDNN
    keeps a recurrent layer's weights in a block of its own.
    """
    ids, small = set[int](), dict[int, int]()
    for module in modules:
        buffers = {
            id(each): each
            for name, each in module.named_buffers(recurse=False)
            if not (wrappers.is_wrapper(each) or isinstance(each, Placeholder) or name.startswith(STREAMED_PREFIX))
        }
        small |= {key: each.nbytes for key, each in buffers.items() if each.nbytes < _SMALL_BUFFER}
        if isinstance(module, nn.modules.batchnorm._NormBase):
            ids |= set(buffers)
        elif isinstance(module, nn.RNNBase):
            ids |= set(map(id, module.parameters(recurse=False)))
    by_size = sorted(small, key=small.__getitem__)
    totals = itertools.accumulate(small[key] for key in by_size)
    return ids | {key for key, total in zip(by_size, totals, strict=True) if total <= _ALL_SMALL_BUFFERS}


def _extents(modules: list[nn.Module]) -> Iterator[_Extent]:
    """Yields the extents of the modules' tensors. Tensors that overlap share one extent."""
    staying = _ids_kept_on_gpu(modules)
    by_storage: dict[tuple[torch.device, int], list[_Extent]] = {}
    for module in modules:
        for table, key in slots.every(module):
            for leaf in wrappers.leaves(table[key]):
                if leaf.numel() > 0 and not isinstance(leaf, Placeholder) and not pinned.is_on_device(leaf):
                    width, storage = leaf.element_size(), leaf.untyped_storage()
                    start = int(leaf.storage_offset()) * width
                    size = width * (
                        1 + sum((count - 1) * step for count, step in zip(leaf.shape, leaf.stride(), strict=True))
                    )
                    extent = _Extent(storage, start, start + size, id(leaf) in staying, [id(leaf)], width)
                    by_storage.setdefault((leaf.device, storage.data_ptr()), []).append(extent)
    for extents in by_storage.values():
        extents.sort(key=lambda each: each.start)
        merged = extents[0]
        for extent in extents[1:]:
            if extent.start >= merged.end:
                yield merged
                merged = extent
            else:
                merged.storage = max(merged.storage, extent.storage, key=lambda each: each.nbytes())
                merged.end = max(merged.end, extent.end)
                merged.largest_element = max(merged.largest_element, extent.largest_element)
                merged.stays_on_gpu |= extent.stays_on_gpu
                merged.leaves += extent.leaves
        yield merged


def _replace(modules: Iterable[nn.Module], convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Converts the modules' tensors. All new ones are made before any is put in, so a failure changes nothing."""
    places = [place for module in modules for place in slots.every(module)]
    changes: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    for old in (table[name] for table, name in places):
        if id(old) not in changes and (new := _converted(old, convert)) is not old:
            changes[id(old)] = (old, new)
    final = {key: _replace_in_place(old, new) for key, (old, new) in changes.items()}
    for table, name in places:
        table[name] = final.get(id(table[name]), table[name])


def _converted(old: torch.Tensor, convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    new = {id(leaf): (leaf, convert(leaf)) for leaf in wrappers.leaves(old)}
    if all(before is after for before, after in new.values()):
        return old
    weight = wrappers.rebuild_weight(old, lambda leaf: new[id(leaf)][1])
    vars(weight).update({name: value for name, value in attributes_of(old).items() if name not in vars(weight)})
    return dress(weight, kind_of(old))


def _replace_in_place(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Turns `old` into `new` where PyTorch allows it, so that other references follow. Returns the one to use."""
    with contextlib.suppress(RuntimeError):
        if type(old) is type(new) and type(old) in (torch.Tensor, nn.Parameter):
            if old.is_inference():  # With other data it would be an ordinary tensor that has no version counter.
                return new
            old.grad, old.data = None, new
        else:
            torch.utils.swap_tensors(old, new)  # type: ignore[no-untyped-call]
        return old
    return new
