"""The `mmgp` command."""

import argparse
from collections.abc import Sequence

import mmgp
from mmgp.cli import dashboard, demo, doctor, replay, run


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="mmgp", description="A memory system for PyTorch.")
    parser.add_argument("--version", action="version", version=f"mmgp {mmgp.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in {"run": run, "dashboard": dashboard, "doctor": doctor, "replay": replay, "demo": demo}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(execute=module.execute, parser=command)
    arguments = parser.parse_args(argv)
    return int(arguments.execute(arguments))
