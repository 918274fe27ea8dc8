"""Replaces the entry points of modules, such as `forward`, with hooks that call them through the scheduler."""

import copy
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from mmgp import wrappers
from mmgp.offload.execution.model import OffloadedModel
from mmgp.offload.execution.scheduler import HookPoint, Scheduler
from mmgp.offload.weights import discovery
from mmgp.offload.weights.formats import format_of
from mmgp.offload.weights.placeholder import RELEASE_FIRST, OffloadedTensor

_DEFAULT_ENTRY_POINTS = ("forward", "encode", "decode", "generate")

Route = Callable[[Callable[..., Any], Any, Any], Any]

# While an `_apply` runs, this holds its conversion and the modules for which that is known to be harmless.
_checked: ContextVar[tuple[object, frozenset[nn.Module]]] = ContextVar("checked", default=(None, frozenset()))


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

    __slots__ = ("__weakref__", "__wrapped__", "_attributes", "_name", "_route", "_was_own")

    def __init__(self, module: nn.Module, name: str, route: Route) -> None:
        self.__wrapped__ = getattr(module, name)
        self._attributes = vars(module)
        self._name = name
        self._was_own = name in vars(module)
        self._route: Route | None = route

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._route is None:
            return self.__wrapped__(*args, **kwargs)
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._route)(self.__wrapped__, args, kwargs)  # type: ignore[no-untyped-call]
        return self._route(self.__wrapped__, args, kwargs)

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
        if self._attributes.get(self._name) is self:
            del self._attributes[self._name]
            if self._was_own:
                self._attributes[self._name] = self.__wrapped__
        self._route = None


def make(scheduler: Scheduler, offloaded: Iterable[OffloadedModel], models: Mapping[str, nn.Module]) -> Iterator[Hook]:
    """Yields the hooks for all modules of the offloaded models. The caller installs them."""
    owners: dict[nn.Module, list[OffloadedModel]] = {}
    # A module of a model that is nested in another one belongs to the inner, smaller model first.
    for owner in sorted(offloaded, key=lambda each: len(each.weights.layers_of)):
        for module in owner.weights.layers_of:
            owners.setdefault(module, []).append(owner)
    for module, its_owners in owners.items():
        groups, derived = its_owners[0].weights.layers_of[module], _derived_weights(module)
        for name in entry_points(type(module).__name__, module, is_model=module in models.values()):
            is_step = name != "generate"
            route = functools.partial(scheduler.call, HookPoint(its_owners, groups if is_step else (), is_step))
            yield Hook(
                module, name, functools.partial(_call_and_drop_derived, module, derived, route) if derived else route
            )
        yield Hook(module, "_apply", functools.partial(_apply_if_harmless, scheduler, module))
        if weight_format := format_of(module._parameters.get("weight")):
            yield Hook(module, "_save_to_state_dict", functools.partial(weight_format.save, module))


def _derived_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    """Returns CPU copies of the weights that a pre-hook, such as `weight_norm`'s, computes before each call."""
    names = [
        each._tensor_name if isinstance(each, BasePruningMethod) else each.name
        for each in module._forward_pre_hooks.values()
        if isinstance(each, WeightNorm | SpectralNorm | BasePruningMethod)
    ]
    return {name: vars(module)[name].detach().cpu() for name in names if name in vars(module)}


def _call_and_drop_derived(module: nn.Module, derived: Mapping[str, torch.Tensor], route: Route, *call: Any) -> Any:
    """Makes the call, and then replaces the derived weights with their CPU copies so that they hold no VRAM."""
    try:
        return route(*call)
    finally:
        vars(module).update({name: value for name, value in derived.items() if name in vars(module)})


def _apply_if_harmless(
    scheduler: Scheduler, module: nn.Module, original: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Runs `_apply`, on which `to`, `half` and the like are built, unless it would change an offloaded weight.

    The check comes first, because `_apply` would convert some buffers before it reached a weight that refuses. It
    covers all submodules, so their own hooks do not repeat it when `_apply` recurses.
    """
    convert = args[0] if args else kwargs["fn"]
    checked_convert, checked_modules = _checked.get()
    if convert is checked_convert and module in checked_modules:
        return original(*args, **kwargs)
    if scheduler.is_running and discovery.has_diffusers_hook(module, "layerwise_casting"):
        return original(*args, **kwargs)
    _check_conversion(module, convert)
    token = _checked.set((convert, frozenset(module.modules())))
    try:
        return original(*args, **kwargs)
    finally:
        _checked.reset(token)


def _check_conversion(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Tries the conversion on a small sample of each kind of offloaded weight, and raises if it changes one."""
    leaves = (leaf for each in (*module.parameters(), *module.buffers()) for leaf in wrappers.leaves(each))
    offloaded = (leaf for leaf in leaves if isinstance(leaf, OffloadedTensor))
    for dtype, device, order in {(each.dtype, each.device, _dimensions_by_stride(each)) for each in offloaded}:
        sample = torch.empty_permuted([2] * len(order), order, dtype=dtype, device=device)
        if convert(sample) is not sample:
            raise RuntimeError(f"An offloaded model's device, dtype and layout cannot change. {RELEASE_FIRST}")


def _dimensions_by_stride(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True))
