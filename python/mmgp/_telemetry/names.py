"""Turns an origin's addresses into the names that a user knows: a model, a module's path, a line and tags."""

import contextlib
import functools
import gc
import math
import os
import re
import sys
import sysconfig
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mmgp._telemetry.event_format import clean
from mmgp.native.ledger import Module, Origin

_NO_STACK = "no Python code: backward(), or a native thread"
_IDLE_PER_SEARCH = 400
_MOST_TAGS = 10_000
_MOST_PATHS = 500_000
# Paths are compared after `normcase`: on Windows, one folder has many spellings.
_OWN_FOLDER = os.path.normcase(Path(__file__).parents[1]) + os.sep
_DEMO_FOLDER = _OWN_FOLDER + "cli" + os.sep + "demo"
_STANDARD_FOLDER = os.path.normcase(sysconfig.get_path("stdlib")) + os.sep
_PACKAGES = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")


class _Model:
    def __init__(self, name: str) -> None:
        self.name = name
        self.until = math.inf  # This becomes the ledger's epoch when the model is destroyed.


class _Place(NamedTuple):
    class_address: int
    model: _Model
    path: str


class Names:
    def __init__(self) -> None:
        self.version = 0  # This number rises whenever a name may have changed.
        self.searches = 0
        self.forget_modules: Callable[[Sequence[int]], int] = lambda modules: 0
        # For each address, this lists the modules that have lived there, oldest first.
        self._places: dict[int, tuple[_Place, ...]] = {}
        self._place_count = 0
        self._last_search = (-math.inf, 0.0)  # This holds the last search's end time and its duration.
        self._tags: list[tuple[str, ...]] = [()]
        self._tag_numbers: dict[tuple[str, ...], int] = {}
        self._lock = threading.Lock()

    def name_models(self, models: Mapping[str, Any]) -> None:
        """Gives the models their names. A model inside another keeps its own name."""
        for name, model in sorted(models.items(), key=lambda each: -_size_of(each[1])):
            self._learn(name, model, overrules=True)
        self.version += 1

    def tag_within(self, outer: int, name: str) -> int:
        tags = (*self._tags[outer], clean(name))
        if tags not in self._tag_numbers:
            with self._lock:
                if len(self._tags) >= _MOST_TAGS:
                    return outer
                self._tags.append(tags)
                self._tag_numbers[tags] = len(self._tags) - 1
        return self._tag_numbers[tags]

    def discover(self, origins: Iterable[Origin], patience: float) -> bool:
        """Finds the models that nobody has named, and returns whether it has done so.

        An address is not safe to dereference, so the garbage collector is asked for the objects. That halts every
        thread, so the search is skipped if the last one was recent, but for at most `patience` seconds.
        """
        unknown = {each.outer for each in origins if each.outer.address and not self._place_of(each.outer, each.epoch)}
        base = getattr(sys.modules.get("torch.nn"), "Module", None)
        if unknown and base:
            start, (end, length) = time.monotonic(), self._last_search
            if start - end < min(patience, _IDLE_PER_SEARCH * length):
                return False
            wanted = {each.class_address for each in unknown}
            addresses = {each.address for each in unknown}
            classes = [each for each in _subclasses_of(base) if id(each) in wanted]
            found = [each for each in gc.get_referrers(*classes) if id(each) in addresses and type(each) in classes]
            for model in sorted(found, key=lambda each: -_size_of(each)):
                # Another thread may still be building the model.
                with contextlib.suppress(RuntimeError, AttributeError):
                    self._learn(type(model).__name__, model, overrules=False)
            self._last_search = (time.monotonic(), time.monotonic() - start)
            self.searches += 1
        return True

    def describe(self, origin: Origin) -> dict[str, Any]:
        place = self._place_of(origin.inner, origin.epoch)
        frames = [_frame(*frame) for frame in origin.frames]
        line = min(frames, key=lambda frame: frame.is_framework).text if frames else _NO_STACK
        return {
            "model": place.model.name if place else origin.outer.class_name,
            "module": place.path if place else origin.inner.class_name * (origin.inner != origin.outer),
            "class": origin.inner.class_name,
            "line": line,
            "caller": next((frame.text for frame in frames if not frame.is_framework and not frame.is_installed), ""),
            "tags": list(self._tags[origin.tag]),
            "stack": [frame.text for frame in frames],
        }

    def _place_of(self, module: Module, epoch: int) -> _Place | None:
        place = next((each for each in self._places.get(module.address, ()) if epoch < each.model.until), None)
        return place if place and place.class_address == module.class_address else None

    def _learn(self, name: str, root: Any, overrules: bool) -> None:
        if self._place_count > _MOST_PATHS:
            living = ((address, each[-1]) for address, each in self._places.copy().items())
            self._places = {address: (last,) for address, last in living if last.model.until == math.inf}
            self._place_count = 0
        model, addresses = _Model(clean(name)), []
        for path, module in list(root.named_modules()):
            places = self._places.get(id(module), ())
            dead = tuple(each for each in places if each.model.until < math.inf)
            if overrules or dead == places or places[-1].class_address != id(type(module)):
                self._places[id(module)] = (*dead, _Place(id(type(module)), model, clean(path)))
                addresses.append(id(module))
        if addresses:
            self._place_count += len(addresses)
            weakref.finalize(root, self._on_model_destroyed, model, addresses).atexit = False

    def _on_model_destroyed(self, model: _Model, addresses: Sequence[int]) -> None:
        model.until = self.forget_modules(addresses)


class _Frame(NamedTuple):
    text: str
    is_framework: bool
    is_installed: bool


@functools.lru_cache(maxsize=1 << 14)
def _frame(file: str, function: str, line: int) -> _Frame:
    return _Frame(clean(f"{_short(file)}:{line} in {function}"), _is_framework(file), bool(_PACKAGES.match(file)))


def _size_of(model: Any) -> int:
    try:
        return sum(1 for _ in model.modules())
    except (RuntimeError, AttributeError):
        return 0


def _subclasses_of(base: type) -> list[type]:
    family = [base]
    for member in family:
        family += type.__subclasses__(member)
    return family


def _is_framework(file: str) -> bool:
    file = os.path.normcase(file)
    torch_file = os.path.normcase(getattr(sys.modules.get("torch"), "__file__", None) or _OWN_FOLDER)
    torch_folder = os.path.dirname(torch_file) + os.sep
    is_standard = file.startswith((_STANDARD_FOLDER, "<frozen")) and not _PACKAGES.match(file)
    return is_standard or (file.startswith((torch_folder, _OWN_FOLDER)) and not file.startswith(_DEMO_FOLDER))


def _short(file: str) -> str:
    """Shortens a file's path. A notebook's cell gets its number, which only IPython knows."""
    with contextlib.suppress(KeyError, AttributeError, TypeError):
        return " ".join(sys.modules["IPython"].get_ipython().compile.format_code_name(file))
    short = _PACKAGES.sub("", file)
    with contextlib.suppress(OSError):  # The working directory may have been deleted.
        here = os.getcwd() + os.sep
        if os.path.normcase(short[: len(here)]) == os.path.normcase(here):
            return short[len(here) :]
    return short


NAMES = Names()
