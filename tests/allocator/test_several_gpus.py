"""Peer access, and ranks under torchrun. Only NCCL at world size 1 runs on a real GPU."""

import pytest
import torch

import mmgp
import stand_in
from isolation import ROOT, environment_for, in_child, python
from mmgp import allocator
from tensors import MIB, filled, holds


def torchrun(ranks, script, env):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    result = python(*launcher, "-m", "mmgp", "run", ROOT / "tests/support/ranks" / script, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.gpu
def test_ddp_and_fsdp_train_over_nccl():
    assert "trained" in torchrun(1, "training.py", environment_for("gpu"))


def test_two_ranks_reduce_and_gather_each_on_its_own_gpu():
    output = torchrun(2, "collectives.py", environment_for("simulated", STAND_IN_DEVICES=2, GLOO_SOCKET_IFNAME="lo"))
    assert all(f"rank {rank} done" in output for rank in range(2))


@in_child("simulated", STAND_IN_DEVICES=2)
def test_copies_between_devices_need_no_peer_access():
    mmgp.install()
    copy = filled(5, 3, "cuda:0").to("cuda:1")
    assert holds(copy, 3)
    assert [allocator.stats(index)["allocated"] for index in (0, 1)] == [0, 5 * MIB]


@in_child("simulated", STAND_IN_DEVICES=2, STAND_IN_PEER_ACCESS=1, both_bindings=True)
def test_peer_access_covers_earlier_and_later_pages():
    mmgp.install()
    earlier = filled(5, 1, "cuda:1")
    assert holds(filled(2, 2, "cuda:0").to("cuda:1"), 2)
    later = filled(40, 3, "cuda:1")
    torch.cuda.synchronize(1)
    for tensor in (earlier, later):
        stand_in.controls().stand_in_read(0, tensor.data_ptr(), tensor.numel())
    assert not stand_in.controls().stand_in_first_violation()
