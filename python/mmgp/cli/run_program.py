"""Runs any other command, whose Python processes then install mmgp through MMGP_INSTALL."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path


def find(name: str) -> str | None:
    """Finds a program. This environment's own come first, because their Python has mmgp."""
    return shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)


def run(command: Sequence[str], must_stay: bool) -> int:
    """Runs the command. It replaces this process where the system allows, unless `must_stay` is set."""
    sys.stdout.flush()
    if command[0].endswith(".sh") and not Path(command[0]).read_bytes().startswith(b"#!"):
        command = [shutil.which("sh") or "sh", *command]
    if sys.platform != "win32" and not must_stay:
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that.
            signal.signal(number, signal.SIG_DFL)
        os.execv(command[0], list(command))
    with subprocess.Popen(command, close_fds=False) as child:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends Ctrl-C to the child too.
        signal.signal(signal.SIGTERM, lambda number, frame: child.terminate())
    return child.returncode if child.returncode >= 0 else 128 - child.returncode
