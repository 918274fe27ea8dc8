"""Defines the tensor that a module holds while its weight is in RAM.

A placeholder reports the GPU as its device. An operation on it materializes the weight, which means that the bytes are
brought to the GPU for as long as the operation takes.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NoReturn, Protocol

import torch
from torch.utils import _pytree

from mmgp import wrappers
from mmgp._torch.aliases import bytes_of, view_of
from mmgp.offload.weights.groups import HostLocation, HostSlice
from mmgp.offload.weights.offloaded_tensor import OffloadedTensor, set_data

RELEASE_FIRST = "Do it before offloading, or call the manager's release() first."
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Materializer(Protocol):
    """Brings the bytes of placeholders to the GPU. The scheduler implements it."""

    def exclusively(self, work: Callable[[], Any]) -> Any:
        """Runs `work` while no other thread uses the offloaded models."""

    def materialize(
        self, host_slice: HostSlice, edits: bool
    ) -> AbstractContextManager[tuple[torch.UntypedStorage, int]]:
        """Provides the slice's bytes on the GPU, as a storage and their offset in it.

        If `edits` is true, the bytes are written back to RAM when the context ends.
        """

    def address(self, host_slice: HostSlice) -> int | None:
        """Returns a GPU address that is valid until the running module returns, or None if its model is not running."""

    def note_replaced(self, host_slice: HostSlice) -> None:
        """Says that a weight has left this slice for a new one, so that its models must be planned again."""

    def picks_from(self, host_slice: HostSlice) -> "Picker | None":
        """Returns a picker if the slice holds experts of which the running call needs only a few."""


class Picker(Protocol):
    def __call__(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Runs an operation that only reads, and moves only the bytes that it reads."""


class Handle:
    """Links placeholders to their bytes. Aliases share one handle, so that they can all be redirected at once."""

    def __init__(self, host_slice: HostSlice, materializer: Materializer) -> None:
        self.host_slice = host_slice
        self.materializer = materializer


class Placeholder(OffloadedTensor):
    """A weight, or a view of one, whose bytes are in RAM. Its storage offset counts from the start of its slice."""

    _mmgp_handle: Handle

    @staticmethod
    def of(handle: Handle, like: torch.Tensor, device: torch.device, shift: int = 0) -> "Placeholder":
        """Makes a placeholder with the dtype and layout of `like`, and with its offset moved by `shift` bytes."""
        offset = like.storage_offset() + shift // like.element_size()
        with torch.inference_mode(False):
            made: Placeholder = torch.Tensor._make_wrapper_subclass(
                Placeholder, like.shape, like.stride(), offset, dtype=like.dtype, device=device
            )
        torch._C._set_throw_on_mutable_data_ptr(made)
        made._mmgp_handle = handle
        return made

    @property
    def host_slice(self) -> HostSlice:
        return self._mmgp_handle.host_slice

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.check_assignment(value, self.host_slice.group.owner)
        exclusively = self._mmgp_handle.materializer.exclusively
        if (value.dtype, value.shape, value.stride()) != (self.dtype, self.shape, self.stride()):
            exclusively(functools.partial(self._replace, value))
        elif not (isinstance(value, Placeholder) and value._view_key() == self._view_key()):
            exclusively(functools.partial(self._assign, value.detach().clone()))

    def _replace(self, value: torch.Tensor) -> None:
        """Implements `.data = value` for another dtype, shape or layout, which needs a slice of its own."""
        materializer = self._mmgp_handle.materializer
        with torch.inference_mode(False), torch.no_grad():
            values = torch.empty_like(value, device="cpu").copy_(value)
            ram = bytes_of(values.untyped_storage())
            handle = Handle(HostSlice(HostLocation(ram, 0, False), len(ram)), materializer)
            new = Placeholder.of(handle, values, self.device)
            materializer.note_replaced(self.host_slice)
            set_data(self, new)
            self._mmgp_handle = handle

    def _view_key(self) -> tuple[object, ...]:
        return self.host_slice, self.storage_offset(), self.stride()

    def _assign(self, value: torch.Tensor) -> None:
        """Implements `.data = value`. As with any tensor, the earlier aliases keep the old values."""
        host_slice, materializer = self.host_slice, self._mmgp_handle.materializer
        former = weakref.ref(self._mmgp_handle)
        self._mmgp_handle = Handle(host_slice, materializer)
        if (aliases := former()) is not None:
            aliases.host_slice = HostSlice(host_slice.pageable_copy(), host_slice.nbytes)
        self.detach().copy_(value)

    def data_ptr(self) -> int:
        """Returns a GPU address while the model runs, and otherwise one in RAM, which still identifies tied weights."""
        address = self._mmgp_handle.materializer.address(self.host_slice) or self.host_slice.tensor.data_ptr()
        return address + int(self.storage_offset()) * self.element_size()

    def untyped_storage(self) -> Any:
        return _AbsentStorage(self.host_slice, self.device)

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"offloaded weight(size={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if _is_composite(op):  # Only its decomposition tells whether the operation makes a view or a copy.
            return op._op_dk(_COMPOSITE, *args, **kwargs)
        if torch.Tag.inplace_view in op.tags or op is torch.ops.aten.record_stream.default:
            return _change_metadata(op, args)
        if op.is_view and isinstance(args[0], Placeholder):
            return _view(op, args, kwargs)
        weights = [each for each in _pytree.tree_leaves((args, kwargs)) if isinstance(each, Placeholder)]
        materializer = weights[0]._mmgp_handle.materializer
        if len(weights) == 1 and not op._schema.is_mutable and (pick := materializer.picks_from(weights[0].host_slice)):
            return pick(op, args, kwargs)
        return materializer.exclusively(functools.partial(_compute, op, args, kwargs, weights))


def in_ram(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor's values on the CPU. A placeholder's are not copied, but get a storage object of their own."""
    if not isinstance(tensor, Placeholder):
        return tensor.detach().cpu()
    ram, start, _, _ = tensor.host_slice.location
    return view_of(ram.untyped_storage()[start : start + tensor.host_slice.nbytes], tensor)


def while_at_rest(model: torch.nn.Module, work: Callable[[], None]) -> None:
    """Runs `work` while no other thread can call the model, if it is offloaded. A call may rearrange its RAM."""
    leaves = (leaf for each in model.parameters() for leaf in wrappers.leaves(each))
    if (weight := next((each for each in leaves if isinstance(each, Placeholder)), None)) is None:
        work()
    else:
        weight._mmgp_handle.materializer.exclusively(work)


class _AbsentStorage:
    """Has what `save_pretrained` reads to find tied weights, and refuses all else."""

    def __init__(self, host_slice: HostSlice, device: torch.device) -> None:
        self.device = device
        self._host_slice = host_slice

    def data_ptr(self) -> int:
        return self._host_slice.tensor.data_ptr()

    def nbytes(self) -> int:
        return self._host_slice.nbytes

    size = nbytes

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        owner = self._host_slice.group.owner
        raise RuntimeError(f"A weight of {owner} is offloaded, so it has no storage for `{name}`. {RELEASE_FIRST}")


@functools.cache
def _is_composite(op: Any) -> bool:
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has_kernel(_COMPOSITE) and not has_kernel(torch._C.DispatchKey.CUDA)


def _change_metadata(op: Any, args: Any) -> Any:
    if op is torch.ops.aten.record_stream.default:
        return None
    if op is torch.ops.aten.detach_.default:
        return args[0]
    if op is torch.ops.aten.set_.source_Tensor and _are_alike(*args):  # Registering a parametrization does this.
        return args[0]
    owner = args[0].host_slice.group.owner
    raise RuntimeError(f"{op} would change the shape or storage of an offloaded weight of {owner}. {RELEASE_FIRST}")


def _are_alike(first: Any, second: Any) -> bool:
    both = isinstance(first, Placeholder) and isinstance(second, Placeholder)
    return both and (first._view_key(), first.shape) == (second._view_key(), second.shape)


def _view(op: Any, args: Any, kwargs: Any) -> Any:
    """Makes the view as another placeholder, so that no bytes are uploaded."""
    base = args[0]
    # A placeholder cannot carry the conjugate or the negative bit.
    if op in (torch.ops.aten._conj.default, torch.ops.aten._neg_view.default):
        return op(base.clone())
    no_bytes = torch.empty(base.host_slice.nbytes, dtype=torch.uint8, device="meta").untyped_storage()
    shapes = op(view_of(no_bytes, base), *args[1:], **kwargs)
    return _pytree.tree_map(lambda shape: Placeholder.of(base._mmgp_handle, shape, base.device), shapes)


def _compute(op: Any, args: Any, kwargs: Any, weights: list[Placeholder]) -> Any:
    """Runs the operation on materialized weights, and saves the edits that it makes to them."""
    named = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    written = [named.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    edited = {each.host_slice for each in _pytree.tree_leaves(written) if isinstance(each, Placeholder)}
    with contextlib.ExitStack() as stack:
        materializers = {weight.host_slice: weight._mmgp_handle.materializer for weight in weights}
        places = {
            host_slice: stack.enter_context(materializer.materialize(host_slice, host_slice in edited))
            for host_slice, materializer in materializers.items()
        }
        real = {
            id(weight): view_of(places[weight.host_slice][0], weight, places[weight.host_slice][1])
            for weight in weights
        }
        args, kwargs = _pytree.tree_map_only(Placeholder, lambda weight: real[id(weight)], (args, kwargs))
        result = op(*args, **kwargs)
    originals = {id(real[id(weight)]): weight for weight in weights}
    return _pytree.tree_map_only(torch.Tensor, lambda each: originals.get(id(each), each), result)
