"""The drivers, limits and neighbours that people have, mostly on the simulated GPU."""

import contextlib
import os
import resource
import subprocess
import threading
import warnings
from pathlib import Path

import pytest
import torch

import mmgp
import stand_in
from isolation import environment_for, in_child, python
from mmgp import allocator, pinned
from mmgp.errors import RamShortError
from mmgp.native import compiler
from tensors import MIB, empty, filled, from_torch, holds

NOT_READY = 600


def status_of_this_process(name):
    return (
        int(next(line for line in Path("/proc/self/status").read_text().splitlines() if name in line).split()[1]) << 10
    )


@in_child("simulated", STAND_IN_MOST_PINNED_MIB=64)
def test_a_driver_that_refuses_to_pin_is_a_shortage_of_ram():
    with pytest.raises(RamShortError, match="the driver refused to pin"):
        pinned.empty(65 * MIB, torch.uint8)
    assert pinned.empty(60 * MIB, torch.uint8).is_pinned()


@in_child("simulated", STAND_IN_MOST_PINNED_MIB=140)
def test_offload_sends_what_the_driver_will_not_pin_through_the_ring():
    model = torch.nn.Module()
    model.blocks = torch.nn.ModuleList(torch.nn.Linear(2048, 2048, bias=False) for _ in range(12))
    before = [each.weight.clone() for each in model.blocks]
    with pytest.warns(RuntimeWarning, match="is not pinned.*the driver refused to pin") as caught:
        manager = mmgp.offload.all(model, pinnedMemory=True, budgets=100, verboseLevel=0)
    assert len(caught) == 1
    assert len(pinned.by_owner()) == 2  # The model and the ring.
    manager.release()
    assert all(torch.equal(each.weight, weight) for each, weight in zip(model.blocks, before, strict=True))


@in_child("simulated", STAND_IN_WSL=1, STAND_IN_VRAM_MIB=2048, PYTHONHASHSEED=0)  # The cap is set at the import.
def test_wsl_gets_the_headroom_and_the_cap_of_windows():
    from mmgp.offload import options

    assert "may spill" in str(mmgp.install())
    assert allocator.room() == (2048 - 640) * MIB
    assert options._DEFAULTS["perc_reserved_mem_max"] == 0.4
    mmgp.install(headroom="1GiB")
    assert allocator.room() == 1024 * MIB


@in_child("simulated", MMGP_HEADROOM="1000MiB")
def test_a_chosen_headroom_holds_without_spill_too():
    mmgp.install()
    with pytest.raises(torch.OutOfMemoryError):
        empty(26)
    assert empty(24).nbytes == torch.cuda.memory_reserved()


@in_child("simulated", STAND_IN_WSL=1)
def test_under_wsl_a_lasting_not_ready_is_a_shortage_and_a_passing_one_is_nothing():
    mmgp.install(spill=False)
    kept = [empty(2)]
    stand_in.controls().stand_in_fail(b"grant_access", NOT_READY, 1)
    kept.append(empty(20))
    assert allocator.stats()["recoveries"] == 0
    stand_in.controls().stand_in_fail(b"create_page", NOT_READY, 10_000)
    with pytest.raises(torch.OutOfMemoryError):
        empty(20)
    mmgp.install(spill=True)
    with pytest.warns(RuntimeWarning, match="begun to spill"):
        assert holds(filled(20, 1), 1)


@in_child("simulated")
def test_elsewhere_not_ready_is_an_error():
    mmgp.install()
    stand_in.controls().stand_in_fail(b"create_page", NOT_READY, 10_000)
    with pytest.raises(RuntimeError, match="CUDA error 600"):
        empty(20)


@in_child(both_bindings=True, PYTHONHASHSEED=0)  # In a new process, which has not parsed the settings yet.
def test_a_backend_setting_that_comes_after_the_install_is_harmless():
    mmgp.install()
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = os.environ["PYTORCH_ALLOC_CONF"] = "backend:cudaMallocAsync"
    tensor = torch.empty(MIB, pin_memory=True).cuda()
    assert torch.cuda.memory_allocated() == tensor.nbytes


@pytest.mark.parametrize("spill", [False, True, "in_place"])
@in_child("simulated", both_bindings=True)
def test_a_neighbour_that_watches_ordinary_allocations_is_asked_first(spill):
    mmgp.install(spill=spill)
    stand_in.controls().stand_in_add_neighbour(900)
    tensor = empty(400)
    assert (allocator.stats()["reserved"], allocator.stats()["spilled"]) == (tensor.nbytes, 0)


@from_torch(2, 8)
@pytest.mark.parametrize("variables", [{}, {"TMS_INIT_ENABLE": 1}])
def test_torch_memory_saver_gets_its_pools_from_pytorch(tmp_path, variables):
    (source := tmp_path / "saver.cpp").write_text('extern "C" bool tms_get_interesting_region() { return false; }')
    subprocess.run(
        [*compiler.find_compiler().command, "-shared", "-fPIC", source, "-o", tmp_path / "saver.so"], check=True
    )
    env = environment_for("simulated", **variables)
    env["LD_PRELOAD"] += f" {tmp_path / 'saver.so'}"
    code = """
import mmgp, torch
from tensors import empty
mmgp.install()
with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
    inside = empty(20)
outside = empty(20)
print(*map(mmgp.allocator.owns_tensor, (inside, outside)), torch.cuda.memory_allocated() >> 20)
"""
    result = python("-c", code, env=env)
    assert result.stdout == "False True 40\n"
    assert result.stderr.count("torch_memory_saver cannot pause") == len(variables)


@from_torch(2, 8)
@in_child()
def test_plain_allocations_in_a_pool_belong_to_it():
    mmgp.install()
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()), mmgp.plain_allocations():
        assert allocator.in_pool(empty(20), pool.id)
    torch.cuda.empty_cache()
    assert [(each["total_size"], each["is_expandable"]) for each in pool.snapshot()] == [(20 * MIB, False)]
    del pool
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


@in_child("simulated", STAND_IN_DEVICES=2, MMGP_BINDING="plugin")
def test_the_plug_in_leaves_gpus_without_peer_access_to_pytorch():
    with pytest.warns(RuntimeWarning, match="no peer access"):
        mmgp.install()
    assert torch.cuda.get_allocator_backend() == "native"


@in_child("simulated", STAND_IN_VERSION=12040, STAND_IN_RAM_PAGES=1)
def test_an_old_drivers_pages_in_ram_are_not_used():
    mmgp.install(spill="in_place", vram_limit="16MiB")
    stand_in.controls().stand_in_fail(b"create_ram_page", 999, 10_000)
    calls = stand_in.controls().stand_in_faults
    with pytest.warns(RuntimeWarning, match="begun to spill"):
        assert holds(filled(40, 1), 1)
    assert calls() == 0


@pytest.mark.parametrize("variables", [{}, {"STAND_IN_NVML_ENTRY": 32}, {"STAND_IN_MIG": 1}])
def test_nvml_gives_the_right_figures(tmp_path, variables):
    (tmp_path / "libnvidia-ml.so.1").symlink_to(stand_in.build())
    code = "import mmgp, torch; mmgp.install(); print(mmgp.allocator.room() >> 20); torch.empty(1 << 30, device='cuda')"
    env = environment_for("simulated", LD_LIBRARY_PATH=tmp_path, CUDA_VISIBLE_DEVICES="MIG-0", **variables)
    result = python("-c", code, env=env)
    assert result.stdout == "724\n"
    assert "Other processes hold 300.00 MiB" in result.stderr


@in_child(STAND_IN_VRAM_MIB=24576)
def test_reservations_respect_a_limit_on_addresses():
    torch.zeros(1).cuda()
    before = status_of_this_process("VmSize")
    resource.setrlimit(resource.RLIMIT_AS, (before + (64 << 30), resource.RLIM_INFINITY))
    mmgp.install(ram=False)
    before = status_of_this_process("VmSize")
    kept = [empty(100) for _ in range(19)]
    for size in range(150, 900, 25):
        del kept[::2]
        empty(size)
        kept += [empty(100) for _ in range(19 - len(kept))]
    assert status_of_this_process("VmSize") - before < 5 * torch.cuda.memory_reserved()
    del kept
    torch.cuda.empty_cache()
    assert status_of_this_process("VmSize") - before < 1 << 30


@contextlib.contextmanager
def no_descriptor_left():
    """They are used up. A limit of 0 would also make poll() fail in the driver's own thread."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (512, before[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, before)
        with contextlib.suppress(OSError):
            while True:
                stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        yield


@pytest.mark.parametrize("spill", [True, "in_place"])
@in_child("gpu")
def test_spill_goes_on_when_no_descriptor_is_left(spill):
    mmgp.install(spill=spill, vram_limit="64MiB")
    warnings.simplefilter("ignore")
    kept = [empty(40).fill_(1)]
    with no_descriptor_left():
        kept += [empty(40).fill_(seed) for seed in range(2, 6)]
    assert allocator.stats()["spilled"] >= 136 * MIB
    assert all(each.cpu().eq(seed).all() for seed, each in enumerate(kept, 1))


@in_child("simulated")
def test_ram_is_pinned_when_no_descriptor_is_left():
    mmgp.install()
    empty(1)
    with no_descriptor_left():
        tensor = pinned.empty(8 * MIB, torch.uint8)
    assert tensor.is_pinned()


@in_child("any")
def test_many_holes_between_cpu_tensors_cost_few_mappings():
    allocator.ram.install()
    tensors = [torch.empty(MIB, dtype=torch.uint8) for _ in range(70_000)]
    del tensors[::2]
    assert allocator.ram.stats()["live"] == 35_000 * MIB
    assert len(Path("/proc/self/maps").read_text().splitlines()) < 10_000
    (thread := threading.Thread(target=tensors.clear)).start()
    thread.join()
    assert allocator.ram.stats()["live"] == 0


@in_child(both_bindings=True)
def test_an_absurd_request_gets_pytorchs_message():
    mmgp.install()
    with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate more than 1EB memory\."):
        torch.empty(1 << 61, dtype=torch.int8, device="cuda")


@in_child()
def test_a_snapshots_history_ends_with_the_latest_allocation():
    mmgp.install()
    torch.cuda.memory._record_memory_history()
    kept = empty(3)
    last = torch.cuda.memory._snapshot()["device_traces"][0][-1]
    assert (last["action"], last["addr"]) == ("alloc", kept.data_ptr())
