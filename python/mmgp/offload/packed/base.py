"""A weight that has a floating-point dtype and its true shape, and holds packed bytes."""

import copy
import importlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils import _pytree

from mmgp.errors import UnavailableError
from mmgp.wrappers import refuse_edit

_MOVES = ("detach", "alias", "clone", "_to_copy")
_SPLITS = ("split", "split_with_sizes", "slice")
_COMPOSITES = ("to", "chunk", "narrow", "contiguous")  # These arrive whole in inference mode.


class PackedWeight(torch.Tensor):
    """It stays packed when it is moved, cast or cut into rows. Any other operation gets an unpacked temporary.

    `parts` names the attributes that hold its tensors, and `settings` has all else, in JSON's types.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    parts: tuple[str, ...]
    settings: dict[str, Any]
    packed: torch.Tensor  # Every format has this part.

    def __new__(
        cls, parts: Mapping[str, torch.Tensor], shape: Sequence[int], dtype: torch.dtype, **settings: Any
    ) -> "PackedWeight":
        made: PackedWeight = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=parts["packed"].device)
        vars(made).update(parts, parts=tuple(parts), settings=settings)
        return made

    def __init__(self, *unused: Any, **settings: Any) -> None:
        """`__new__` has done the work."""

    def unpack(self) -> torch.Tensor:
        raise NotImplementedError

    def rows(self, start: int, end: int) -> Mapping[str, torch.Tensor] | None:
        """Returns the parts of these rows, or None if they cannot be had without unpacking."""
        return None

    @classmethod
    def fold(cls, tensors: dict[str, torch.Tensor], dtype: torch.dtype, own: Collection[str]) -> None:
        """Joins a checkpoint's entries for each such weight, unless the model has one of their names in `own`."""

    @classmethod
    def of_live(cls, module: nn.Module, weight: Any) -> "PackedWeight | None":
        """Returns the same weight as this class, if it is one of the library's own parameters."""
        return None

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: getattr(self, name) for name in self.parts}

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(self.parts), (self.dtype, tuple(self.settings.items()))

    @classmethod
    def __tensor_unflatten__(cls, parts: Any, context: Any, shape: Any, strides: Any) -> "PackedWeight":
        return cls(parts, shape, context[0], **dict(context[1]))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(size={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        made = type(self)(copy.deepcopy(self.tensors(), memo), self.shape, self.dtype, **self.settings)
        return nn.Parameter(made, False) if isinstance(self, nn.Parameter) else made

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        refuse_edit()

    def data_ptr(self) -> NoReturn:
        raise RuntimeError("A packed weight has no plain bytes to save or to read. Use mmgp.offload.save_model().")

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value.dtype.itemsize > 1 or type(value) is not torch.Tensor:
            refuse_edit()
        # diffusers' layerwise casting has cast the weight to fp8, and casts it up by itself.
        torch.utils.swap_tensors(self, nn.Parameter(value, False))  # type: ignore[no-untyped-call]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, name, weight = kwargs or {}, op.overloadpacket.__name__, args[0]
        if op._schema.is_mutable and isinstance(kwargs.get("out", weight), cls):
            return _copy(weight, args[1]) if name == "copy_" else refuse_edit()
        if isinstance(weight, cls):
            if name in _COMPOSITES:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            dtype = kwargs.get("dtype") or weight.dtype
            if name in _MOVES and dtype.is_floating_point and dtype.itemsize > 1:
                where = {"device": kwargs["device"]} if "device" in kwargs else {}
                parts = {key: op(part, **where) for key, part in weight.tensors().items()}
                return cls(parts, weight.shape, dtype, **weight.settings)
            if name in _SPLITS and (pieces := _split(weight, op, args[1:], kwargs)) is not None:
                return pieces
        args, kwargs = _pytree.tree_map_only(PackedWeight, lambda each: each.unpack(), (args, kwargs))
        return op(*args, **kwargs)


class WithOwnProduct(PackedWeight):
    """A packed weight whose library has a kernel for linear layers."""

    def linear(self, inputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if function is nn.functional.linear and len(args) > 1 and isinstance(args[1], cls):
                return args[1].linear(args[0], args[2] if len(args) > 2 else kwargs.get("bias"))
            return function(*args, **kwargs)


def library(module: str, package: str) -> Any:
    """Imports a module of an optional package."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnavailableError(f"These weights need the package {package}, which cannot be imported: {error}") from None


def _copy(target: PackedWeight, source: torch.Tensor) -> PackedWeight:
    if type(source) is not type(target) or (source.parts, source.settings) != (target.parts, target.settings):
        refuse_edit()
    for name, part in source.tensors().items():
        getattr(target, name).copy_(part)
    return target


def _split(weight: PackedWeight, op: Any, args: Any, kwargs: Any) -> Any:
    """Cuts a weight into rows, as the libraries do to a fused projection. Returns None for any other cut."""
    whole = torch.empty(weight.shape, device="meta")
    views = op(whole, *args, **kwargs)
    pieces = []
    for view in [views] if isinstance(views, torch.Tensor) else views:
        if (view.shape[1:], view.stride()) != (whole.shape[1:], whole.stride()) or whole.numel() == 0:
            return None
        start = int(view.storage_offset()) // whole.stride(0)
        if (parts := weight.rows(start, start + len(view))) is None:
            return None
        pieces.append(type(weight)(parts, view.shape, weight.dtype, **weight.settings))
    return pieces[0] if isinstance(views, torch.Tensor) else pieces
