"""Lets `torch.compile` see ordinary modules with ordinary weights.

Dynamo compiles the frames that start while its callback is set. A hook's frame is exempt: it takes the callback away,
brings all weights under its module to the GPU, and sets the callback again for the module's own frame. So the graph has
no trace of offloading, and serves every block of that kind.
"""

import types
import warnings
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch._dynamo import OptimizedModule

from mmgp import wrappers
from mmgp.offload.execution.hook_point import HookPoint
from mmgp.offload.execution.model import OffloadedModel
from mmgp.offload.weights.device_copy import DeviceWeight
from mmgp.offload.weights.formats import format_of
from mmgp.offload.weights.formats.base import WeightFormat
from mmgp.offload.weights.groups import Slot, WeightGroup

set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame

OTHER_WAY = (
    "Compile its blocks instead, with profile(..., compile=True) or compile_repeated_blocks(fullgraph=True), "
    "or leave out fullgraph=True."
)


@dataclass(frozen=True)
class ToCompile:
    """A method that was called while Dynamo's callback was set. Calling it runs it uncompiled."""

    function: Callable[..., Any]
    callback: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class Hideable(Protocol):
    def hide(self) -> None: ...

    def show(self) -> None: ...


class _Region(NamedTuple):
    """All that lies under a module that is compiled as one."""

    layers: list[WeightGroup]
    slots: list[Slot]
    modules: set[nn.Module]
    hooks: list[Hideable]
    is_large: bool
    quantized: list[tuple[WeightFormat, torch.Tensor]]


class CompiledCalls:
    """Runs the compiled calls of one model. It is made anew whenever the model is planned."""

    def __init__(self, model: OffloadedModel, hooks: Mapping[nn.Module, Sequence[Hideable]]) -> None:
        self.inherited: Any = None  # This is the callback of a running call that was too large to compile as one.
        self._model = model
        self._hooks = hooks
        self._held: Collection[nn.Module] = ()  # The running compiled call has brought all weights of these.
        self._regions: dict[nn.Module, _Region] = {}

    def wants(self, point: HookPoint) -> bool:
        """Returns whether a call inherits the callback of an enclosing one, or is about to set one itself."""
        if isinstance(point.module, OptimizedModule):
            return True
        return self.inherited is not None and (point.module in self._model.blocks or not self._model.streams)

    def call(
        self, point: HookPoint, method: ToCompile, args: Any, kwargs: Any, acquire: Callable[[WeightGroup], object]
    ) -> Any:
        """Runs a method compiled, or else its blocks. The caller releases what `acquire` has brought."""
        if point.module in self._held:  # The graph of the enclosing call has a break.
            return _run(method, args, kwargs)
        region = self._regions.get(point.module) or self._regions.setdefault(point.module, self._region(point.module))
        if not point.is_step or (self._model.streams and region.is_large):
            for group in self._model.weights.layers_of.get(point.module, ()) if point.is_step else ():
                acquire(group)
            return self._call_in_parts(method, args, kwargs)
        self._model.note_compiled(point.module)
        for group in region.layers:
            acquire(group)
        records_grad = torch.is_grad_enabled()
        found = [(slot.table, slot.key, slot.table.get(slot.key)) for slot in region.slots]
        swaps = [
            (table, key, each, each.plain(records_grad)) for table, key, each in found if isinstance(each, DeviceWeight)
        ]
        held_before = self._held
        try:
            self._held = region.modules
            for table, key, _, plain in swaps:
                table[key] = plain
            for hook in region.hooks:
                hook.hide()
            for weight_format, weight in region.quantized:
                weight_format.unguard(weight)
            return _run(method, args, kwargs)
        finally:
            self._held = held_before
            for hook in region.hooks:
                hook.show()
            for weight_format, weight in region.quantized:
                weight_format.guard(weight)
            for table, key, weight, plain in swaps:
                if table.get(key) is plain:
                    table[key] = weight

    def _call_in_parts(self, method: ToCompile, args: Any, kwargs: Any) -> Any:
        name = self._model.name
        if self._model.streams and _forbids_graph_breaks(method.callback):
            raise RuntimeError(f"{name} is streamed, so torch.compile cannot make one graph of it. {OTHER_WAY}")
        if self._model.streams and method.callback and not self._model.blocks:
            text = f"{name} is streamed and has no repeated blocks, so torch.compile leaves it uncompiled."
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        before = self.inherited
        try:
            self.inherited = method.callback
            return method(*args, **kwargs)
        finally:
            self.inherited = before

    def _region(self, module: nn.Module) -> _Region:
        weights, modules = self._model.weights, set(module.modules())
        return _Region(
            weights.layers_under(module),
            [slot for group in weights.groups for slot in group.slots if slot.module in modules],
            modules,
            # The module's own hooks stay, so that another thread that calls it waits for its turn.
            [hook for each in modules - {module} for hook in self._hooks.get(each, ())],
            self._model.is_too_large_to_compile(module),
            [(found, each) for each in module.parameters() if wrappers.is_wrapper(each) and (found := format_of(each))],
        )


def _run(method: ToCompile, args: Any, kwargs: Any) -> Any:
    function = method.function
    # Dynamo starts no graph in a frame of PyTorch's own, such as `Sequential.forward`, but it does follow a call there.
    is_followed_only = getattr(function, "__module__", "").startswith("torch.") or not hasattr(function, "__code__")
    before = set_eval_frame(method.callback)
    try:
        return _follow(function, args, kwargs) if is_followed_only else function(*args, **kwargs)
    finally:
        set_eval_frame(before)


def _follow(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


_probed: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def _forbids_graph_breaks(callback: Any) -> bool:
    """Finds out by trying one, because no release of PyTorch keeps `fullgraph` in the same place."""
    if not callback:
        return False
    if callback not in _probed:
        probe = types.FunctionType(_break_graph.__code__.replace(), globals())  # Dynamo has cached nothing for a copy.
        try:
            _run(ToCompile(probe, callback), (), {})
            _probed[callback] = False
        except torch._dynamo.exc.Unsupported:
            _probed[callback] = True
    return _probed[callback]


def _break_graph() -> None:
    torch._dynamo.graph_break()
