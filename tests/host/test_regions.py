"""Regions that sleep and wake."""

import threading

import pytest
import torch

import mmgp
from isolation import in_child
from mmgp import allocator, pinned
from mmgp.errors import RamShortError
from tensors import MIB, empty, filled, holds


def test_without_the_allocator_a_region_keeps_its_vram_and_says_so():
    with mmgp.region("idle"), pytest.warns(RuntimeWarning, match="keeps its VRAM"):
        assert mmgp.sleep("idle") == mmgp.wake("idle") == mmgp.unspill() == 0
    with pytest.raises(ValueError, match="no region 'idel'"):
        mmgp.sleep("idel")
    with pytest.raises(TypeError, match="must be text"), mmgp.region(1):
        pass


@in_child(both_bindings=True)
def test_a_region_gives_up_its_vram_and_gets_it_back():
    mmgp.install()
    with mmgp.region("weights"):
        torch.cuda.empty_cache()
    workspaces, outside = torch.cuda.memory_reserved(), []
    allocator.set_vram_limit(workspaces + 128 * MIB)
    with mmgp.region("weights"):
        holes = [empty(16) for _ in range(3)]
        del holes[::2]
        weights = [filled(32, 1), filled(0.5, 2), filled(13.5, 3)]
        with mmgp.region("cache"):
            torch.cuda.empty_cache()  # From PyTorch 2.16, the workspaces that entering makes are freed again.
            cache = filled(20, 4)
        thread = threading.Thread(target=lambda: outside.append(filled(2, 5)))
        thread.start()
        thread.join()
    assert allocator.stats()["views"] > 0
    del holes

    awake = torch.cuda.memory_reserved()
    assert mmgp.sleep("weights") == 62 * MIB
    assert (mmgp.sleep("weights"), mmgp.sleep("cache", keep=False)) == (0, 20 * MIB)
    assert torch.cuda.memory_reserved() == awake - 82 * MIB
    assert pinned.by_owner()["regions"].nbytes == 46 * MIB
    assert all(holds(each, seed) for seed, each in enumerate(weights, 1))
    weights[1].copy_(filled(0.5, 2).cpu())
    with pytest.raises(RuntimeError, match="is asleep"), mmgp.region("weights"):
        pass

    large = empty(100)
    with pytest.raises(torch.cuda.OutOfMemoryError, match=r"^CUDA out of memory\. .* 'weights' is still asleep"):
        mmgp.wake("weights")
    del large
    assert (mmgp.wake("weights"), mmgp.wake("weights"), mmgp.wake("cache")) == (46 * MIB, 0, 20 * MIB)
    assert all(holds(each, seed) for seed, each in enumerate(weights, 1))
    assert holds(cache.copy_(filled(20, 6)), 6)
    assert holds(outside.pop(), 5)

    mmgp.sleep("weights")
    mmgp.sleep("weights", keep=False)
    mmgp.sleep("cache")
    assert pinned.by_owner()["regions"].nbytes == 20 * MIB
    del weights, cache
    torch.cuda.empty_cache()
    assert (torch.cuda.memory_reserved(), pinned.by_owner(), allocator.stats()["asleep"]) == (workspaces, {}, 0)


@in_child("simulated", STAND_IN_DEVICES=2)
def test_a_region_that_cannot_sleep_on_one_gpu_stays_as_it_is_on_all():
    mmgp.install()
    with mmgp.region("weights"):
        first, tensor = filled(8, 2, "cuda:0"), filled(20, 1, "cuda:1")
    pinned.set_cap("10MiB")
    with pytest.raises(RamShortError, match="exceed the cap"):
        mmgp.sleep("weights")
    tensor.untyped_storage()._share_cuda_()
    with pytest.raises(RuntimeError, match="shared with another process"):
        mmgp.sleep("weights", keep=False)
    assert holds(tensor, 1)
    assert holds(first, 2)
    assert [allocator.stats(device)["asleep"] for device in range(2)] == [0, 0]
