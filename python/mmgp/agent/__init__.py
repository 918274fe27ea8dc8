"""The agent is a thread that records the process's memory and sends it to dashboards over a private socket."""

import atexit
import contextlib
import multiprocessing
import os
import threading
from multiprocessing import util

from mmgp._install import ram
from mmgp._install.installation import INSTALLATION
from mmgp._telemetry.recorder import VRAM
from mmgp.agent.ending import ENDING
from mmgp.agent.service import Agent
from mmgp.allocator import events
from mmgp.native.vmm_alloc import library_path

_agent: Agent | None = None
_starting = threading.Lock()


def start() -> Agent:
    """Starts the agent if needed, and has it watch the installed allocators. Raises OSError if it cannot listen."""
    global _agent
    with _starting:
        if INSTALLATION.core is not None:
            with contextlib.suppress(RuntimeError):  # A forked child cannot use CUDA.
                VRAM.watch(INSTALLATION.core)
        # The ledger is part of vmm_alloc, which is not worth compiling for this alone in a checkout with no GPU.
        if ram.is_installed() and library_path().is_file():
            ram.record_origins()
        if _agent is None or not _agent.is_running:
            is_first, _agent = _agent is None, Agent()
            if is_first:
                events.start()
                ENDING.watch()
                if multiprocessing.parent_process() is not None:  # A forked worker exits without `atexit`.
                    util.Finalize(None, _at_exit, exitpriority=0)
        return _agent


def _at_exit() -> None:
    if _agent is not None:
        _agent.close(ENDING.error())


def _after_fork() -> None:
    global _agent, _starting
    if _agent is not None:
        _agent.abandon()
    _agent, _starting = None, threading.Lock()
    ENDING.forget()


atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
