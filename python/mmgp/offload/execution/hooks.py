"""Replaces the entry points of modules, such as `forward`, with hooks that call them through the scheduler."""

import copy
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch._dynamo.eval_frame import skip_code
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from mmgp.offload.execution.compiled import OTHER_WAY, ToCompile, set_eval_frame
from mmgp.offload.execution.hook_point import HookPoint
from mmgp.offload.execution.saving import save_pretrained
from mmgp.offload.execution.scheduler import Scheduler
from mmgp.offload.weights.formats import format_of

_DEFAULT_ENTRY_POINTS = ("forward", "encode", "decode", "generate")
# With a static cache, transformers would by itself capture the model in a CUDA graph.
_AUTO_COMPILE = "_valid_auto_compile_criteria"

Route = Callable[[Callable[..., Any], Any, Any], Any]


def entry_points(path: str, module: nn.Module, is_model: bool) -> list[str]:
    """Returns the names of the module's methods that need a hook: the usual ones, and its `_offload_hooks`."""
    listed = getattr(module, "_offload_hooks", None) or ()
    listed = [listed] if isinstance(listed, str) else list(listed)
    for name in listed:
        if not isinstance(name, str) or not callable(getattr(module, name, None)):
            raise ValueError(f"{path}._offload_hooks names {name!r}, which is not one of its methods")
    names = dict.fromkeys([*(_DEFAULT_ENTRY_POINTS if is_model else _DEFAULT_ENTRY_POINTS[:1]), *listed])
    return [name for name in names if callable(each := getattr(module, name, None)) and not isinstance(each, nn.Module)]


def is_hooked(module: nn.Module) -> bool:
    return isinstance(vars(module).get("_apply"), Hook)


class Hook:
    """Replaces a method of one module, and has that method's name and signature.

    A deep copy or a pickle of the module gets the original method instead of the hook.
    """

    __slots__ = ("__weakref__", "__wrapped__", "_attributes", "_is_hidden", "_name", "_route", "_was_own")

    def __init__(self, module: nn.Module, name: str, route: Route) -> None:
        self.__wrapped__ = getattr(module, name)
        self._attributes = vars(module)
        self._name = name
        self._is_hidden = False
        self._was_own = name in vars(module)
        self._route: Route | None = route

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if self._route is None or self._is_hidden:
                return self.__wrapped__(*args, **kwargs)
            # Dynamo then gives up following this call, and the hook runs as it does below.
            torch._dynamo.graph_break(msg=f"An offloaded module cannot be a part of its caller's graph. {OTHER_WAY}")
        if self._route is None:
            return self.__wrapped__(*args, **kwargs)
        callback = set_eval_frame(None)
        if callback is None:
            return self._route(self.__wrapped__, args, kwargs)
        try:
            return self._route(ToCompile(self.__wrapped__, callback), args, kwargs)
        finally:
            set_eval_frame(callback)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__self__", "__annotations__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        # During unpickling the module has no attributes yet, so `getattr` finds its class's method.
        if not self._was_own:
            return getattr, (self.__wrapped__.__self__, self._name)
        return operator.getitem, ([self.__wrapped__], 0)

    def install(self) -> None:
        self._attributes[self._name] = self

    def remove(self) -> None:
        """Restores the method. If another library has wrapped the hook since, the hook stays and only forwards."""
        self.hide()
        self._route = None

    def hide(self) -> None:
        """Restores the method until `show`. Dynamo would otherwise tie a graph to this very hook."""
        self._is_hidden = True
        if self._attributes.get(self._name) is self:
            del self._attributes[self._name]
            if self._was_own:
                self._attributes[self._name] = self.__wrapped__

    def show(self) -> None:
        if self._attributes.get(self._name) is (self.__wrapped__ if self._was_own else None):
            self.install()
        self._is_hidden = False


# Dynamo must not start a graph in a hook's frame.
skip_code(Hook.__call__.__code__)


def make(scheduler: Scheduler, module: nn.Module, points: Mapping[str, HookPoint], apply: Route) -> list[Hook]:
    """Returns the hooks for one module, whose `_apply` goes through `apply`. The caller installs them."""
    made, derived = [Hook(module, "_apply", apply)], _derived_weights(module)
    for name, point in points.items():
        route: Route = functools.partial(scheduler.call, point)
        if derived:
            route = functools.partial(_call_and_drop_derived, module, derived, route)
        made.append(Hook(module, name, route))
    if (weight_format := format_of(module._parameters.get("weight"))) and weight_format.save:
        made.append(Hook(module, "_save_to_state_dict", functools.partial(weight_format.save, module)))
    if callable(getattr(type(module), "save_pretrained", None)):
        made.append(Hook(module, "save_pretrained", functools.partial(save_pretrained, scheduler, module)))
    if hasattr(module, _AUTO_COMPILE):
        made.append(Hook(module, _AUTO_COMPILE, lambda *call: False))
    return made


def _derived_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    """Returns CPU copies of the weights that a pre-hook, such as `weight_norm`'s, computes before each call."""
    names = [
        each._tensor_name if isinstance(each, BasePruningMethod) else each.name
        for each in module._forward_pre_hooks.values()
        if isinstance(each, WeightNorm | SpectralNorm | BasePruningMethod)
    ]
    return {
        name: vars(module)[name].detach().cpu()
        for name in names
        if name in vars(module) and not vars(module)[name].is_meta
    }


def _call_and_drop_derived(module: nn.Module, derived: Mapping[str, torch.Tensor], route: Route, *call: Any) -> Any:
    """Makes the call, and then replaces the derived weights with their CPU copies so that they hold no VRAM."""
    try:
        return route(*call)
    finally:
        vars(module).update({name: value for name, value in derived.items() if name in vars(module)})
