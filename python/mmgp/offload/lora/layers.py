"""Adds adapters' terms to what a layer computes.

An adapter's tensors are buffers of the layer, so they move and stream with it. The layer gets a subclass of its class,
because Dynamo ties a graph to a hook or to a replaced method, and would compile each block anew.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from mmgp.offload.weights.swap import STREAMED_PREFIX

_PREFIX = f"{STREAMED_PREFIX}lora_"
_STATE = "_mmgp_adapters"
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
DOWN, UP, DIFF, DIFF_BIAS = "down", "up", "diff", "diff_b"


class Multiplier:
    """The strength of one adapter. It is a tensor on the CPU, so that a change neither copies nor recompiles."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_active = False
        self.steps = [1.0]
        with torch.inference_mode(False):
            self.value = torch.ones((), dtype=torch.float32, device="cpu")


def shape_of(module: Any) -> tuple[int, ...] | None:
    """Returns the shape of an adapter's product for a layer that can take one. Its own weight may be packed."""
    # The parent of such a layer reads its weight, and never calls it.
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return None
    if isinstance(module, nn.Linear):
        return module.out_features, module.in_features
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d) and module.groups == 1 and _is_plain_convolution(module):
        return module.out_channels, module.in_channels, *module.kernel_size
    if type(module).__name__ == "Conv1D":  # It is transformers' linear layer for GPT-2.
        return module.nf, module.nx
    return None


def add(module: nn.Module, multiplier: Multiplier, tensors: Mapping[str, torch.Tensor], scale: float) -> None:
    """Gives the layer one more adapter, whose product is multiplied by `scale`."""
    if _STATE not in vars(module):
        vars(module).update({_STATE: [], "_mmgp_is_product": shape_of(module) is not None})
        if "forward" in vars(module):  # Another library's wrapper has taken the class's method already.
            vars(module)["forward"] = functools.partial(_forward, module, vars(module)["forward"])
        else:
            layer_class: type = type(module)
            module.__class__ = _with_adapters(layer_class)
    names = {kind: (f"{_PREFIX}{multiplier.name}_{kind}", each.dtype) for kind, each in tensors.items()}
    for kind, tensor in tensors.items():
        # As integers they are safe from casts, such as diffusers' layerwise casting to fp8.
        module.register_buffer(names[kind][0], tensor.view(_INTEGERS[tensor.element_size()]), persistent=False)
    vars(module)[_STATE].append((multiplier, names, scale))


def clear(module: nn.Module) -> None:
    if vars(module).pop(_STATE, None) is None:
        return
    del vars(module)["_mmgp_is_product"]
    for name in [name for name in module._buffers if name.startswith(_PREFIX)]:
        delattr(module, name)
    if "_without_adapters" in vars(type(module)):
        module.__class__ = vars(type(module))["_without_adapters"]
    elif getattr(forward := vars(module).get("forward"), "func", None) is _forward:
        vars(module)["forward"] = forward.args[1]  # type: ignore[union-attr]


@contextlib.contextmanager
def taken_off(model: nn.Module) -> Iterator[None]:
    """Gives the adapters back afterwards, to whichever layers then lie at the same paths."""
    kept = [
        (path, multiplier, _tensors(module, names), scale)
        for path, module in model.named_modules()
        for multiplier, names, scale in vars(module).get(_STATE, ())
    ]
    try:
        for module in model.modules():
            clear(module)
        yield
    finally:
        for path, *adapter in kept:
            add(model.get_submodule(path), *adapter)  # type: ignore[arg-type]


def _tensors(module: Any, names: Mapping[str, tuple[str, torch.dtype]]) -> dict[str, torch.Tensor]:
    return {kind: module._buffers[name].view(dtype) for kind, (name, dtype) in names.items()}


def _is_plain_convolution(module: nn.Module) -> bool:
    """A subclass with a `forward` of its own, such as a causal convolution, may pad its input first."""
    forward = next(
        kind for kind in type(module).__mro__ if "forward" in vars(kind) and "_without_adapters" not in vars(kind)
    )
    return forward.__module__.startswith(("torch.", "optimum.quanto."))


@functools.cache
def _with_adapters(kind: Any) -> type:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return _forward(self, functools.partial(kind.forward, self), *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _unpickle, (kind,), self.__getstate__()  # type: ignore[no-untyped-call]

    members = {"forward": forward, "__reduce_ex__": reduce, "_without_adapters": kind, "__module__": kind.__module__}
    return type(kind.__name__, (kind,), members)


def _unpickle(kind: type) -> object:
    return object.__new__(_with_adapters(kind))


def _forward(module: Any, base: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    active = [each for each in getattr(module, _STATE, ()) if each[0].is_active]
    if not active:
        return base(*args, **kwargs)
    if not module._mmgp_is_product:
        return _with_changed_parameters(module, active, base, args, kwargs)
    inputs = args[0] if args else next(iter(kwargs.values()))
    outputs = base(*args, **kwargs)
    inputs = inputs.to(outputs.dtype)
    for multiplier, names, scale in active:
        tensors = {kind: each.to(outputs.dtype) for kind, each in _tensors(module, names).items()}
        if DOWN in tensors:
            outputs = outputs + _up(_product(module, inputs, tensors[DOWN]) * (multiplier.value * scale), tensors[UP])
        if DIFF in tensors:
            outputs = outputs + _product(module, inputs, tensors[DIFF]) * multiplier.value
        if DIFF_BIAS in tensors:
            places = len(getattr(module, "kernel_size", ()))
            outputs = outputs + (tensors[DIFF_BIAS] * multiplier.value).reshape([-1, *[1] * places])
    return outputs


def _product(module: Any, inputs: torch.Tensor, weight: torch.Tensor) -> Any:
    return nn.functional.linear(inputs, weight) if weight.dim() == 2 else module._conv_forward(inputs, weight, None)


def _up(inputs: torch.Tensor, weight: torch.Tensor) -> Any:
    functions = (nn.functional.linear, torch.conv1d, torch.conv2d, torch.conv3d)
    return functions[weight.dim() - 2](inputs, weight)


def _with_changed_parameters(module: nn.Module, active: Any, base: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Runs a layer such as a norm, in which the weight is no factor of a product with the input."""
    parameters: dict[str, Any] = module._parameters
    before = dict(parameters)
    try:
        for multiplier, names, _ in active:
            for kind, tensor in _tensors(module, names).items():
                key = "weight" if kind == DIFF else "bias"
                parameters[key] = parameters[key] + (tensor * multiplier.value).to(parameters[key].dtype)
        return base(*args, **kwargs)
    finally:
        parameters.update(before)
