"""Turns an origin's addresses into the names that a user knows: a model, a module's path, a line and tags."""

import contextlib
import gc
import os
import re
import sys
import sysconfig
import threading
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mmgp.native.ledger import Module, Origin

_MOST_TAGS = 10_000
_MOST_PATHS = 500_000
_OWN_FOLDER = str(Path(__file__).parents[2]) + os.sep
_DEMO_FOLDER = _OWN_FOLDER + "cli" + os.sep + "demo"
_STANDARD_FOLDER = sysconfig.get_path("stdlib") + os.sep
_PACKAGES = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")


class _Place(NamedTuple):
    class_address: int
    model: str
    path: str
    root: "weakref.ref[Any]"


class Names:
    def __init__(self) -> None:
        self.edition = 0  # It rises when a name may have changed.
        self._places: dict[int, _Place] = {}
        self._tags: list[tuple[str, ...]] = [()]
        self._tag_numbers: dict[tuple[str, ...], int] = {}
        self._lock = threading.Lock()

    def name_models(self, models: Mapping[str, Any]) -> None:
        """A model inside another keeps its own name."""
        for name, model in sorted(models.items(), key=lambda each: -sum(1 for _ in each[1].modules())):
            self._learn(name, model, overrules=True)
        self.edition += 1

    def tag_within(self, outer: int, name: str) -> int:
        tags = (*self._tags[outer], name)
        if tags not in self._tag_numbers:
            with self._lock:
                if len(self._tags) >= _MOST_TAGS:
                    return outer
                self._tags.append(tags)
                self._tag_numbers[tags] = len(self._tags) - 1
        return self._tag_numbers[tags]

    def discover(self, origins: Iterable[Origin]) -> None:
        """Finds the models that nobody has named. An address alone is not safe to follow, so the collector is asked."""
        unknown = {each.outer for each in origins if each.outer.address and not self._is_current(each.outer)}
        base = getattr(sys.modules.get("torch.nn"), "Module", None)
        if unknown and base:
            wanted = {each.class_address for each in unknown}
            addresses = {each.address for each in unknown}
            classes = [each for each in _family_of(base) if id(each) in wanted]
            found = [each for each in gc.get_referrers(*classes) if id(each) in addresses and type(each) in classes]
            for model in sorted(found, key=lambda each: -_size_of(each)):
                with contextlib.suppress(RuntimeError, AttributeError):  # Another thread is building it.
                    self._learn(type(model).__name__, model, overrules=False)

    def describe(self, origin: Origin) -> dict[str, Any]:
        place = self._place_of(origin.inner)
        frames = [(file, f"{_short(file)}:{line} in {function}") for file, function, line in origin.frames]
        outside_torch = [text for file, text in frames if not _is_plumbing(file)]
        own = [text for file, text in frames if not _is_plumbing(file) and not _PACKAGES.match(file)]
        return {
            "model": place.model if place else origin.outer.class_name,
            "module": place.path if place else origin.inner.class_name * (origin.inner != origin.outer),
            "class": origin.inner.class_name,
            "line": next(
                iter(outside_torch or (text for _, text in frames)), "no Python code: backward(), or a native thread"
            ),
            "caller": next(iter(own), ""),
            "tags": list(self._tags[origin.tag]),
            "stack": [text for _, text in frames],
        }

    def _place_of(self, module: Module) -> _Place | None:
        place = self._places.get(module.address)
        return place if place and place.class_address == module.class_address else None

    def _is_current(self, module: Module) -> bool:
        place = self._place_of(module)
        return place is not None and place.root() is not None

    def _learn(self, name: str, model: Any, overrules: bool) -> None:
        if len(self._places) > _MOST_PATHS:
            self._places = {address: each for address, each in self._places.copy().items() if each.root() is not None}
        root = weakref.ref(model)
        for path, module in list(model.named_modules()):
            if overrules or not self._is_current(Module(id(module), id(type(module)), "")):
                self._places[id(module)] = _Place(id(type(module)), name, path, root)


def _size_of(model: Any) -> int:
    try:
        return sum(1 for _ in model.modules())
    except (RuntimeError, AttributeError):
        return 0


def _family_of(base: type) -> list[type]:
    family = [base]
    for member in family:
        family += type.__subclasses__(member)
    return family


def _is_plumbing(file: str) -> bool:
    torch_folder = os.path.dirname(getattr(sys.modules.get("torch"), "__file__", None) or _OWN_FOLDER) + os.sep
    is_standard = file.startswith((_STANDARD_FOLDER, "<frozen")) and not _PACKAGES.match(file)
    return is_standard or (file.startswith((torch_folder, _OWN_FOLDER)) and not file.startswith(_DEMO_FOLDER))


def _short(file: str) -> str:
    """A notebook's cell has a made-up file, of which only IPython knows the number."""
    with contextlib.suppress(KeyError, AttributeError, TypeError):
        return " ".join(sys.modules["IPython"].get_ipython().compile.format_code_name(file))
    return _PACKAGES.sub("", file)


NAMES = Names()
