"""Takes apart and rebuilds wrapper tensors: subclasses that hold other tensors, as quantized ones do."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from torch import Tensor


def is_wrapper(tensor: object) -> bool:
    return hasattr(tensor, "__tensor_flatten__")


def parts(wrapper: Any) -> dict[str, Any]:
    """Returns the tensors directly inside a wrapper, by attribute name."""
    return {name: getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]}


def leaves(tensor: Any) -> Iterator["Tensor"]:
    """Yields the ordinary tensors that hold a tensor's bytes. Given None, it yields nothing."""
    if is_wrapper(tensor):
        for part in parts(tensor).values():
            yield from leaves(part)
    elif tensor is not None:
        yield tensor


def rebuild(tensor: Any, convert: Callable[["Tensor"], "Tensor"]) -> Any:
    """Returns a tensor with the same structure as this one, in which each leaf is converted."""
    if not is_wrapper(tensor):
        return convert(tensor)
    inner = {name: rebuild(part, convert) for name, part in parts(tensor).items()}
    return type(tensor).__tensor_unflatten__(inner, tensor.__tensor_flatten__()[1], tensor.shape, tensor.stride())


def rebuild_weight(weight: "Tensor", convert: Callable[["Tensor"], "Tensor"]) -> "Tensor":
    """Does what `rebuild` does, and returns a parameter with the same `requires_grad` if it was given a parameter."""
    from torch import nn

    new: Tensor = rebuild(weight, convert)
    if new is not weight and isinstance(weight, nn.Parameter):
        return nn.Parameter(new, weight.requires_grad)
    return new


def refuse_edit(*unused: object) -> NoReturn:
    raise RuntimeError("A quantized weight cannot be edited. Leave a LoRA unfused, or fuse it before quantizing.")
