"""Defines the tensor that a module holds while its weight is in RAM.

A placeholder reports the GPU as its device. An operation on it materializes the weight, which means that the bytes are
brought to the GPU for as long as the operation takes.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch.utils import _pytree

from mmgp._torch.aliases import view_of
from mmgp.offload.weights.groups import HostSlice, WeightGroup

RELEASE_FIRST = "Do it before offloading, or call the manager's release() first."
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_OWN_ATTRIBUTES = ("_mmgp_handle", "_mmgp_weight", "_is_param", "was_assigned", "is_recast")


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


class Handle:
    """Links placeholders to their bytes. Aliases share one handle, so that they can all be redirected at once."""

    def __init__(self, host_slice: HostSlice, materializer: Materializer) -> None:
        self.host_slice = host_slice
        self.materializer = materializer


class OffloadedTensor(torch.Tensor):
    """The base class of placeholders and device weights. A deep copy or a pickle of one is an ordinary tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def _as_ordinary(self, copy: torch.Tensor) -> torch.Tensor:
        if isinstance(self, torch.nn.Parameter):
            copy = torch.nn.Parameter(copy, self.requires_grad)
        vars(copy).update(attributes_of(self))
        return copy

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._as_ordinary(self.detach().clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_ordinary(self.detach().to("cpu", copy=True)).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def check_assignment(self, value: torch.Tensor) -> None:
        """Raises RuntimeError unless `value` has this weight's device, dtype and shape."""
        for name in ("device", "dtype", "shape"):
            if (old := getattr(self, name)) != (new := getattr(value, name)):
                raise RuntimeError(f"An offloaded weight's {name} cannot change from {old} to {new}. {RELEASE_FIRST}")


def attributes_of(tensor: torch.Tensor) -> dict[str, Any]:
    """Returns the Python attributes that the user or other libraries have set on the tensor."""
    return {name: value for name, value in vars(tensor).items() if name not in _OWN_ATTRIBUTES}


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
        self.check_assignment(value)
        if not (isinstance(value, Placeholder) and value._view_key() == self._view_key()):
            self._mmgp_handle.materializer.exclusively(functools.partial(self._assign, value.detach().clone()))

    def _view_key(self) -> tuple[object, ...]:
        return self.host_slice, self.storage_offset(), self.stride()

    def _assign(self, value: torch.Tensor) -> None:
        """Implements `.data = value`. As with any tensor, the earlier aliases keep the old values."""
        host_slice, materializer = self.host_slice, self._mmgp_handle.materializer
        former = weakref.ref(self._mmgp_handle)
        self._mmgp_handle = Handle(host_slice, materializer)
        if (aliases := former()) is not None:
            aliases.host_slice = WeightGroup([HostSlice(host_slice.pageable_copy(), host_slice.nbytes)]).slices[0]
        self.detach().copy_(value)

    def data_ptr(self) -> int:
        """Returns a GPU address while the model runs, and otherwise one in RAM, which still identifies tied weights."""
        address = self._mmgp_handle.materializer.address(self.host_slice) or self.host_slice.tensor.data_ptr()
        return address + int(self.storage_offset()) * self.element_size()

    def untyped_storage(self) -> torch.UntypedStorage:
        raise RuntimeError(f"An offloaded weight has no storage to save or to share. {RELEASE_FIRST}")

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
        return weights[0]._mmgp_handle.materializer.exclusively(functools.partial(_compute, op, args, kwargs, weights))


@functools.cache
def _is_composite(op: Any) -> bool:
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has_kernel(_COMPOSITE) and not has_kernel(torch._C.DispatchKey.CUDA)


def _change_metadata(op: Any, args: Any) -> Any:
    if op is torch.ops.aten.record_stream.default:
        return None
    if op is torch.ops.aten.detach_.default:
        return args[0]
    raise RuntimeError(f"{op} would change an offloaded weight's shape or storage. {RELEASE_FIRST}")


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
