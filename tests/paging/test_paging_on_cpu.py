"""Real kernels, with the CPU in the GPU's place. All is evicted before each operator, and its blocks ruined."""

import ctypes
import importlib.util

import pytest
import torch
from crowding import extension
from torch.utils.checkpoint import checkpoint

import operators
from isolation import in_child
from mmgp._install.paging import PagerConnection
from mmgp.native.paging_abi import Paging
from mmgp.native.vmm_alloc import Core, Library

SHARES = 2
on_the_cpu = in_child("simulated", STAND_IN_EAGER=1, STAND_IN_VRAM_MIB=8192)


class Pager:
    def __init__(self):
        torch.set_num_threads(1)
        self.core, self.connection = Core(Library()), PagerConnection()
        extension().allocate_cpu_tensors_from(self.core.handle)
        self.connection.connect(self.core, on_cpu=True)

    def run(self, mode, job):
        self.connection.set_mode(mode)
        return job()

    def moved_in(self):
        return self.core.paging.stats(0).moved_in


@pytest.mark.skipif(not importlib.util.find_spec("expecttest"), reason="the database needs expecttest")
@pytest.mark.parametrize("share", range(SHARES))
@on_the_cpu
def test_each_sample_of_the_operator_database_gives_the_same_bits(share):
    torch.cuda.is_available = lambda: False  # Some samples would otherwise launch kernels on the simulated GPU.
    chosen, pager = operators.share_of("cpu", share, SHARES), Pager()
    expected, found = (
        pager.run(mode, lambda: {each.full_name: list(operators.results_of(each, "cpu")) for each in chosen})
        for mode in (Paging.OFF, Paging.CHECKING)
    )
    samples = [each for results in expected.values() for each in results]
    assert [name for name in expected if found[name] != expected[name]] == []
    assert sum(each.endswith(("Error", "Exception")) for each in samples) < len(samples) / 50
    assert pager.moved_in() > 1000 * len(samples) > 5_000_000


@pytest.mark.parametrize("optimizer", ["foreach", "fused"])
@on_the_cpu
def test_training_gives_the_same_bits(optimizer):
    def train():
        torch.manual_seed(0)
        layers = [torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True) for _ in range(2)]
        model = torch.nn.ModuleList([torch.nn.Embedding(50, 16), torch.nn.BatchNorm1d(8), *layers])
        adam = torch.optim.AdamW(model.parameters(), **{optimizer: True})
        for batch in range(2, 5):
            with torch.autocast("cpu"):
                hidden = model[1](model[0](torch.randint(50, (batch, 8))))
                hidden = checkpoint(model[3], model[2](hidden), use_reentrant=False)
            hidden.float().sin().mean().backward()
            adam.step()
            adam.zero_grad()
        return operators.digest(model.state_dict())

    pager = Pager()
    assert pager.run(Paging.OFF, train) == pager.run(Paging.CHECKING, train)
    assert pager.moved_in() > 100_000


@on_the_cpu
def test_checking_exposes_a_wrong_promise():
    pager = Pager()
    pager.connection.set_mode(Paging.CHECKING)
    pager.connection.vouch_for("careless")

    def read_later(module):
        tensor, names = torch.ones(100), {"__name__": module}
        address = eval("lambda tensor: tensor.data_ptr()", names)(tensor)
        for _ in range(20):
            torch.zeros(1000)
        return ctypes.c_float.from_address(address).value

    assert read_later("unknown") == 1
    assert read_later("careless") != 1
