"""A thread that keeps the process's history of memory, and tells it to dashboards over a socket of the user's own."""

import atexit
import contextlib
import os
import threading

from mmgp._install import ram
from mmgp._install.installation import INSTALLATION
from mmgp._telemetry.recorder import VRAM
from mmgp.agent.service import Agent
from mmgp.allocator import events
from mmgp.native.vmm_alloc import library_path

_agent: Agent | None = None
_starting = threading.Lock()


def start() -> Agent:
    """Starts it if need be, and has it watch whatever is installed by now. With no socket, it raises OSError."""
    global _agent
    with _starting:
        if INSTALLATION.core is not None:
            with contextlib.suppress(RuntimeError):  # In a forked child, which cannot use CUDA.
                VRAM.watch(INSTALLATION.core)
        if ram.is_installed() and library_path().is_file():  # In a checkout with no GPU, it is not worth compiling.
            ram.keep_ledger()
        if _agent is None or not _agent.is_running:
            is_first, _agent = _agent is None, Agent()
            if is_first:
                events.start()
        return _agent


def _at_exit() -> None:
    if _agent is not None:
        _agent.close()


def _after_fork() -> None:
    global _agent, _starting
    if _agent is not None:
        _agent.abandon()
    _agent, _starting = None, threading.Lock()


atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
