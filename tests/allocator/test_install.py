"""Installing, and each way in which it is refused."""

import os
import sys
import warnings

import pytest

import mmgp
from isolation import has_gpu, in_child, python
from mmgp import allocator


def refused(message, mode="vmm"):
    import torch

    before = (allocator.active, torch.cuda.get_allocator_backend(), torch.cuda.mem_get_info, dict(os.environ))
    with pytest.raises(RuntimeError, match=message):
        allocator.install(mode)
    assert (allocator.active, torch.cuda.get_allocator_backend(), torch.cuda.mem_get_info, dict(os.environ)) == before


def test_importing_starts_nothing():
    script = (
        "import sys, threading, mmgp; print('torch' in sys.modules, threading.active_count(), mmgp.allocator.active)"
    )
    assert python("-c", script).stdout == "False 1 None\n"


@pytest.mark.parametrize(
    "arguments",
    [
        {"mode": "fast"},
        {"mode": None},
        {"large_mb": 0},
        {"large_mb": "256"},
        {"large_mb": float("nan")},
        {"chunk_mb": -2},
        {"chunk_mb": 3},
        {"chunk_mb": True},
        {"spill": "yes"},
        {"mode": "expandable", "spill": True},
    ],
)
def test_a_bad_argument_is_a_value_error(arguments):
    with pytest.raises(ValueError, match=list(arguments)[-1]):
        allocator.install(**arguments)


@pytest.mark.parametrize(
    "arguments", [{"spill": "never"}, {"ram": "no"}, {"vram_limit": "lots"}, {"vram_limit": "101%"}, {"headroom": "5%"}]
)
def test_a_bad_setting_is_a_value_error_on_any_machine(arguments):
    with pytest.raises(ValueError, match=str(*arguments.values())):
        mmgp.install(**arguments)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"STAND_IN_VERSION": 11010}, "CUDA 11.1, which is older than 11.2"),
        ({"STAND_IN_START_STATUS": 803}, r"failed to start \(CUDA error 803\)"),
        ({"STAND_IN_DEVICES": 0}, "sees no device"),
        ({"STAND_IN_VIRTUAL_MEMORY": 0}, "no virtual memory support"),
    ],
)
@in_child("simulated")
def test_an_unfit_driver_is_refused(variables, message):
    refused(message)
    refused(message, "expandable")


@pytest.mark.skipif(has_gpu(), reason="there is a driver")
@in_child("any")
def test_with_no_driver_the_job_goes_on_after_one_warning():
    refused("driver library could not be loaded")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = mmgp.install(vram_limit="1GiB")
    assert len(caught) == 1
    assert "no NVIDIA GPU" in str(caught[0].message)
    assert str(report).startswith("VRAM allocator: off.")
    assert set(allocator.stats().values()) == {0}


@in_child("simulated")
def test_an_unfit_pytorch_or_library_is_refused():
    import torch

    from mmgp.native import abi

    changes = [
        (torch.version, "hip", "6.2", "ROCm"),
        (torch.version, "cuda", None, "built without CUDA"),
        (torch, "__version__", "2.2.2+cu121", "older than 2.3"),
        (abi, "NUMBER", 99, "needs ABI 99"),
    ]
    for owner, name, value, message in changes:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, value)
            refused(message)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torch", None)
        with pytest.raises(RuntimeError, match="PyTorch could not be imported"):
            allocator.install()
    allocator.install()
    assert allocator.active == "vmm"


@in_child("simulated")
def test_without_a_backend_or_oom_error_the_plug_in_serves_after_one_warning():
    import torch

    from mmgp.native.vmm_alloc import Library

    Library()
    os.environ.update(CXX="false", MMGP_BINDING="backend")
    torch.__version__ = "2.6.0a0"
    refused(r"written for PyTorch's releases 2.7 to 2.\d+, not 2.6")
    os.environ["MMGP_BINDING"] = "fastest"
    with pytest.raises(ValueError, match="MMGP_BINDING"):
        mmgp.install()
    del os.environ["MMGP_BINDING"]
    with pytest.warns(
        RuntimeWarning, match=r"(?s)plug-in.*cudnn.benchmark.*raises RuntimeError.*Upgrade PyTorch"
    ) as caught:
        assert "plug-in" in str(mmgp.install(ram=False, vram_limit="8MiB"))
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match=r"^CUDA out of memory\.") as error:
        torch.empty(9 << 20, device="cuda")
    assert not isinstance(error.value, torch.cuda.OutOfMemoryError)
    kept = torch.empty(1 << 20, device="cuda")
    assert kept.nbytes == torch.cuda.memory_allocated()


@in_child(MMGP_BINDING="plugin")
def test_the_plug_in_cannot_take_over_once_cuda_has_started():
    import torch

    torch.empty(1, device="cuda")
    refused("not its plug-in.*An import can be what started it.*MMGP_INSTALL=1")
    with pytest.raises(RuntimeError, match="already started"):
        mmgp.install()


@in_child()
def test_a_second_install_changes_only_the_settings():
    import torch

    with pytest.warns(RuntimeWarning, match="no effect until"):
        allocator.set_vram_limit("64MiB")
    allocator.install("vmm", 256, 32)
    assert not torch.cuda.is_initialized()
    assert allocator.room() == 64 << 20
    allocator.install()
    assert "VRAM limit: 64.00 MiB" in str(mmgp.install())
    assert "VRAM limit: none" in str(mmgp.install(vram_limit=0))
    refused('"vmm" allocator is already installed', "expandable")


@in_child("simulated", PYTORCH_CUDA_ALLOC_CONF="expandable_segments:False, roundup_power2_divisions:[256:1,>:4]")
def test_expandable_mode_keeps_the_other_settings():
    import torch

    allocator.install("expandable")
    allocator.install("expandable")
    assert allocator.active == "expandable"
    assert os.environ["PYTORCH_CUDA_ALLOC_CONF"] == "roundup_power2_divisions:[256:1,>:4],expandable_segments:True"
    refused('"expandable" allocator is already installed')
    torch.cuda.init()
    settings = torch.cuda.memory._snapshot()["allocator_settings"]
    assert settings["expandable_segments"]
    assert settings["roundup_power2_divisions"]["1024"] == 4


@in_child("simulated", PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
def test_expandable_mode_needs_the_native_allocator():
    refused("its settings chose cudaMallocAsync", "expandable")
