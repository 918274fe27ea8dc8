"""The system that the process runs on."""

import os
import sys


def is_under_windows() -> bool:
    """Returns whether Windows's driver runs the GPU. That includes WSL, which reaches it through /dev/dxg."""
    return sys.platform == "win32" or os.access("/dev/dxg", os.F_OK)
