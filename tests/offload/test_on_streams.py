"""The real uploader, on the simulated GPU and on a real one. The layers only copy, so that no kernel is needed."""

import os
import tempfile
import threading
import traceback

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import mmgp
import stand_in
from isolation import in_child
from mmgp import allocator, offload
from mmgp.sizes import MIB
from tensors import empty, holds, pattern, pinned_by_mmgp


class Layer(nn.Module):
    def __init__(self, mib, seed):
        super().__init__()
        self.weight = nn.Parameter(pattern(mib, seed).clone(), requires_grad=False)

    def forward(self, out):
        return out[: len(self.weight)].copy_(self.weight[: len(out)])


class Copier(nn.Module):
    """Layer n's weight is pattern n. A call returns a copy of each one's start, and holds `work` MiB meanwhile."""

    def __init__(self, sizes):
        super().__init__()
        self.layers = nn.ModuleList(Layer(mib, seed) for seed, mib in enumerate(sizes))

    def forward(self, order=None, work=0, start=64):
        order = range(len(self.layers)) if order is None else order
        held = empty(work)
        copies = {seed: self.layers[seed](empty(min(start, len(self.layers[seed].weight) / MIB))) for seed in order}
        del held
        return copies


def are_right(*results):
    return all(holds(copy, seed) for copies in results for seed, copy in copies.items())


@in_child()
@pytest.mark.parametrize("profile", [1, 2, 5])
def test_copies_and_readers_are_ordered_by_events(profile):
    allocator.install()
    model = Copier([1, 1, 9, 9, 20, 20, 1, 1, 9, 9])
    manager = offload.profile(model, profile, budgets=0 if profile == 1 else 30)
    results = [model(), model(), model([9, 0, 4, 5, 2])]
    with torch.cuda.stream(torch.cuda.Stream()):
        results.append(model())
    results.append(model([5, 4, 3]))
    torch.cuda.synchronize()
    assert are_right(*results)
    assert list(pinned_by_mmgp()) == ["ring" if profile == 5 else "transformer"]
    del results
    manager.release()
    assert (allocator.stats()["reserved"], pinned_by_mmgp()) == (0, {})


@in_child()
def test_pinning_gives_the_pageable_copies_back_without_an_event_for_each_chunk():
    mmgp.install()
    model = Copier([9] * 16)
    allocator.ram.release()
    cursor, before = allocator.events.since()[1], allocator.ram.stats()["releases"]
    offload.profile(model, 2, budgets=30)
    found = [each for each in allocator.events.since(cursor)[0] if each["kind"] == "ram release"]
    assert {each.get("cause") for each in found} == {"pinning"}
    assert sum(each["count"] for each in found) == allocator.ram.stats()["releases"] - before > 1
    assert sum(each["size"] for each in found) >= 16 * 9 * MIB


@in_child()
def test_the_cpu_never_waits_for_pinned_weights():
    model = Copier([2] * 12)
    offload.profile(model, 2, budgets=7)
    model()
    for waiter, name in ((torch.cuda, "synchronize"), (torch.cuda.Event, "synchronize"), (torch.Tensor, "to")):
        setattr(waiter, name, None)
    assert are_right(model(), model([7, 3]), model())


@in_child(both_bindings=True)
def test_the_preload_fills_what_is_left_and_gives_it_back():
    allocator.install()
    allocator.set_vram_limit(400 * MIB)
    asked = []
    allocator.set_pressure_callback(lambda size, device: asked.append(size))
    model = Copier([8] * 40)
    manager = offload.profile(model, 2)

    def weights_after(work):
        assert are_right(model(work=work, start=1 / 64))
        return allocator.stats()["allocated"] / MIB

    assert weights_after(20) == 24
    assert 230 <= weights_after(20) <= 252
    assert weights_after(300) < 100
    assert len({weights_after(work) for work in (20, 300, 20, 300)}) == 1
    assert [weights_after(20) for _ in range(9)][-1] >= 230
    assert len(empty(360)) == 360 * MIB, "it also yields between calls"
    assert not asked
    with pytest.raises(torch.OutOfMemoryError):
        model(work=390)
    assert asked
    assert weights_after(20) == 24
    manager.release()
    asked.clear()
    with pytest.raises(torch.OutOfMemoryError):
        empty(500)
    assert asked


@in_child()
def test_a_preload_that_finds_less_room_than_was_reported_fails_no_step():
    allocator.install()
    allocator.set_vram_limit(200 * MIB)
    torch.cuda.mem_get_info = lambda device: (600 * MIB, 800 * MIB)
    offload.profile(model := Copier([8] * 30), 2)
    assert all(are_right(model(start=1 / 64)) for _ in range(4))


@in_child()
def test_a_layer_whose_view_lives_on_is_awaited_by_another_stream_too():
    model = Copier([2] * 6)
    model.layers[3].peek = lambda: model.layers[3].weight[:1]
    model.layers[3]._offload_hooks = ["peek"]

    def both():
        view = model.layers[3].peek()
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            return view, are_right(model([3]))

    model.generate = both
    offload.profile(model, 2, budgets=4)
    assert model.generate()[1]


@in_child()
def test_the_ring_serves_a_thread_that_outlives_the_main_one():
    def serve():
        threading.main_thread().join()
        try:
            assert are_right(model())
            # The harness looked for violations as the main thread ended, which was before this call.
            if os.environ.get("LD_PRELOAD", "").endswith("libcuda.so.1"):
                violation = stand_in.controls().stand_in_first_violation()
                assert not violation, violation
        except BaseException:
            traceback.print_exc()
            os._exit(1)  # An exception in a thread does not change the exit status.

    offload.profile(model := Copier([2] * 6), 5)
    threading.Thread(target=serve).start()


@in_child()
def test_a_mapped_table_is_outside_the_budget():
    allocator.install()
    model = Copier([20, 2, 2, 2, 2])
    mmgp.runtime.map_in_ram(model.layers[0])
    manager = offload.profile(model, 2, budgets=4)
    assert mmgp.mapped.is_mapped(model.layers[0].weight)
    assert are_right(model([1, 2, 3, 4]))
    assert allocator.stats()["allocated"] == 4 * MIB
    manager.release()
    assert (model.layers[0].weight.device.type, pinned_by_mmgp()) == ("cpu", {})
    assert holds(model.layers[0].weight, 0)


@in_child()
def test_a_checkpoint_that_was_loaded_pinned_is_not_pinned_again():
    with tempfile.NamedTemporaryFile() as file:
        save_file(Copier([2] * 6).state_dict(), file.name)
        offload.load_model_data(model := Copier([2] * 6).to("meta"), file.name, pinToMemory=True)
    manager = offload.profile(model, 2, budgets=4)
    assert pinned_by_mmgp() == {"checkpoint": (6, 12 * MIB)}
    assert are_right(model(), model())
    manager.release()
    assert pinned_by_mmgp() == {}


@in_child("gpu")
@pytest.mark.parametrize("profile", [2, 5])
def test_a_gpu_that_lags_far_behind_the_cpu_reads_the_right_weights(profile):
    model = Copier([1, 9, 9, 20, 20, 1] * 3)
    for layer in model.layers:
        layer.register_forward_pre_hook(lambda *_: torch.cuda._sleep(5_000_000))
    offload.profile(model, profile, budgets=45)
    results = [model() for _ in range(3)]
    model.layers[0].weight.zero_()
    assert are_right(*results)
    assert not model()[0].any()


@in_child("gpu")
def test_a_capture_is_refused():
    offload.profile(model := Copier([1] * 4), 2)
    with pytest.raises(RuntimeError, match="cannot be captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        model()
    assert are_right(model())


@in_child()
@pytest.mark.parametrize("profile", [2, 5])
def test_a_model_that_is_sent_to_the_cpu_holds_no_vram_and_streams_again_when_it_is_back(profile):
    allocator.install()
    model = Copier([9] * 6)
    offload.profile(model, profile, budgets=20)
    assert are_right(model())
    weight = model.to("cpu").layers[2].weight
    assert (type(weight), weight.device.type, allocator.stats()["allocated"]) == (nn.Parameter, "cpu", 0)
    weight.copy_(pattern(9, 7))
    assert weight is model.cuda().layers[2].weight
    assert (weight.device.type, allocator.stats()["allocated"]) == ("cuda", 0)
    copies = model()
    assert holds(copies.pop(2), 7)
    assert are_right(copies)
    del copies
    assert allocator.stats()["allocated"] <= 20 * MIB


class Experts(nn.Module):
    def __init__(self, first):
        super().__init__()
        rows = [pattern(2, seed).view(2, -1) for seed in range(first, first + 8)]
        self.weight = nn.Parameter(torch.stack(rows), requires_grad=False)

    def forward(self, pick):
        return empty(2).copy_(self.weight[pick].view(-1))


class Mixture(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.first, self.experts = first, Experts(first)

    def forward(self, tokens, pick):
        return {self.first + pick: self.experts(pick)}


class Mixtures(nn.ModuleList):
    def forward(self, tokens, pick):
        return [each(torch.empty(tokens, 1), pick) for each in self]


@in_child()
@pytest.mark.parametrize("profile", [2, 5])
def test_picked_experts_are_ordered_like_streamed_ones(profile):
    allocator.install()
    model = Mixtures(Mixture(8 * number) for number in range(4))
    manager = offload.profile(model, profile, autoPreload=False)
    results = [*model(1, 3), *model(99, 0), *model(1, 7)]
    with torch.cuda.stream(torch.cuda.Stream()):
        results += [*model(1, 2), *model(99, 5), *model(1, 1)]
    manager.release()
    assert are_right(*results)


@in_child()
def test_a_release_unpins_a_model_that_was_sent_to_the_cpu():
    model = Copier([9] * 3)
    manager = offload.profile(model, 2)
    model.cpu()
    manager.release()
    assert pinned_by_mmgp() == {}
    assert all(holds(layer.weight, seed) for seed, layer in enumerate(model.layers))


@in_child()
def test_mapped_weights_are_mapped_again_when_their_model_is_back():
    model = Copier([9] * 3)
    mmgp.runtime.map_in_ram(model.layers[1])
    offload.profile(model, 2, budgets=10)
    assert are_right(model.cpu().cuda()())
    assert mmgp.mapped.is_mapped(model.layers[1].weight)
