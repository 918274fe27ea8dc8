"""The RAM allocator under real PyTorch."""

import ctypes
import gc
import io
import mmap
import resource
import threading
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import mmgp
import operators
from isolation import in_child, python
from mmgp import pinned
from mmgp.allocator import events, ram
from mmgp.errors import RamShortError
from tensors import MIB, empty, filled, holds, pattern


def cpu(mib):
    """With the bytes that stay readable after it, it takes just so much."""
    return torch.ones(int(mib * MIB) - 64, dtype=torch.uint8)


def resident():
    """Without libraries' code, which comes in as it is first run."""
    everything, files = map(int, Path("/proc/self/statm").read_text().split()[1:3])
    return (everything - files) * mmap.PAGESIZE / MIB


def mib(key):
    return ram.stats()[key] / MIB


@pytest.mark.parametrize(
    "arguments",
    [{"min_mb": -1}, {"min_mb": None}, {"cache_gb": "2"}, {"cache_gb": True}, {"pressure_gb": float("nan")}],
)
def test_a_bad_argument_is_a_value_error(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        ram.install(**arguments)
    assert not ram.active


def test_before_the_install_it_holds_nothing():
    ram.set_enabled(False)
    ram.reset_peak()
    assert (ram.release(), set(ram.stats().values())) == (0, {0})
    with pytest.raises(RuntimeError, match="not installed"):
        ram.set_enabled(True)


@in_child("simulated")
def test_install_turns_it_on_and_off_and_keeps_its_settings():
    assert "RAM allocator: off" in str(mmgp.install(ram=False))
    assert not ram.active
    assert "RAM allocator: on" in str(mmgp.install())
    ram.install(min_mb=4, cache_gb=0.5)
    for wanted in (False, True):
        mmgp.install(ram=wanted)
        kept = [empty(3, "cpu"), empty(4, "cpu")]
        assert (ram.active, ram.stats()["enabled"], mib("live"), mib("cache_cap")) == (True, wanted, 4 * wanted, 512)
        del kept


@in_child("simulated")
def test_if_it_cannot_be_had_the_rest_is_installed_after_one_warning():
    mmgp.install(ram=False)
    torch.__version__ = "2.5.1"
    with pytest.warns(
        RuntimeWarning, match="RAM allocator is skipped. ram_alloc is written for PyTorch's releases 2.6"
    ) as caught:
        report = str(mmgp.install())
    assert [each.filename for each in caught] == [__file__]
    assert "VRAM allocator: on" in report
    assert not ram.active


@in_child("any")
def test_large_tensors_between_small_survivors_are_reused_and_then_leave():
    ram.install(cache_gb=1, pressure_gb=0)
    cpu(8)
    ram.release()
    before, large, survivors = resident(), [], []
    for size in range(3, 23):
        large.append(cpu(size + 0.3))
        survivors += [cpu(0.1), filled(1, size, "cpu")]
    del large
    fresh, faults = ram.stats()["fresh"], resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    stitched = cpu(150)
    assert ram.stats()["fresh"] == fresh
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 40
    del stitched
    assert ram.release() >= 256 * MIB
    assert resident() - before < 22 + 4
    assert (mib("live"), mib("cached"), round(mib("reserved"))) == (20, 0, 20)
    assert all(len(ctypes.string_at(each.data_ptr() + MIB, 64)) == 64 for each in survivors[1::2])
    assert mib("peak") > 270
    ram.reset_peak()
    assert mib("peak") == 20
    assert all(holds(each, seed) for seed, each in enumerate(survivors[1::2], 3))


@in_child("any")
def test_each_release_is_an_event_with_its_caller_or_cause():
    ram.install(cache_gb=1 / 64, pressure_gb=0)
    cpu(20)
    events.start()
    cpu(24)
    ram.release()
    cpu(8)
    ram.install(pressure_gb=1 << 20)
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator: can't allocate memory: you tried to allocate"):
        torch.empty(1 << 50)
    found = [(event["kind"], event.get("cause"), event["size"] / MIB) for event in events.events]
    releases = [("ram release", *each) for each in (("cap", 8), (None, 16), ("pressure", 8))]
    assert found == [*releases, ("ram fallback", None, 1 << 32)]
    assert events.events[1]["caller"].startswith("test_each_release_is_an_event")
    assert [ram.stats()[key] for key in ("trims", "releases", "fallbacks", "cached")] == [3, 1, 1, 0]


@in_child("any")
def test_each_tensor_is_freed_by_its_own_allocator():
    early = filled(4, 1, "cpu")
    ram.install()
    ours = filled(4, 2, "cpu")
    ram.set_enabled(False)
    between = filled(4, 3, "cpu")
    assert (mib("live"), mib("cached")) == (4, 0)
    for enabled, size in ((False, 8), (True, 16)):
        ram.set_enabled(enabled)
        for seed, tensor in enumerate((early, ours, between), 1):
            assert holds(tensor.resize_(size * MIB)[: 4 * MIB], seed)
        assert mib("live") == 32 * enabled  # A storage keeps the allocator that it was made under.
    del early, ours, between, tensor
    assert mib("live") == 0


@in_child("any")
def test_onednn_frees_its_raw_buffers_from_before_and_after_the_install():
    layer, x = torch.nn.Conv2d(16, 16, 3).requires_grad_(False), torch.randn(4, 16, 128, 128)
    expected, early = layer(x), x.to_mkldnn()
    ram.install()
    late = x.to_mkldnn()
    assert mib("live") >= 4
    assert torch.equal(layer(x), expected)
    assert torch.equal(layer(late).to_dense(), layer(early).to_dense())
    ram.set_enabled(False)
    del early, late
    assert mib("live") == 0


@in_child("any")
def test_views_copies_and_files_keep_the_contents():
    ram.install()
    array, file = filled(4, 1, "cpu").numpy(), io.BytesIO()
    torch.save(filled(4, 2, "cpu"), file)
    shared, lazy = filled(4, 3, "cpu").share_memory_(), filled(4, 4, "cpu")
    clone = lazy._lazy_clone()
    lazy.zero_()
    file.seek(0)
    loaded = torch.load(file)
    gc.collect()  # Some releases leave what was saved in a cycle.
    assert mib("live") == 16
    cpu(64)
    assert shared.is_shared()
    assert all(holds(each, seed) for seed, each in enumerate((torch.from_numpy(array), loaded, shared, clone), 1))


@in_child("any")
def test_the_profiler_sees_its_tensors():
    ram.install()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        empty(4, "cpu")
    changes = [each.nbytes() for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    assert (changes, ram.stats()["allocations"]) == ([4 * MIB, -4 * MIB], 1)


class Inherited(torch.utils.data.Dataset):
    def __init__(self):
        self.data = filled(4, 7, "cpu")

    def __len__(self):
        return 4

    def __getitem__(self, index):
        cached, intact = mib("cached"), holds(self.data, 7)
        return pattern(2, index), intact, index > 1 or cached == 0


@in_child("any")
def test_workers_are_forked_while_another_thread_allocates():
    ram.install(cache_gb=1 / 64, pressure_gb=0)
    torch.set_num_threads(1)
    is_warm, done, data = threading.Event(), threading.Event(), Inherited()

    def churn():
        while not done.is_set():
            torch.ones(40 * MIB, dtype=torch.uint8)  # Over the cap, so the lock is held for long.
            is_warm.set()

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        # An operator's first call takes glibc's lock for exit handlers, which a fork would leave locked in the worker.
        assert is_warm.wait(60)
        for _ in range(5):
            for index, (tensor, *checks) in enumerate(
                DataLoader(data, None, num_workers=2, timeout=60, multiprocessing_context="fork")
            ):
                assert (holds(tensor, index), *checks) == (True, True, True)
    finally:
        done.set()
        thread.join()
    assert holds(data.data, 7)


def test_under_a_limit_on_addresses_it_takes_few_and_exits_quietly_with_live_tensors():
    script = """
import resource, threading, torch
from mmgp.allocator import ram
ram.install()
torch.ones(1 << 17).sum()
taken = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (taken + (20 << 30), -1))
kept = [torch.ones(1 << 20), torch.ones(1 << 20).numpy(), torch.ones(4, 4, 512, 512).to_mkldnn()]
import mmap
mmap.mmap(-1, 19 << 30, prot=0, flags=mmap.MAP_PRIVATE)
print(ram.stats()["live"] >> 20)
"""
    result = python("-c", script)
    assert (result.returncode, result.stdout, result.stderr) == (0, "24\n", "")


@in_child("any")
def test_each_sample_of_the_operator_database_gives_the_same_bits_with_every_tensor_in_it():
    torch.set_num_threads(1)
    ram.install(min_mb=0)
    samples, raising, different = 0, 0, []
    for operator in operators.share_of("cpu", 0, 1):

        def results(enabled, operator=operator):
            ram.set_enabled(enabled)
            return list(operators.results_of(operator, "cpu"))

        expected = results(False)
        samples += len(expected)
        raising += sum(each.endswith(("Error", "Exception")) for each in expected)
        if results(True) != expected:
            different.append(operator.full_name)
    print(f"{samples} samples, {raising} of which raise")
    assert not different, different
    assert raising < samples / 50
    assert ram.stats()["allocations"] > 3 * samples > 40_000
    assert ram.stats()["fallbacks"] == 0


@pytest.mark.parametrize("ram_first", [False, True])
@in_child()
def test_the_cache_goes_before_a_spill_is_refused(ram_first):
    if ram_first:
        ram.install(pressure_gb=0)
    mmgp.allocator.install(spill="in_place")
    mmgp.allocator.set_vram_limit("4MiB")
    ram.install(pressure_gb=0)
    events.start()
    cpu(64)
    kept = empty(8)
    assert mib("cached") == 64
    with pytest.raises(torch.OutOfMemoryError, match="less than the margin"):
        empty(1 << 24)
    assert mib("cached") == 0
    cpu(32)
    with pytest.raises(RamShortError):
        pinned.empty(1 << 44)
    assert [event["size"] / MIB for event in events.events if event.get("cause") == "pinning"] == [64, 32]
    del kept


@in_child("gpu")
def test_its_tensors_can_be_pinned_registered_and_copied():
    mmgp.install()
    source = filled(16, 1, "cpu")
    assert mib("live") == 16
    assert source.pin_memory().is_pinned()
    assert holds(source.pin_memory().cuda(non_blocking=True), 1)
    runtime = torch.cuda.cudart()
    assert runtime.cudaHostRegister(source.data_ptr(), source.nbytes, 0) == 0
    assert source.is_pinned()
    assert holds(source.cuda(non_blocking=True), 1)
    assert runtime.cudaHostUnregister(source.data_ptr()) == 0
    loader = DataLoader([pattern(2, seed) for seed in range(4)], None, num_workers=2, pin_memory=True)
    assert all(each.is_pinned() and holds(each.cuda(), seed) for seed, each in enumerate(loader))
