"""Lists mmgp's public names, arguments, flags, variables and routes, one on each line.

After a deliberate change, run `python tests/guards/public_api.py > tests/guards/public_api.txt`.
"""

import argparse
import contextlib
import dataclasses
import enum
import importlib
import inspect
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import mmgp
import mmgp_dashboard

MODULES = (
    "mmgp",
    "mmgp.allocator",
    "mmgp.allocator.debug",
    "mmgp.allocator.events",
    "mmgp.allocator.ram",
    "mmgp.allocator.ram_debug",
    "mmgp.dashboard",
    "mmgp.errors",
    "mmgp.mapped",
    "mmgp.offload",
    "mmgp.paging",
    "mmgp.pinned",
    "mmgp.replay",
    "mmgp.runtime",
)
COMMANDS = ("mmgp.cli", "mmgp.allocator.build", "mmgp.allocator.debug.__main__")


def lines() -> list[str]:
    found = [line for name in MODULES for line in _module(importlib.import_module(name))]
    found += [line for name in COMMANDS for line in _flags(_parser_of(importlib.import_module(name).main))]
    return sorted({*found, *_results(), *_offload_options(), *_variables(), *_routes()})


def _module(module: ModuleType) -> Iterator[str]:
    """Without `__all__`, a module's public names are the functions and classes that it defines."""
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
    for name in getattr(module, "__all__", [name for name in own if not name.startswith("_")]):
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.isfunction(value):
            yield path + _arguments(value)
        elif inspect.isclass(value) and value.__module__.startswith("mmgp"):
            if inspect.isfunction(value.__init__) and not (
                dataclasses.is_dataclass(value) or issubclass(value, enum.Enum)
            ):
                yield f"{path}.__init__{_arguments(value.__init__)}"
            yield from _members(path, value)
        else:
            yield path
        if name == "STATS":
            yield from (f"{path} has {key}" for key in value)


def _members(path: str, kind: Any) -> Iterator[str]:
    yield path
    if issubclass(kind, enum.Enum):
        yield from (f"{path}.{member.name} = {member.value}" for member in kind)
        return
    if issubclass(kind, Exception):
        yield f"{path} is a {kind.__base__.__name__}"
    for name in (*inspect.get_annotations(kind), *vars(kind)):
        if not name.startswith("_") or name in ("__enter__", "__exit__"):
            member = getattr(kind, name, None)
            yield f"{path}.{name}" + (_arguments(member) if inspect.isfunction(member) else "")


def _arguments(function: Callable[..., object]) -> str:
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def _results() -> Iterator[str]:
    """Users get objects of these classes, but never import them."""
    from mmgp.offload.manager import Manager
    from mmgp.startup import Part, Report

    yield from _members("mmgp.offload.profile()", Manager)
    yield from _members("mmgp.install()", Report)
    yield from _members("mmgp.install().parts[]", Part)


def _offload_options() -> Iterator[str]:
    from mmgp.offload import options

    return (f"mmgp.offload takes {name}" for name in options._DEFAULTS)


def _parser_of(main: Callable[[], object]) -> argparse.ArgumentParser:
    """Runs `main` until it would parse the command line."""
    patch = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
    with patch as parse, contextlib.suppress(SystemExit):
        main()
    return parse.call_args.args[0]


def _flags(parser: argparse.ArgumentParser) -> Iterator[str]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from _flags(command)
        else:
            choices = f" from {', '.join(action.choices)}" if action.choices else ""
            for name in action.option_strings or [action.dest.upper()]:
                yield f"$ {parser.prog} {name} (values: {1 if action.nargs is None else action.nargs}{choices})"


def _variables() -> Iterator[str]:
    for package in (mmgp, mmgp_dashboard):
        for path in Path(package.__path__[0]).rglob("*.py"):
            if "compiler" not in path.parent.name:  # Its MMGP_ names are macros.
                yield from (f"${name}" for name in re.findall(r'"(MMGP_[A-Z_]+)"', path.read_text(encoding="utf-8")))


def _routes() -> Iterator[str]:
    from mmgp_dashboard.app import make_app
    from mmgp_dashboard.hub import Hub

    with tempfile.TemporaryDirectory() as folder:
        app = make_app(Hub(Path(folder)), "token", lambda: None)
    for route in app.routes:
        yield from (f"{method} {route.path or '/'}" for method in getattr(route, "methods", ["GET"]))
    schema = app.openapi()
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            for each in operation.get("parameters", ()):
                if each["in"] == "query":
                    yield f"{method.upper()} {path}?{each['name']}={each['schema'].get('default')}"
    for name, model in schema["components"]["schemas"].items():
        if "ValidationError" not in name:  # FastAPI defines those.
            yield from (f"JSON {name}.{field}" for field in model.get("properties", ()))


if __name__ == "__main__":
    print(*lines(), sep="\n")
