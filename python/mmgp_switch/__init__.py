"""Waits for the import of torch, and then installs mmgp. mmgp.pth imports it if MMGP_INSTALL is set.

It stands apart from mmgp so that a Python that never imports torch loads nothing else.
"""

import sys

TYPE_CHECKING = False  # Importing typing would take longer than all the rest.
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class _Finder:
    """An import hook that stays until torch has really run, because libraries also look it up without importing it."""

    def __init__(self) -> None:
        self._is_asking_others = False  # Python holds its import lock around each finder.

    def find_spec(self, name: str, path: "Any" = None, target: "ModuleType | None" = None) -> "ModuleSpec | None":
        if name != "torch" or self._is_asking_others:
            return None
        self._is_asking_others = True  # Another hook of this kind would ask this one in turn.
        try:
            answers = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, answers), None)
        finally:
            self._is_asking_others = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        from mmgp import switch

        is_on = switch.is_on()  # A wrong value raises before torch is half imported.
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not _FINDER]
        if is_on:
            switch.turn_on()


_FINDER = _Finder()
sys.meta_path.insert(0, _FINDER)
