"""What the tensors that stand for a weight share: its attributes, and the class that its library gave it."""

import copy
import functools
from typing import Any, TypeVar

import torch

Tensor = TypeVar("Tensor", bound=torch.Tensor)

_OWN_ATTRIBUTES = ("_mmgp_handle", "_mmgp_weight", "_is_param", "was_assigned", "is_recast", "_mmgp_plain")
set_data = vars(torch._C.TensorBase)["data"].__set__


class OffloadedTensor(torch.Tensor):
    """The base class of placeholders and device weights. A deep copy or a pickle of one is an ordinary tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    _mmgp_kind: type | None = None  # See `dress`.

    def _as_ordinary(self, values: torch.Tensor, attributes: dict[str, Any]) -> torch.Tensor:
        if isinstance(self, torch.nn.Parameter):
            values = torch.nn.Parameter(values, self.requires_grad)
        vars(values).update(attributes)
        return dress(values, self._mmgp_kind)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        attributes = attributes_of(self)
        values = self.detach().clone()
        return self._as_ordinary(values, copy.deepcopy(attributes, memo) if self._mmgp_kind else attributes)

    def __reduce_ex__(self, protocol: Any) -> Any:
        ordinary = self._as_ordinary(self.detach().to("cpu", copy=True), attributes_of(self))
        return ordinary.__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def check_assignment(self, value: torch.Tensor, owner: str) -> None:
        """Raises RuntimeError unless `value` is on this weight's device."""
        if value.device != self.device:
            raise RuntimeError(
                f"A weight of {owner} is offloaded to {self.device}, so `.data =` cannot move it to {value.device}. "
                'Move its module with `.to("cpu")`, or call the manager\'s release() first.'
            )


def kind_of(tensor: torch.Tensor) -> type | None:
    """Returns the subclass of `nn.Parameter` that the tensor has, or had before it was offloaded."""
    if isinstance(tensor, OffloadedTensor):
        return tensor._mmgp_kind
    kind = type(tensor)
    return kind if issubclass(kind, torch.nn.Parameter) and kind is not torch.nn.Parameter else None


def dress(tensor: Tensor, kind: type | None) -> Tensor:
    """Makes the tensor an instance of `kind` too, because libraries tell their quantized parameters by their class."""
    if kind is not None:
        tensor.__class__ = _dressed(type(tensor), kind) if isinstance(tensor, OffloadedTensor) else kind
    return tensor


@functools.cache
def _dressed(ours: type, kind: type) -> type:
    # The library's own ways to move a parameter would wrap the result's storage, which a placeholder does not have.
    moves = {name: getattr(torch.Tensor, name) for name in ("to", "cpu", "cuda")}
    return type(kind.__name__, (ours, kind), {"_mmgp_kind": kind, **moves})


def attributes_of(tensor: torch.Tensor) -> dict[str, Any]:
    """Returns the Python attributes that the user or other libraries have set on the tensor."""
    return {name: value for name, value in vars(tensor).items() if name not in _OWN_ATTRIBUTES}
