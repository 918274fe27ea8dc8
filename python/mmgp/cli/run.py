"""Run a Python script or module with mmgp installed before its first line."""

import argparse
import importlib.util
import os
import runpy
import sys

import mmgp


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "mmgp run [--vram-limit SIZE] SCRIPT | -m MODULE [ARGS]"
    parser.add_argument("--vram-limit", metavar="SIZE", help="the most VRAM to take on each GPU, as 12GiB or 80%%")
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script or module, and its own arguments")


def execute(arguments: argparse.Namespace) -> int:
    parser: argparse.ArgumentParser = arguments.parser
    command: list[str] = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        parser.error("name a script, or a module after -m")
    target = command[0]
    if not arguments.module and not os.path.exists(target):
        parser.error(f"there is no file {target}")

    try:
        mmgp.install(vram_limit=arguments.vram_limit)
    except ValueError as error:
        parser.error(str(error))

    sys.argv = command
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if arguments.module else os.path.dirname(os.path.realpath(target))
    if not arguments.module:
        runpy.run_path(target, run_name="__main__")
    elif target.startswith(".") or importlib.util.find_spec(target.partition(".")[0]) is None:
        parser.error(f"there is no module {target}")
    else:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    return 0
