"""Pinned RAM, and parameters that are read in place from it."""

import ctypes
import gc
import mmap
import os
import signal

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import mmgp
import stand_in
from isolation import in_child
from mmgp import mapped, pinned, runtime
from mmgp.errors import RamShortError
from tensors import MIB, holds, pattern


def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE") / MIB


@pytest.mark.parametrize("installed", [False, True])
@in_child()
def test_a_tensor_takes_its_own_size_until_its_last_alias_is_gone(installed):
    if installed:
        mmgp.install()
    source = pattern(129.5, 1)
    pinned.pin(source[: 40 * MIB]).cuda()
    before = resident()
    tensor = pinned.pin(source, owner="model")
    assert 129 <= resident() - before <= 131
    assert tensor.is_pinned()
    assert pinned.by_owner() == {"model": (1, 129.5 * MIB)}
    if (child := os.fork()) == 0:
        os._exit(resident() > before + 64)
    assert os.waitpid(child, 0)[1] == 0
    if (child := os.fork()) == 0:
        own = [mmap.mmap(-1, 4 * MIB) for _ in range(100)]
        ctypes.string_at(tensor.data_ptr() + 64 * MIB, 1)
        os._exit(len(own))
    assert os.WTERMSIG(os.waitpid(child, 0)[1]) == signal.SIGSEGV
    alias, part = pinned.on_device(tensor), tensor[5:]
    del tensor
    assert alias.is_cuda
    assert torch.equal(alias.cpu(), source)
    del alias
    assert pinned.by_owner()["model"].blocks == 1
    before = resident()
    del part
    assert before - resident() >= 129
    assert pinned.by_owner() == {}


@in_child()
def test_a_copy_outlives_its_pinned_source_and_bad_requests_change_nothing():
    mmgp.install()
    assert holds(pinned.pin(pattern(30, 1)).cuda(non_blocking=True), 1)
    channels_last = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    kept = pinned.pin(channels_last)
    assert (kept.stride(), torch.equal(kept, channels_last)) == (channels_last.stride(), True)
    assert pinned.empty((0, 3)).shape == (0, 3)
    pinned.set_cap("1MiB")
    with pytest.raises(RamShortError, match=r"exceed the cap of 1\.00 MiB"):
        pinned.empty(MIB, torch.uint8)
    pinned.set_cap(0)
    with pytest.raises(RamShortError, match="less than the margin"):
        pinned.empty(1 << 45)
    with pytest.raises(TypeError, match="ordinary dense tensor"):
        pinned.pin(torch.eye(2).to_sparse())
    with pytest.raises(ValueError, match=r"not made by mmgp\.pinned"):
        pinned.on_device(channels_last)
    assert list(pinned.by_owner().values()) == [(1, os.sysconf("SC_PAGESIZE"))]


def models():
    table, head, packed = nn.Embedding(512, 1024), nn.Linear(1024, 512), nn.Module()
    head.weight = table.weight
    head.register_buffer("row", table.weight.detach()[7])
    packed.weight = nn.Parameter(TwoTensor(torch.ones(256, 1024), torch.zeros(256, 1024)))
    runtime.map_in_ram(table, packed)
    return {"encoder": nn.Sequential(table, packed), "decoder": head}


@in_child()
def test_marked_parameters_and_their_aliases_are_mapped_once():
    mmgp.install()
    models()  # A first TwoTensor imports modules, whose frames keep their callers.
    gc.disable()  # The RAM must not wait for a collection.
    both = models()
    (table, packed), head = both["encoder"], both["decoder"]
    weight, expected = table.weight, table.weight.detach().clone()
    with pytest.warns(RuntimeWarning, match="decoder will multiply by a weight in RAM"):
        assert mapped.map_parameters(both, 0) == 4 * MIB
    assert table.weight is head.weight is weight
    assert head.row.data_ptr() == weight[7].data_ptr()
    assert [mapped.is_mapped(each) for each in (weight, head.row, packed.weight, head.bias)] == [True] * 3 + [False]
    assert isinstance(packed.weight, TwoTensor)
    assert torch.equal(packed.weight.a.cpu(), torch.ones(256, 1024))
    assert torch.equal(weight.cpu(), expected)
    assert (torch.cuda.memory_reserved(), mapped.map_parameters(both, 1)) == (0, 0)
    del both, table, packed, head
    assert pinned.by_owner() == {"mapped": (1, 2 * MIB)}
    del weight
    assert pinned.by_owner() == {}


@in_child()
def test_parameters_from_inference_mode_stay_usable():
    with torch.inference_mode():
        table = nn.Embedding(8, 4)
        expected = table.weight[3].clone()
    runtime.map_in_ram(table)
    mapped.map_parameters({"table": table}, 0)
    with torch.inference_mode():
        assert torch.equal(table.weight[3].cpu(), expected)


@in_child("simulated")
def test_parameters_that_cannot_be_mapped_stay_as_they_were():
    both = models()
    with pytest.warns(RuntimeWarning, match="stay as they were: they would exceed the cap"):
        assert mapped.map_parameters(both, 3 * MIB) == 0
    stand_in.controls().stand_in_fail(b"register_ram", 999, 1)
    with pytest.warns(RuntimeWarning, match="stay as they were: the driver could not pin RAM"):
        assert mapped.map_parameters(both, 0) == 0
    assert all(each.is_cpu for model in both.values() for each in model.parameters())
    assert pinned.by_owner() == {}
    runtime.map_in_ram(unloaded := nn.Embedding(4, 4, device="meta"))
    with pytest.raises(ValueError, match=r"text\.weight is on the meta device"):
        mapped.map_parameters({"text": unloaded}, 0)
