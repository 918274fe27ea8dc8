"""The system that the process runs on."""

import os
import sys


def is_under_windows() -> bool:
    """Also under WSL, which reaches the GPU through this device."""
    return sys.platform == "win32" or os.access("/dev/dxg", os.F_OK)
