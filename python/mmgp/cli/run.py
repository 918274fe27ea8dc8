"""Run a script, a module or any command, with mmgp installed in each of its Python processes."""

import argparse
import contextlib
import importlib.util
import os
import signal
import sys
from pathlib import Path

import mmgp
from mmgp import switch, variables
from mmgp._install.installation import INSTALLATION
from mmgp._install.settings import parse_limit
from mmgp._torch import driver_probe
from mmgp.agent.ending import ENDING
from mmgp.cli import run_program, run_python
from mmgp.errors import UnavailableError
from mmgp.replay import recording

# These launchers only start the job's processes, so they run as commands and stay out of the dashboard.
_LAUNCHERS = ("accelerate.commands.", "torch.distributed.launch", "torch.distributed.run")
_CANNOT_RECORD = "--record needs mmgp's VRAM allocator, which this machine cannot have"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "mmgp run [--spill | --in-place] [--vram-limit SIZE] [--dashboard] [--record FILE [--no-uses]]\n"
        "                SCRIPT | -m MODULE | COMMAND [ARGS]"
    )
    spill = parser.add_mutually_exclusive_group()
    spill.add_argument("--spill", action="store_true", help="page idle tensors out to RAM, instead of failing")
    spill.add_argument("--in-place", action="store_true", help="spill with no paging: use what does not fit in RAM")
    parser.add_argument("--vram-limit", metavar="SIZE", help="the most VRAM to take on each GPU, as 12GiB or 80%%")
    parser.add_argument("--dashboard", action="store_true", help="show the job's memory in a browser")
    parser.add_argument(
        "--record", type=Path, metavar="FILE", help="write each process's trace for `mmgp replay`; .gz compresses it"
    )
    parser.add_argument("--no-uses", action="store_true", help="record only allocations, which is faster and smaller")
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script, module or command, and its arguments")


def execute(arguments: argparse.Namespace) -> int:
    parser: argparse.ArgumentParser = arguments.parser
    command: list[str] = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        parser.error("name a script, a command, or a module after -m")
    target = command[0]
    try:
        program = _program(command, arguments.module)
        _pass_on_settings(arguments, command)
        if program:
            return _run_program(program, arguments.dashboard)
        sys.argv = command
        if arguments.record and not driver_probe.probe().names:
            raise UnavailableError(_CANNOT_RECORD)
        if arguments.dashboard:
            with contextlib.redirect_stdout(sys.stderr):  # stdout belongs to the user's program.
                mmgp.dashboard.serve()
    except (ValueError, OSError, UnavailableError) as error:
        parser.error(str(error))
    try:
        _run_here(arguments, target)
    except SystemExit as leaving:
        ENDING.settle(leaving)
        raise
    ENDING.forget()
    return 0


def _run_here(arguments: argparse.Namespace, target: str) -> None:
    switch.call_after_import(lambda: _install_here(arguments))  # Finding a module runs its package's code.
    main, code = run_python.load(arguments.parser, target, arguments.module)
    if "torch" in sys.modules or not run_python.sets_variables_first(code):
        switch.call_now()
    run_python.run(main, code)


def _program(command: list[str], is_module: bool) -> list[str] | None:
    """Returns the command line to run as another program, or None for a script or module that runs in this process."""
    target = command[0]
    if is_module:
        return [sys.executable, "-m", *command] if target.startswith(_LAUNCHERS) else None
    if run_python.is_script(target):
        return None
    if Path(target, "__main__.py").is_file():
        return [sys.executable, *command]
    if os.path.isfile(target) and not os.access(target, os.X_OK):
        raise ValueError(f"{target} is not a Python script, and is not executable")
    path = os.path.abspath(target) if os.path.isfile(target) else run_program.find(target)
    if path is None:
        raise ValueError(f"there is no file {target}, and no such command")
    return [path, *command[1:]]


def _pass_on_settings(arguments: argparse.Namespace, command: list[str]) -> None:
    os.environ[variables.INSTALL] = "1"
    if arguments.spill or arguments.in_place:
        os.environ[variables.SPILL] = "1" if arguments.spill else "in_place"
    if arguments.vram_limit is not None:
        parse_limit(arguments.vram_limit)
        os.environ[variables.VRAM_LIMIT] = arguments.vram_limit
    switch.is_on()  # A wrong variable is reported here, once.
    if not switch.is_installed() and (spec := importlib.util.find_spec("mmgp_switch")) and spec.origin:
        folders = [str(Path(spec.origin).with_name("fallback")), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    if record := arguments.record:
        for name in command:
            if record.is_file() and os.path.isfile(name) and record.samefile(name):
                raise ValueError(f"--record would overwrite {name}")
        recording.ask_of_all_processes(record, not arguments.no_uses)


def _install_here(arguments: argparse.Namespace) -> None:
    try:
        mmgp.install()
    except (ValueError, OSError) as error:
        arguments.parser.error(str(error))
    if core := INSTALLATION.core:
        switch.prepare_recording(core)
        INSTALLATION.on_first_request = INSTALLATION.on_first_request or (lambda: recording.begin(core))
    elif arguments.record:
        arguments.parser.error(_CANNOT_RECORD)


def _run_program(command: list[str], with_dashboard: bool) -> int:
    if not with_dashboard:
        return run_program.run(command, must_stay=False)
    with contextlib.redirect_stdout(sys.stderr):
        dashboard = mmgp.dashboard.launch(None, False)
    # Leaving the block with an error keeps the dashboard for a while, as after any crash.
    with contextlib.suppress(ChildProcessError), dashboard:
        if (status := run_program.run(command, must_stay=True)) not in (0, 128 + signal.SIGINT):
            raise ChildProcessError
    return status
