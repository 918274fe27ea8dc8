"""Routes the modules' entry points through the stage, and puts them back."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from mmgp import wrappers
from mmgp.offload.stage import Site, Stage
from mmgp.offload.tenant import Tenant

_FOUND_UNASKED = ("forward", "encode", "decode", "generate")
_MARK = "_mmgp_hook"

Route = Callable[[Callable[..., Any], Any, Any], Any]


def entry_points(path: str, module: nn.Module, is_model: bool) -> list[str]:
    listed = getattr(module, "_offload_hooks", None) or ()
    listed = [listed] if isinstance(listed, str) else list(listed)
    for name in listed:
        if not isinstance(name, str) or not callable(getattr(module, name, None)):
            raise ValueError(f"{path}._offload_hooks names {name!r}, which is not one of its methods")
    names = dict.fromkeys([*(_FOUND_UNASKED if is_model else _FOUND_UNASKED[:1]), *listed])
    return [name for name in names if callable(each := getattr(module, name, None)) and not isinstance(each, nn.Module)]


def is_hooked(module: nn.Module) -> bool:
    hook = getattr(vars(module).get("forward"), _MARK, None)
    return hook is not None and hook.module is module


class Hook:
    """Replaces a method on one module. A copy of the module has the class's method, in effect."""

    def __init__(self, module: nn.Module, name: str, route: Route) -> None:
        self.module: nn.Module | None = module
        self._name = name
        self._own = vars(module).get(name)
        self._route: Route | None = route
        original = getattr(module, name)

        def method(this: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if this is not module:
                return getattr(type(this), name)(this, *args, **kwargs)
            if self._route is None:
                return original(*args, **kwargs)
            if torch.compiler.is_compiling():
                return torch.compiler.disable(self._route)(original, args, kwargs)  # type: ignore[no-untyped-call]
            return self._route(original, args, kwargs)

        # Libraries read the signature of `forward`. Binding the method drops one argument from it.
        functools.update_wrapper(method, original)
        with contextlib.suppress(ValueError):  # A built-in has none.
            signature = inspect.signature(original)
            bound = inspect.Parameter("_module", inspect.Parameter.POSITIONAL_ONLY)
            vars(method)["__signature__"] = signature.replace(parameters=[bound, *signature.parameters.values()])
        method.__name__ = name
        setattr(method, _MARK, self)
        self._method = types.MethodType(method, module)

    def install(self) -> None:
        vars(self.module)[self._name] = self._method

    def remove(self) -> None:
        """If another library has wrapped it since, it stays in that wrapper and does nothing."""
        if self.module is not None and vars(self.module).get(self._name) is self._method:
            del vars(self.module)[self._name]
            if self._own is not None:
                vars(self.module)[self._name] = self._own
        self.module = self._route = None


def make(stage: Stage, tenants: Iterable[Tenant], models: Mapping[str, nn.Module]) -> Iterator[Hook]:
    owners: dict[nn.Module, list[Tenant]] = {}
    for tenant in sorted(tenants, key=lambda each: len(each.weights.needs)):  # A model inside another is itself first.
        for module in tenant.weights.needs:
            owners.setdefault(module, []).append(tenant)
    for module, its_tenants in owners.items():
        parcels = its_tenants[0].weights.needs[module]
        for name in entry_points(type(module).__name__, module, is_model=module in models.values()):
            is_step = name != "generate"
            yield Hook(
                module, name, functools.partial(stage.call, Site(its_tenants, parcels if is_step else (), is_step))
            )
        if wrappers.is_wrapper(module._parameters.get("weight")):
            yield Hook(module, "_save_to_state_dict", functools.partial(_list_quantized, module))


def _list_quantized(module: Any, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """optimum-quanto takes every subclass inside its tensors for a wrapper, and a placeholder is none."""

    def save(tensor: Any, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, part in wrappers.parts(tensor).items():
            if wrappers.is_wrapper(part):
                save(part, destination, f"{prefix}{name}.", keep_vars)
            else:
                destination[prefix + name] = part if keep_vars else part.detach()

    weight = module.weight
    weight.save_to_state_dict = functools.partial(save, weight)
    try:
        return original(*args, **kwargs)
    finally:
        del weight.save_to_state_dict
