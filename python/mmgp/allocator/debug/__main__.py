"""Reads the reports of the debug modes."""

import argparse
import sys
from pathlib import Path

from mmgp._reports import report_files, report_text


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m mmgp.allocator.debug", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, count, text in (("summary", 1, "the phases, failures and holders"), ("diff", 2, "what has changed")):
        command = commands.add_parser(name, help=text)
        command.add_argument("paths", nargs=count, type=Path, metavar="REPORT")
        command.set_defaults(render=getattr(report_text, name))
    arguments = parser.parse_args()
    try:
        reports = [report_files.read(path) for path in arguments.paths]
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    try:
        text = arguments.render(*reports)
    except report_text.MismatchError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
        parser.exit(2, f"{parser.prog}: {' or '.join(map(str, arguments.paths))} is damaged ({error!r})\n")
    print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding), end="")
    return 0


if __name__ == "__main__":
    sys.exit(main())
