"""Run a Python script or module with mmgp installed before its first line."""

import argparse
import builtins
import contextlib
import importlib.util
import os
import sys
from importlib.abc import InspectLoader
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType

import mmgp
from mmgp.allocator.installation import INSTALLATION
from mmgp.errors import UnavailableError
from mmgp.replay.recording import Recording, path_for_this_rank


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "mmgp run [--spill] [--vram-limit SIZE] [--dashboard] [--record FILE] SCRIPT | -m MODULE [ARGS]"
    parser.add_argument("--spill", action="store_true", help="put what does not fit in RAM, instead of failing")
    parser.add_argument("--vram-limit", metavar="SIZE", help="the most VRAM to take on each GPU, as 12GiB or 80%%")
    parser.add_argument("--dashboard", action="store_true", help="show the job's memory in a browser")
    parser.add_argument(
        "--record", type=Path, metavar="FILE", help="write a trace for `mmgp replay`; .gz compresses it"
    )
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script or module, and its own arguments")


def execute(arguments: argparse.Namespace) -> int:
    parser: argparse.ArgumentParser = arguments.parser
    command: list[str] = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        parser.error("name a script, or a module after -m")
    target = command[0]
    if not arguments.module and not os.path.isfile(target):
        parser.error(f"there is no file {target}")

    if arguments.record and arguments.record.exists() and os.path.isfile(target) and arguments.record.samefile(target):
        parser.error(f"--record would overwrite {target}")

    sys.argv = command
    try:
        mmgp.install(spill=arguments.spill or "auto", vram_limit=arguments.vram_limit)
        if arguments.record:
            if INSTALLATION.core is None:
                parser.error("--record needs mmgp's VRAM allocator, which this machine cannot have")
            Recording(INSTALLATION.core, path_for_this_rank(arguments.record))
        if arguments.dashboard:
            with contextlib.redirect_stdout(sys.stderr):  # The other belongs to the program.
                mmgp.dashboard.serve()
    except (ValueError, OSError, UnavailableError) as error:
        parser.error(str(error))

    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if arguments.module else os.path.dirname(os.path.realpath(target))
    if arguments.module:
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
    # Unlike runpy's, this module stays `__main__` for the threads and exit handlers that outlive its last line.
    main.__name__ = "__main__"
    vars(main)["__builtins__"] = builtins
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main  # Spawned workers know it by the second name.
    exec(code, vars(main))
    return 0


def _find_module(name: str) -> ModuleSpec | None:
    try:
        spec = importlib.util.find_spec(name) if name.partition(".")[0] else None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # One of its own imports failed.
            raise
        return None
    return _find_module(f"{name}.__main__") if spec and spec.submodule_search_locations is not None else spec
