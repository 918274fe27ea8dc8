"""Tensors that need no kernel, so that they work on the simulated GPU too."""

import random

import pytest
import torch

from mmgp import pinned
from mmgp.native.pytorch import Torch

MIB = 1 << 20
TORCH = Torch.installed().release


def from_torch(*release):
    return pytest.mark.skipif(release > TORCH, reason="this PyTorch does not have that")


def empty(mib, device="cuda"):
    return torch.empty(int(mib * MIB), dtype=torch.uint8, device=device)


def pattern(mib, seed):
    words = torch.arange(int(mib * MIB) // 4, dtype=torch.int32) * 7 + seed
    return words.view(torch.uint8)


def filled(mib, seed, device="cuda"):
    return pattern(mib, seed).to(device, non_blocking=True)


def holds(tensor, seed):
    return torch.equal(tensor.cpu(), pattern(tensor.numel() / MIB, seed))


def pinned_by_mmgp():
    """Leaves out PyTorch's own pinned tensors. On a real GPU, even `item()` makes one."""
    return {owner: holding for owner, holding in pinned.by_owner().items() if owner != "pin_memory"}


def shuffle_memory(seed):
    sizes, live = random.Random(seed), []
    for _ in range(60):
        live.append(empty(sizes.uniform(0.1, 40)).fill_(255))
        if len(live) > 6:
            del live[sizes.randrange(7)]
    live.clear()
    torch.cuda.empty_cache()
