"""Runs a script or a module in this process, as Python itself would."""

import argparse
import builtins
import importlib.util
import itertools
import os
import sys
from importlib.abc import InspectLoader
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType


def is_script(path: str) -> bool:
    """Returns whether to run the file as Python. A file of no evident kind is a script, unless it is a program."""
    if not os.path.isfile(path):
        return False
    if Path(path).suffix.lower() in (".py", ".pyw"):
        return True
    if Path(path).suffix == ".sh":
        return False
    with open(path, "rb") as file:
        first_line = file.readline(256)
    if first_line.startswith(b"#!"):
        return b"python" in first_line
    if os.name == "nt":
        return Path(path).suffix.lower() not in (".exe", ".com", ".bat", ".cmd")
    return not os.access(path, os.X_OK) or b"\0" not in first_line


def load(parser: argparse.ArgumentParser, target: str, is_module: bool) -> tuple[ModuleType, CodeType]:
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
    if is_module:
        spec = _find_module(target)
        code = spec.loader.get_code(spec.name) if spec and isinstance(spec.loader, InspectLoader) else None
        if spec is None or code is None:
            parser.error(f"there is no module {target} that can be run")
        main = importlib.util.module_from_spec(spec)
        sys.argv[0] = spec.origin or target
    else:
        main = ModuleType("__main__")
        main.__file__ = os.path.abspath(target)
        main.__loader__ = SourceFileLoader("__main__", main.__file__)
        code = compile(Path(target).read_bytes(), main.__file__, "exec", dont_inherit=True)
    return main, code


def sets_variables_first(code: CodeType) -> bool:
    """Returns whether the program uses `os.environ` before it names torch, and does not use mmgp itself.

    PyTorch reads many variables as it is imported, so such a program must be the first to import it.
    """
    before_torch = itertools.takewhile(lambda name: name.partition(".")[0] != "torch", code.co_names)
    return "environ" in before_torch and not _names_mmgp(code)


def _names_mmgp(code: CodeType) -> bool:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return any(name.partition(".")[0] == "mmgp" for name in code.co_names) or any(map(_names_mmgp, inner))


def run(main: ModuleType, code: CodeType) -> None:
    # Unlike runpy's, this module stays `__main__` for the threads and exit handlers that outlive its last line.
    main.__name__ = "__main__"
    vars(main)["__builtins__"] = builtins
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main  # Spawned workers know it by the second name.
    exec(code, vars(main))


def _find_module(name: str) -> ModuleSpec | None:
    try:
        spec = importlib.util.find_spec(name) if name.partition(".")[0] else None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # The module exists, but one of its own imports failed.
            raise
        return None
    return _find_module(f"{name}.__main__") if spec and spec.submodule_search_locations is not None else spec
