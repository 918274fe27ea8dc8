"""Does the job of mmgp.pth where that is not installed, as in a checkout. `mmgp run` puts this folder on PYTHONPATH."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _here]

if os.environ.get("MMGP_INSTALL", "0") not in ("", "0"):
    if importlib.util.find_spec("mmgp_switch") is None:
        sys.path.append(os.path.dirname(os.path.dirname(_here)))
    importlib.import_module("mmgp_switch")

if importlib.machinery.PathFinder.find_spec("sitecustomize") is not None:  # This file has hidden the system's own.
    del sys.modules["sitecustomize"]
    importlib.import_module("sitecustomize")
