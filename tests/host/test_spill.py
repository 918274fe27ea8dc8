"""Spill to RAM, the pressure callback and the out-of-memory message."""

import contextlib
import gc
import signal
import sys
import threading
import warnings

import pytest
import torch

import mmgp
from isolation import environment_for, in_child, python
from mmgp import allocator, pinned
from mmgp._install.installation import INSTALLATION
from tensors import MIB, empty, filled, holds


def spilled():
    return allocator.stats()["spilled"] / MIB


@in_child(both_bindings=True)
def test_the_shortfall_goes_to_ram_with_one_warning_and_comes_back():
    mmgp.install(spill="in_place", vram_limit="64MiB")
    peak = filled(40, 1)
    with pytest.warns(RuntimeWarning, match="begun to spill") as caught:
        kept = [filled(40, 2), filled(8, 3), filled(0.25, 4)]
    assert len(caught) == 1
    assert (spilled(), torch.cuda.memory_reserved() / MIB) == (24.25, 64)
    assert pinned.by_owner()["spill"].nbytes == allocator.stats()["spill_reserved"] == 26 * MIB
    assert holds(peak, 1)
    del peak
    assert holds(filled(16, 5), 5)
    assert allocator.stats()["peak_spilled"] == 24.25 * MIB

    addresses = [each.data_ptr() for each in kept]
    assert mmgp.unspill() == 24.25 * MIB
    assert (spilled(), mmgp.unspill(), pinned.by_owner()) == (0, 0, {})
    assert [each.data_ptr() for each in kept] == addresses
    assert all(holds(each, seed) for seed, each in enumerate(kept, 2))
    assert {event["kind"] for event in allocator.events.events} == {"vram spill", "vram recovery"}


@in_child("simulated", STAND_IN_RAM_PAGES=0)
def test_without_pages_in_ram_a_tensor_goes_whole():
    mmgp.install(spill="in_place", vram_limit="64MiB")
    warnings.simplefilter("error")
    kept = [filled(40, 1), filled(40, 2)]
    assert (spilled(), mmgp.unspill()) == (40, 0)
    assert all(holds(each, seed) for seed, each in enumerate(kept, 1))
    kept.clear()
    torch.cuda.empty_cache()
    assert pinned.by_owner() == {}


@in_child()
def test_short_ram_is_an_out_of_memory_error_and_a_later_install_changes_the_setting():
    mmgp.install(vram_limit="32MiB")
    advice = r"Try next: raise the VRAM limit, or mmgp\.install\(spill=True\)"
    with pytest.raises(torch.cuda.OutOfMemoryError, match=rf"limited to 32\.00 MiB.* {advice}"):
        empty(40)
    assert "may spill" in str(mmgp.install(spill="in_place"))
    mmgp.install()
    kept = filled(40, 1)
    with pytest.raises(
        torch.cuda.OutOfMemoryError, match=r"8\.00 MiB is spilled.* cannot spill: .* less than the margin"
    ):
        empty(1 << 24)
    pinned.set_cap("16MiB")
    with pytest.raises(torch.cuda.OutOfMemoryError, match=r"cannot spill: .* cap of 16\.00 MiB"):
        empty(10)
    assert holds(filled(8, 2), 2)
    mmgp.install(spill=False)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        empty(2)
    assert holds(kept, 1)
    assert [event["kind"] for event in allocator.events.events].count("oom") == 4


@in_child(both_bindings=True)
def test_the_pressure_callback_comes_first_and_may_do_anything():
    mmgp.install(spill="in_place", vram_limit="32MiB")
    cache, made, calls = [empty(32)], [], []

    def leave(size, device):
        allocator.set_pressure_callback(None)
        return size

    def allocate(size, device):
        made.append(empty(2))
        return size

    def spills_after(callback):
        calls.clear()
        gc.collect()  # The traceback of a callback that failed may still hold the previous tensor.
        allocator.set_pressure_callback(lambda *arguments: calls.append(1) or callback(*arguments))
        before, tensors = spilled(), []
        thread = threading.Thread(target=lambda: tensors.append(filled(16, 1)))
        thread.start()
        thread.join()
        assert holds(tensors[0], 1)
        return spilled() - before, len(calls)

    assert spills_after(leave) == spills_after(lambda *_: -5) == spills_after(lambda *_: None) == (16, 1)
    assert spills_after(lambda *_: 1) == (16, 8)
    assert spills_after(allocate) == (32, 8)
    for nonsense, error in (("plenty", "ValueError"), (float("nan"), "ValueError"), ([1], "TypeError")):
        with pytest.warns(RuntimeWarning, match=error):
            assert spills_after(lambda *_, answer=nonsense: answer) == (16, 1)
    assert (found := spills_after(lambda *_: cache.pop().numel())) == (0, 1), found


class Cache:
    def __init__(self, *tensors):
        self.tensors, self.calls = list(tensors), 0

    def evict(self, size, device):
        self.calls += 1
        return self.tensors.pop().numel() if self.tensors else 0


def mib_spilled_by_temporaries():
    """In each step, one tensor outlives ten that do not fit beside it. Spilling that one ahead keeps them in VRAM."""
    total = 0
    empty(4), empty(4)
    saved = empty(64)
    for _ in range(10):
        before = spilled()
        temporary = empty(48)
        total += spilled() - before
        del temporary
    del saved
    return total


@pytest.mark.parametrize("with_callback", [False, True])
@in_child("simulated")
def test_only_a_users_callback_turns_off_spilling_ahead(with_callback):
    mmgp.install(spill="in_place", vram_limit="96MiB")
    cache = Cache()
    INSTALLATION.pressure.add_reclaim_hook(cache.evict)
    allocator.set_pressure_callback((lambda *_: 0) if with_callback else None)
    assert [mib_spilled_by_temporaries() for _ in range(3)] == ([160, 160, 160] if with_callback else [160, 0, 0])
    assert cache.calls == (30 if with_callback else 10)


@in_child("simulated")
def test_a_reclaim_hook_that_fails_or_has_gone_leaves_the_callback_its_turn():
    mmgp.install(spill=False, vram_limit="32MiB")
    broken, users = Cache("no tensor"), Cache(empty(32))
    INSTALLATION.pressure.add_reclaim_hook(Cache().evict)
    INSTALLATION.pressure.add_reclaim_hook(broken.evict)
    allocator.set_pressure_callback(users.evict)
    with pytest.warns(RuntimeWarning, match="Freeing VRAM that mmgp holds failed"):
        empty(16)
    assert (broken.calls, users.calls) == (1, 1)


@in_child("simulated")
def test_offloads_preload_leaves_spilling_ahead_on():
    mmgp.install(spill="in_place", vram_limit="96MiB")
    manager = mmgp.offload.profile(torch.nn.Linear(8, 8), 2, verboseLevel=0, autoPreload=True)
    assert [mib_spilled_by_temporaries() for _ in range(3)] == [160, 0, 0]
    assert "pressure" in {event["kind"] for event in allocator.events.events}, "the preload was asked for memory"
    manager.release()


@in_child("simulated", both_bindings=True)
def test_reclaim_hooks_come_before_the_callback_and_each_shortage_is_one_event():
    first, second, users = Cache(), Cache(), Cache()
    INSTALLATION.pressure.add_reclaim_hook(first.evict)
    mmgp.install(spill=False, vram_limit="32MiB")
    INSTALLATION.pressure.add_reclaim_hook(second.evict)

    def shortage(holder):
        """Returns how often each was asked, and the MiB that each event says were freed."""
        first.calls = second.calls = users.calls = 0
        cursor = allocator.events.cursor()
        holder.tensors.append(empty(32))
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            empty(16)
        holder.tensors.clear()
        freed = [each["freed"] / MIB for each in allocator.events.since(cursor)[0] if each["kind"] == "pressure"]
        return first.calls, second.calls, users.calls, freed

    assert shortage(users) == (1, 1, 0, [0])
    allocator.set_pressure_callback(users.evict)
    assert shortage(first) == (1, 0, 0, [32])
    assert shortage(second) == (1, 1, 0, [32])
    assert shortage(users) == (1, 1, 1, [32])
    allocator.set_pressure_callback(None)
    INSTALLATION.pressure.remove_reclaim_hook(first.evict)
    assert shortage(second) == (0, 1, 0, [32])
    INSTALLATION.pressure.remove_reclaim_hook(second.evict)
    assert shortage(second) == (0, 0, 0, [])


@pytest.mark.parametrize("with_callback", [False, True])
@in_child("simulated")
def test_a_signal_during_a_shortage_is_never_lost(with_callback):
    mmgp.install(vram_limit="4MiB")
    allocator.set_pressure_callback((lambda *_: -sum(range(10_000))) if with_callback else None)
    signal.signal(signal.SIGVTALRM, lambda *_: sys.exit(3))

    def run_short_for_a_while():
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
        for _ in range(50_000):
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                empty(8)

    for _ in range(20):
        with pytest.raises(SystemExit) as caught:
            run_short_for_a_while()
        assert caught.value.code == 3


def test_run_has_a_flag_for_it(tmp_path):
    script = tmp_path / "job.py"
    script.write_text("import mmgp, tensors; kept = tensors.empty(24); print(mmgp.allocator.stats()['spilled'] >> 20)")
    result = python(
        "-m", "mmgp", "run", "--in-place", "--vram-limit", "16MiB", script, env=environment_for("simulated")
    )
    assert result.stdout == "8\n", result.stderr
