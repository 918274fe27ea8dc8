"""vmm_alloc's real driver, over stand-ins for nvcuda.dll and dxgi.dll."""

import ctypes
import threading

import pytest

from mmgp._torch import driver_probe, requirements
from mmgp.native import abi
from mmgp.native.vmm_alloc import ShortageError, raise_on_error

MIB = 1 << 20
STREAM = abi.Stream(0, 0, 1)


def test_the_driver_is_found(core):
    core.memory(0)
    driver = driver_probe.probe()
    requirements.check_driver(driver)
    assert driver.names == ["Simulated GPU"]


def test_the_room_is_what_the_budget_leaves(core, set_budget):
    assert core.memory(0).room == 256 * MIB
    set_budget(64)
    assert core.memory(0).room == 64 * MIB
    core.allocate(48 * MIB, STREAM)
    assert core.memory(0).room == 16 * MIB
    with pytest.raises(ShortageError):
        core.allocate(32 * MIB, STREAM)
    set_budget(32)  # Another program has come to the front.
    assert core.memory(0).room == 0


def test_holes_are_stitched(core, set_budget):
    set_budget(64)
    blocks = [core.allocate(16 * MIB, STREAM) for _ in range(4)]
    for value, block in enumerate(blocks):
        ctypes.memset(block, value, 16 * MIB)
    core.free(blocks[0])
    core.free(blocks[2])
    ctypes.memset(core.allocate(32 * MIB, STREAM), 9, 32 * MIB)
    assert [set(ctypes.string_at(blocks[index], 16 * MIB)) for index in (1, 3)] == [{1}, {3}]


def test_spill_goes_to_pinned_ram_and_then_to_the_driver(core, set_budget):
    set_budget(64)
    core.pressure.set_spill(abi.Spill.AHEAD)
    core.host.set_cap(100 * MIB)
    ctypes.memset(core.allocate(80 * MIB, STREAM), 1, 80 * MIB)
    assert (core.stats.counters(0).spilled.current, core.stats.counters(0).driver_spilled) == (80 * MIB, 0)
    core.allocate(300 * MIB, STREAM)
    assert (core.stats.counters(0).spilled.current, core.stats.counters(0).driver_spilled) == (80 * MIB, 300 * MIB)


def test_sharing_says_what_it_needs(core):
    shared = ctypes.create_string_buffer(256)
    share = core.library.functions.mmgp_share
    share.argtypes = (ctypes.c_void_p, ctypes.c_uint64, ctypes.c_void_p)
    with pytest.raises(RuntimeError, match="plain_allocations"):
        raise_on_error(share(core.handle, core.allocate(MIB, STREAM), shared))


def test_threads_come_and_go(core):
    def work():
        core.free(core.allocate(3 * MIB, STREAM))
        sizes.append(len(core.telemetry.take_trace()))

    sizes = []
    core.telemetry.set_tracing(True)
    for _ in range(20):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert len(sizes) == 20
    assert min(sizes) > 16
