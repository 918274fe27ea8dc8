"""Describes a ledger's origins, and keeps the descriptions until a model is named anew."""

from collections.abc import Collection
from typing import NamedTuple

from mmgp._analysis.moments import Origin, Role
from mmgp._telemetry import stacks
from mmgp._telemetry.names import NAMES, Name
from mmgp._telemetry.stacks import Stack
from mmgp.native import ledger, ledger_abi

_MOST_KEPT = 100_000
_EMPTY_STACKS = (
    "the table of origins was full",
    "made before mmgp.install()",
    "made while small tensors had no origin",
)
_ROLES: dict[ledger_abi.Role, Role] = {
    ledger_abi.Role.WEIGHT: "weights",
    ledger_abi.Role.GRADIENT: "gradients",
    ledger_abi.Role.OPTIMIZER_STATE: "optimizer",
    ledger_abi.Role.BACKWARD: "backward",
}


class _Described(NamedTuple):
    recorded: ledger.Origin
    name: Name | None
    origin: Origin


class _Site(NamedTuple):
    """What the origins of a model's repeated blocks have in common."""

    stack: Stack
    role: Role
    is_a_copy: bool


class Describer:
    def __init__(self, source: ledger.Ledger) -> None:
        self.strangers = 0  # This counts the origins that were in a module of no known model when first described.
        self._ledger = source
        self._described: dict[int, _Described] = {}
        self._stacks: dict[int, Stack] = {}
        self._sites: dict[tuple[int, int, int, bool], _Site] = {}
        self._version = NAMES.version

    def describe(self, numbers: Collection[int]) -> dict[int, Origin]:
        if len(self._described) > _MOST_KEPT:
            self._described, self._stacks, self._sites = {}, {}, {}
        if self._version != (version := NAMES.version):
            known = self._described.copy().items()
            self._described = {number: each for number, each in known if _name_of(each.recorded) == each.name}
            self._version = version
        described = self._described
        if fresh := [number for number in numbers if number not in described]:
            described.update(zip(fresh, map(self._describe, self._ledger.origins(fresh)), strict=True))
        return {number: described[number].origin for number in numbers}

    def _describe(self, recorded: ledger.Origin) -> _Described:
        inner, outer = recorded.inner, recorded.outer
        name = NAMES.name_of(inner, recorded.epoch)
        if name is None and inner.address:
            self.strangers += 1
            name = _name_of(recorded)
        model, module = name or (outer.class_name, inner.class_name * (inner != outer))
        stack, role, is_a_copy = self._site(recorded)
        model = f"a copy of {model}" if is_a_copy else model
        names = (model, module, inner.class_name, stack.line, stack.caller, NAMES.tags(recorded.tag))
        return _Described(recorded, name, Origin(*names, role, stack.texts))

    def _site(self, recorded: ledger.Origin) -> _Site:
        has_module = bool(recorded.inner.address)
        if (site := self._sites.get(key := (recorded.stack, recorded.inner_frame, recorded.role, has_module))) is None:
            stack = self._stack(recorded.stack)
            is_a_copy = has_module and recorded.role not in _ROLES and stack.copies_in(recorded.inner_frame)
            site = self._sites[key] = _Site(stack, _role(recorded, stack), is_a_copy)
        return site

    def _stack(self, number: int) -> Stack:
        if (stack := self._stacks.get(number)) is None:
            is_empty = number < len(_EMPTY_STACKS)
            stack = self._stacks[number] = (
                Stack(_EMPTY_STACKS[number]) if is_empty else stacks.read(self._ledger.stack(number))
            )
        return stack


def _name_of(recorded: ledger.Origin) -> Name | None:
    """A module that is part of no model, such as a loss that is made for one call, counts for the one that runs it."""
    if name := NAMES.name_of(recorded.inner, recorded.epoch):
        return name
    around = NAMES.name_of(recorded.outer, recorded.epoch)
    return around and around._replace(path=".".join(filter(None, (around.path, recorded.inner.class_name))))


def _role(recorded: ledger.Origin, stack: Stack) -> Role:
    """What the census or a backward pass has found counts first, then the code, and then autograd's forward pass."""
    if recorded.role in _ROLES:
        return _ROLES[recorded.role]
    if stack.role is not None:
        return stack.role
    if recorded.inner.address and (
        stack.makes_weights_in(recorded.inner_frame) or stack.copies_in(recorded.inner_frame)
    ):
        return "weights"
    return "activations" if recorded.role == ledger_abi.Role.ACTIVATION else "other"
