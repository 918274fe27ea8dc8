"""Turns an origin's addresses and numbers into the names that a user knows: a model, a module's path, and tags."""

import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mmgp._telemetry.event_format import clean
from mmgp.native.ledger import Module

_MOST_TAGS = 10_000
_MOST_PATHS = 500_000
# A model inside one of these is known by its own class.
_WRAPPERS = ("DataParallel", "DistributedDataParallel", "OptimizedModule")


class Model:
    def __init__(self, name: str, root: Any, is_named: bool) -> None:
        self.name = name
        self.root = weakref.ref(root)
        self.is_named = is_named
        self.until = math.inf  # This becomes the ledger's epoch when the model is destroyed.


class Place(NamedTuple):
    class_address: int
    model: Model
    path: str


class Names:
    def __init__(self) -> None:
        self.version = 0  # This number rises whenever a name has changed.
        self.forget_modules: Callable[[Sequence[int]], int] = lambda modules: 0
        # For each address, this lists the modules that have lived there, oldest first.
        self._places: dict[int, tuple[Place, ...]] = {}
        self._place_count = 0
        self._models: dict[Model, list[int]] = {}  # These are the living ones, with their modules' addresses.
        self._tags: list[tuple[str, ...]] = [()]
        self._tag_numbers: dict[tuple[str, ...], int] = {}
        self._lock = threading.Lock()

    def name_models(self, models: Mapping[str, Any]) -> None:
        """Gives the models their names. A model inside another keeps its own name."""
        for name, model in sorted(models.items(), key=lambda each: -len(modules_of(each[1]))):
            self._learn(clean(name), model, is_named=True)

    def name_by_class(self, modules: Iterable[Any]) -> None:
        """Takes those of the modules that are inside no other as models. Models that have a name keep it."""
        found = list(modules)
        # torch.compile traces a model into graphs, whose allocations count for the model that runs them.
        modules = [each for each in found if type(each).__name__ not in _WRAPPERS and not _is_a_trace(each)]
        inner = {id(child) for each in modules for child in list(vars(each).get("_modules", {}).values())}
        taken: set[int] = set()
        for root in sorted(
            (each for each in modules if id(each) not in inner), key=lambda each: -len(modules_of(each))
        ):
            self._learn(type(root).__name__, root, is_named=False, taken=taken)
        for wrapper in (each for each in found if type(each).__name__ in _WRAPPERS):
            wrapped = (self.model_of(each) for _, each in modules_of(wrapper)[1:])
            if model := next(filter(None, wrapped), None):
                self._place(wrapper, Place(id(type(wrapper)), model, ""), overrules=False)

    def models(self) -> list[Model]:
        return list(self._models)

    def place_of(self, module: Module, epoch: float) -> Place | None:
        place = next((each for each in self._places.get(module.address, ()) if epoch < each.model.until), None)
        return place if place and place.class_address == module.class_address else None

    def model_of(self, module: Any) -> Model | None:
        places = self._places.get(id(module), ())
        return places[-1].model if places and places[-1].model.until == math.inf else None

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

    def _learn(self, name: str, root: Any, is_named: bool, taken: set[int] | None = None) -> None:
        """Places a model's modules, except those that are `taken` by a larger model."""
        if self._place_count > _MOST_PATHS:
            living = ((address, each[-1]) for address, each in self._places.copy().items())
            self._places = {address: (last,) for address, last in living if last.model.until == math.inf}
            self._place_count = 0
        model = self.model_of(root)
        if model is None or model.root() is not root or (is_named and (model.name, model.is_named) != (name, True)):
            model = Model(name, root, is_named)
        for path, module in modules_of(root):
            if taken is not None:
                if id(module) in taken:
                    continue
                taken.add(id(module))
            self._place(module, Place(id(type(module)), model, clean(path)), overrules=is_named)

    def _place(self, module: Any, place: Place, overrules: bool) -> None:
        places = self._places.get(id(module), ())
        dead = tuple(each for each in places if each.model.until < math.inf)
        living = places[-1] if dead != places else None
        if living == place:
            return
        if living and living.model.is_named and not overrules and living.class_address == place.class_address:
            return
        if (root := place.model.root()) is None:
            return
        if place.model not in self._models:
            self._models[place.model] = []
            weakref.finalize(root, self._on_model_destroyed, place.model).atexit = False
        self._models[place.model].append(id(module))
        self._places[id(module)] = (*dead, place)
        self._place_count += 1
        self.version += 1

    def _on_model_destroyed(self, model: Model) -> None:
        model.until = self.forget_modules(self._models.pop(model))


def _is_a_trace(module: Any) -> bool:
    return "_graph" in vars(module) and not vars(module).get("_parameters") and not vars(module).get("_modules")


def modules_of(root: Any) -> list[tuple[str, Any]]:
    """Lists a model's modules with their paths. It lists none while another thread is building the model."""
    with contextlib.suppress(RuntimeError, AttributeError):
        return list(root.named_modules())
    return []


NAMES = Names()
