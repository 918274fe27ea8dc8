"""Gives models their placeholders, plans and hooks, keeps those up to date as the models change, and removes them."""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from mmgp import mapped, runtime
from mmgp.offload.execution import conversion, hooks
from mmgp.offload.execution.compiled import CompiledCalls
from mmgp.offload.execution.hook_point import HookPoint
from mmgp.offload.execution.model import OffloadedModel
from mmgp.offload.execution.scheduler import Scheduler
from mmgp.offload.options import Options
from mmgp.offload.transfer import pinning
from mmgp.offload.transfer.uploader import Uploader
from mmgp.offload.weights import discovery, grouping, swap

# A module's hooks keep its attachment alive.
_ATTACHMENTS: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[Attachment]]" = weakref.WeakKeyDictionary()


class Attachment:
    """Serves the models of one manager. A model that has changed is *stale*, and is planned anew at the next call."""

    def __init__(self, models: Mapping[str, nn.Module], options: Options, uploader: Uploader) -> None:
        self.device = uploader.gpu.device
        self.scheduler = Scheduler(uploader, self._refresh)
        self.scheduler.models = [
            OffloadedModel(name, model, options.models[name], uploader, self.scheduler.copies)
            for name, model in models.items()
        ]
        self.parked: set[nn.Module] = set()
        self._options = options
        self._uploader = uploader
        self._cap = int(options.ram_share * uploader.gpu.total_ram())
        self._modules: dict[nn.Module, None] = {}  # These have been given placeholders, and may have left the models.
        self._hooks: dict[nn.Module, list[hooks.Hook]] = {}
        self._compiled: list[nn.Module] = []
        self._converting: Callable[..., Any] | None = None

    def attach(self) -> int:
        """Returns the bytes that stay on the GPU."""
        staying = self._plan(self.scheduler.models, self._options.is_verbose)
        for model in self.scheduler.models:
            for block in discovery.blocks_to_compile(model.module) if model.options.compiled else ():
                if block._compiled_call_impl is None:
                    self._compiled.append(block)
                    block.compile()
        return staying

    def detach(self) -> None:
        """Undoes `attach`, or as much of it as was done. It can be repeated after an interruption."""
        models = self.scheduler.models
        self.scheduler.unload(models)
        self._uploader.staging = None
        self.adopt(list(self.parked))  # Their tensors lie in pinned RAM too.
        modules = list(dict.fromkeys([*self._modules, *_modules_of(models)]))
        for model in models:
            pinning.unpin(model.name, grouping.slices_of(list(model.module.modules())), self._options.is_verbose)
        swap.restore(modules)
        swap.move_cached_to_cpu(modules)
        for block in self._compiled:
            vars(block).pop("_compiled_call_impl", None)
        self._unhook(list(self._hooks))
        for model in models:
            model.forget_weights()
        self._modules, self._compiled, self.parked, self.scheduler.models = {}, [], set(), []
        self.scheduler.compiled_calls.clear()

    def invalidate(self, modules: list[nn.Module]) -> None:
        """Evicts the models that have any of these modules, and lets go of their weights."""
        changed = set(modules)
        self._dissolve([each for each in self.scheduler.models if not changed.isdisjoint(each.weights.layers_of)])

    def unpark(self, modules: list[nn.Module]) -> None:
        self.invalidate(modules)
        self.parked.difference_update(modules)
        self._map([each for each in self.scheduler.models if each.is_stale], is_verbose=False)
        self.adopt(modules)

    def adopt(self, modules: list[nn.Module]) -> int:
        """Offloads what is not yet offloaded in these modules. Returns the bytes that stay on the GPU."""
        self._modules.update(dict.fromkeys(modules))
        with torch.inference_mode(False), torch.no_grad():
            return swap.to_placeholders(modules, self._uploader.gpu, self.scheduler)

    def change(self, module: nn.Module, work: Callable[[], None]) -> None:
        """Runs `work`, which may add or remove tensors and replace `forward` anywhere under the module."""

        def without_hooks() -> None:
            modules = list(module.modules())
            self.invalidate(modules)
            try:
                self._unhook(modules)
                work()
            finally:
                self._hook(self.scheduler.models)
            self._refresh()

        if self.scheduler.is_running:
            raise RuntimeError("A model's adapters cannot be loaded or unloaded while one of the models runs.")
        self.scheduler.exclusively(without_hooks)

    def _dissolve(self, models: list[OffloadedModel]) -> list[OffloadedModel]:
        """Also takes the models that share a weight with these, and returns them all."""
        groups = {group for each in models for group in each.weights.groups}
        sharing = [
            each for each in self.scheduler.models if each in models or not groups.isdisjoint(each.weights.groups)
        ]
        if len(sharing) > len(models):
            return self._dissolve(sharing)
        for model in sharing:
            model.is_stale = True
        self.scheduler.unload(sharing)
        for model in sharing:
            model.forget_weights()
        return sharing

    def _refresh(self) -> None:
        stale = [each for each in self.scheduler.models if each.is_stale]
        # A change may have tied a weight to one of another model.
        slices = set(grouping.slices_of(_modules_of(stale)))
        stale += [
            each
            for each in self.scheduler.models
            if not each.is_stale and any(not slices.isdisjoint(group.slices) for group in each.weights.groups)
        ]
        with torch.inference_mode(False), torch.no_grad():
            self._plan(self._dissolve(stale), is_verbose=False)

    def _plan(self, models: list[OffloadedModel], is_verbose: bool) -> int:
        by_name = {each.name: each.module for each in models}
        self._hook(models)
        self._map(models, is_verbose)
        staying = self.adopt([each for each in _modules_of(models) if each not in self.parked])
        weights = grouping.group_weights(by_name)
        for model in models:
            model.set_weights(weights[model.name])
        everything = {each.name: each.weights for each in self.scheduler.models}
        pinning.pin(self._uploader, everything, list(weights), self._options, self._cap)
        self._uploader.gpu.synchronize()  # The small buffers may next be read on any stream.
        self._uploader.gpu.empty_cache()  # A model may have come from the GPU.
        for model in models:
            self.scheduler.compiled_calls[model] = CompiledCalls(model, self._hooks)
            model.is_stale = False
        return staying

    def _map(self, models: list[OffloadedModel], is_verbose: bool) -> None:
        """Carries out `map_in_ram`, except in a model that is parked or whose marked weights have been offloaded."""

        def can_be_mapped(model: nn.Module) -> bool:
            marked = (weight for each in model.modules() if runtime.is_marked(each) for weight in each.parameters())
            return self.parked.isdisjoint(model.modules()) and not any(map(swap.is_offloaded, marked))

        chosen = {each.name: each.module for each in models if can_be_mapped(each.module)}
        mapped.map_parameters(chosen, max(self._cap, 1), int(is_verbose))

    def _hook(self, models: list[OffloadedModel]) -> None:
        """Hooks the modules that have no hooks yet."""
        hooked = {each: set(discovery.modules_with_weights(each.module)) for each in models}
        members = {each: set(each.module.modules()) for each in self.scheduler.models}
        # A module of a model that is nested in another one belongs to the inner, smaller model first.
        by_size = sorted(members, key=lambda each: len(members[each]))
        roots = {each.module for each in by_size}
        for model in models:
            for path, module in model.module.named_modules(prefix=model.name):
                if module in hooked[model] and module not in self._hooks:
                    owners = [each for each in by_size if module in members[each]]
                    names = hooks.entry_points(path, module, is_model=module in roots)
                    points = {name: HookPoint(module, owners, name != "generate") for name in names}
                    made = hooks.make(self.scheduler, module, points, functools.partial(self._apply, path, module))
                    _ATTACHMENTS[module], self._hooks[module] = weakref.ref(self), made
                    for hook in made:
                        hook.install()

    def _unhook(self, modules: list[nn.Module]) -> None:
        for module in modules:
            for hook in self._hooks.get(module, ()):
                hook.remove()
            self._hooks.pop(module, None)
            _ATTACHMENTS.pop(module, None)

    def _apply(self, path: str, module: nn.Module, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Replaces `Module._apply`. The outermost call converts the weights of all submodules."""
        convert = args[0] if args else kwargs["fn"]

        recurse = kwargs.get("recurse", all(args[1:]))

        def apply_to_rest(rest: conversion.Convert) -> None:
            before = self._converting
            try:
                self._converting = rest
                original(rest, *args[1:], **{name: each for name, each in kwargs.items() if name != "fn"})
            finally:
                self._converting = before

        def run() -> None:
            if convert is self._converting or self.scheduler.is_running:
                original(*args, **kwargs)
            else:
                conversion.apply(self, path, list(module.modules()) if recurse else [module], convert, apply_to_rest)

        self.scheduler.exclusively(run)
        return module


def _modules_of(models: list[OffloadedModel]) -> list[nn.Module]:
    return list(dict.fromkeys(module for each in models for module in each.module.modules()))


def change(model: nn.Module, work: Callable[[], None]) -> None:
    """Does what `Attachment.change` does if the model is offloaded, and otherwise only runs `work`."""
    attachment = next((found for each in model.modules() if (found := _ATTACHMENTS.get(each, lambda: None)())), None)
    if attachment is None:
        work()
    else:
        attachment.change(model, work)


def is_attached(module: nn.Module) -> bool:
    return module in _ATTACHMENTS
