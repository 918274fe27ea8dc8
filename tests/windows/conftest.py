"""Run on Windows or under wine, against an installed wheel. MMGP_STAND_IN is the folder of the stand-in's two DLLs."""

import ctypes
import os
import sys

import pytest

collect_ignore_glob = [] if sys.platform == "win32" else ["test_*.py"]


@pytest.fixture(scope="session")
def machine():
    """One GPU of 256 MiB. As under Windows, its driver never refuses, and has no pages in RAM."""
    os.environ.update(STAND_IN_VRAM_MIB="256", STAND_IN_OVERSUBSCRIBES="1", STAND_IN_RAM_PAGES="0")
    return [ctypes.CDLL(os.path.abspath(f"{os.environ['MMGP_STAND_IN']}/{name}.dll")) for name in ("nvcuda", "dxgi")]


@pytest.fixture
def set_budget(machine):
    return machine[1].stand_in_set_budget


@pytest.fixture
def core(machine, set_budget):
    from mmgp.native.vmm_alloc import Core, Library

    set_budget(0)
    opened = Core(Library())
    yield opened
    opened.host.set_cap(0)
    opened.close()
    machine[0].stand_in_first_violation.restype = ctypes.c_char_p
    assert machine[0].stand_in_first_violation() == b""
    assert machine[0].stand_in_used_mib(0) == 0
