"""Turns an origin's addresses and numbers into the names that a user knows: a model, a module's path, and tags."""

import functools
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mmgp._telemetry.event_format import clean
from mmgp.native.ledger import Module

_MOST_TAGS = 10_000
_MOST_DEAD_PLACES = 200_000
# A model inside one of these is known by its own class.
_WRAPPERS = ("DataParallel", "DistributedDataParallel", "OptimizedModule")


@dataclass(eq=False)
class Model:
    name: str
    root: weakref.ref[Any]
    is_named: bool


class Name(NamedTuple):
    model: str
    path: str


@dataclass(eq=False, slots=True)
class _Place:
    class_address: int
    model: Model
    path: str
    watch: weakref.ref[Any] | None = None
    until: float = math.inf  # This becomes the ledger's epoch when the module is destroyed.


class Names:
    def __init__(self) -> None:
        self.version = 0  # This number rises whenever a name has changed.
        self.forget_modules: Callable[[Sequence[int]], int] = lambda modules: 0
        self._living: dict[int, _Place] = {}  # The keys are addresses.
        self._dead: dict[int, tuple[_Place, ...]] = {}  # These have lived at each address, the oldest first.
        self._dead_count = 0
        self._tags: list[tuple[str, ...]] = [()]
        self._tag_numbers: dict[tuple[str, ...], int] = {}
        self._lock = threading.Lock()

    def name_models(self, models: Mapping[str, Any]) -> None:
        """Gives the models their names. A model inside another keeps its own name."""
        for name, root in sorted(models.items(), key=lambda each: -len(modules_of(each[1]))):
            model = Model(clean(name), weakref.ref(root), is_named=True)
            for path, module in modules_of(root):
                self._place(module, model, path)

    def name_by_class(self, found: Sequence[Any]) -> None:
        """Takes those of the modules that are inside no other as models. Models that have a name keep it."""
        # torch.compile traces a model into graphs, whose allocations count for the model that runs them.
        modules = [each for each in found if type(each).__name__ not in _WRAPPERS and not _is_a_trace(each)]
        inner = {id(child) for each in modules for _, child in _children_of(each)}
        trees = sorted((modules_of(each) for each in modules if id(each) not in inner), key=len, reverse=True)
        taken: set[int] = set()  # A module that two models share belongs to the larger.
        for tree in trees:
            root = tree[0][1]
            model = self.model_of(root)
            if model is None or model.root() is not root:
                model = Model(self._name_for(tree), weakref.ref(root), is_named=False)
            self._place_unless_named(((path, each) for path, each in tree if id(each) not in taken), model)
            taken.update(id(each) for _, each in tree)
        for wrapper in (each for each in found if type(each).__name__ in _WRAPPERS):
            if wrapped := next(filter(None, (self.model_of(each) for _, each in modules_of(wrapper)[1:])), None):
                self._place_unless_named([("", wrapper)], wrapped)

    def models(self) -> list[Model]:
        return list(dict.fromkeys(place.model for place in self._living.copy().values()))

    def model_of(self, module: Any) -> Model | None:
        place = self._living.get(id(module))
        return place.model if place else None

    def name_of(self, module: Module, epoch: int) -> Name | None:
        """Returns the name of the module that was at this address in this epoch."""
        place = self._living.get(module.address)
        if dead := self._dead.get(module.address):
            place = next((each for each in dead if epoch < each.until), place)
        return Name(place.model.name, place.path) if place and place.class_address == module.class_address else None

    def tag_within(self, outer: int, name: str) -> int:
        tags = (*self._tags[outer], clean(name))
        if tags not in self._tag_numbers:
            with self._lock:
                if len(self._tags) >= _MOST_TAGS:
                    return outer
                self._tags.append(tags)
                self._tag_numbers[tags] = len(self._tags) - 1
        return self._tag_numbers[tags]

    def tags(self, number: int) -> tuple[str, ...]:
        return self._tags[number]

    def _name_for(self, tree: list[tuple[str, Any]]) -> str:
        """Returns the root's class. A model with layers and weights is numbered apart from living ones of that name."""
        name, own = type(tree[0][1]).__name__, {id(each) for _, each in tree}
        if len(tree) == 1 or not any(vars(each).get("_parameters") for _, each in tree):
            return name
        roots = ((each.name, each.root()) for each in self.models())
        used = {known for known, root in roots if root is not None and id(root) not in own}
        numbered = (f"{name} ({number})" for number in itertools.count(2))
        return next(each for each in itertools.chain([name], numbered) if each not in used)

    def _place_unless_named(self, modules: Iterable[tuple[str, Any]], model: Model) -> None:
        for path, module in modules:
            present = self.model_of(module)
            if present is None or present is model or not present.is_named or present.root() is None:
                self._place(module, model, path)

    def _place(self, module: Any, model: Model, path: str) -> None:
        address, path = id(module), clean(path)
        before = self._living.get(address)
        if before and (before.model, before.path, before.class_address) == (model, path, id(type(module))):
            return
        watch = before.watch if before else weakref.ref(module, functools.partial(self._on_destroyed, address))
        self._living[address] = _Place(id(type(module)), model, path, watch)
        self.version += 1

    def _on_destroyed(self, address: int, unused: object) -> None:
        if self._dead_count > _MOST_DEAD_PLACES:
            self._dead, self._dead_count = {}, 0
        if place := self._living.get(address):
            place.until = self.forget_modules([address])
            self._dead[address] = (*self._dead.get(address, ()), place)
            self._dead_count += 1
            del self._living[address]


def modules_of(root: Any) -> list[tuple[str, Any]]:
    """Works like `named_modules`, but runs none of the model's code. That may fail, as while it is being built."""
    found: dict[int, tuple[str, Any]] = {}
    waiting = [("", root)]
    while waiting:
        path, module = entry = waiting.pop()
        if id(module) not in found:
            found[id(module)] = entry
            waiting += [(f"{path}.{name}" if path else name, child) for name, child in reversed(_children_of(module))]
    return list(found.values())


def _children_of(module: Any) -> list[tuple[str, Any]]:
    children = list(getattr(module, "__dict__", {}).get("_modules", {}).items())
    return [(name, child) for name, child in children if child is not None]


def _is_a_trace(module: Any) -> bool:
    return "_graph" in vars(module) and not vars(module).get("_parameters") and not _children_of(module)


NAMES = Names()
