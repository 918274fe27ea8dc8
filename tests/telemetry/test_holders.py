"""Whose each allocation is, what it is for, and where it lies."""

import copy
import dataclasses
import gc
import sys
import tempfile
import threading
import time
import weakref

import pytest
import torch
from torch import nn

import mmgp
from isolation import in_child
from jobs import Outer, fail, forward, step, tower
from mmgp._analysis.breakdown import break_down
from mmgp._reports import report_text
from mmgp._telemetry import inventory
from mmgp._telemetry.census import CENSUS
from mmgp._telemetry.recorder import VRAM
from mmgp.allocator import debug
from mmgp.sizes import MIB, in_words
from tensors import empty


def report():
    with tempfile.TemporaryDirectory() as folder:
        return debug.report(f"{folder}/report.json")


def models(moment):
    return {each["name"]: each for each in moment["models"]}


def without_a_census():
    ((_, moment),) = VRAM.findings().live
    return break_down(moment.groups(), VRAM.describe(moment.origins()), moment.total)


def in_mib(sizes):
    return {name: nbytes / MIB for name, nbytes in sizes.items() if nbytes}


@pytest.mark.parametrize("mib", [2, 1 / 64])
@in_child(STAND_IN_VRAM_MIB=8192)
def test_a_model_of_many_weights_in_training_is_exact(mib):
    mmgp.install()
    model = tower(500, mib).cuda()
    debug.name_models({"deep": model})
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        step(model, optimizer)
    found = report()
    deep, size = models(found["live"][0])["deep"], 500 * mib
    assert in_mib(deep["roles"]) == {"weights": size, "gradients": size, "optimizer": 2 * size}
    assert deep["modules"] == [{"name": "*", "bytes": 4 * size * MIB}]
    assert f"| deep | {in_words(deep['bytes'])} |" in report_text.summary(found).partition("Still live")[2]


@in_child()
def test_a_backward_pass_has_its_forwards_origin_and_roles_need_no_census():
    mmgp.install()
    model = tower(4, 4).cuda()
    debug.name_models({"net": model})
    optimizer = torch.optim.AdamW(model.parameters())
    step(model, optimizer)
    with debug.tag("second"):
        output = forward(model)
    with torch.no_grad():
        _unsaved = forward(model)
    seen = []
    model[1].weight.register_hook(lambda _: seen.append(without_a_census()))
    sums = without_a_census()
    assert in_mib(sums["roles"]) == {"weights": 16, "gradients": 16, "optimizer": 32, "activations": 32, "rest": 8}
    optimizer.zero_grad()
    output.backward(torch.empty_like(output))
    made = {each["role"]: each for each in seen[0]["holders"] if each["role"] in ("gradients", "backward")}
    assert "gradients" in made
    for holder in made.values():
        assert (holder["model"], holder["tags"], holder["line"].endswith("in forward")) == ("net", ["second"], True)


@in_child()
def test_an_optimizers_closure_is_not_the_optimizer():
    mmgp.install()
    model = tower(1, 4).cuda()
    kept = []
    torch.optim.SGD(model.parameters()).step(lambda: kept.append(empty(8)))
    assert [each["role"] for each in without_a_census()["holders"]] == ["other", "weights"]


@in_child()
def test_a_copy_is_not_charged_to_its_original():
    mmgp.install()
    model = tower(3, 4).cuda()
    debug.name_models({"student": model})
    teacher = copy.deepcopy(model)
    assert in_mib({name: each["bytes"] for name, each in models(without_a_census()).items()}) == {
        "student": 12,
        "a copy of student": 12,
    }
    debug.name_models({"teacher": teacher})
    found = report()
    for moment in (found["live"][0], found["phases"][0]):
        roles = {name: in_mib(each["roles"]) for name, each in models(moment).items()}
        assert roles == {"student": {"weights": 12}, "teacher": {"weights": 12}}


@in_child()
def test_a_model_is_named_after_its_root_and_owns_weights_that_a_loader_has_made():
    mmgp.install()
    _built = tower(1, 4, "cuda")
    loaded = Outer()
    loaded.blocks[1].weight = nn.Parameter(torch.empty(2 * MIB, device="cuda"))
    loaded.blocks[1].register_buffer("sparse", torch.ones(3).to_sparse())
    loaded.lazy = nn.LazyLinear(3)
    found = {name: each["modules"] for name, each in models(report()["live"][0]).items()}
    assert found == {"Outer": [{"name": "blocks.*", "bytes": 8 * MIB}], "Sequential": [{"name": "*", "bytes": 4 * MIB}]}


@in_child()
def test_a_census_keeps_nothing_alive_and_a_collection_waits_for_it():
    mmgp.install()
    gc.disable()
    model, tensor = tower(2, 4).cuda(), empty(8)
    model.cycle = [model]
    CENSUS.take()
    del tensor
    assert torch.cuda.memory_allocated() == 8 * MIB
    is_claiming, may_go_on, claim = threading.Event(), threading.Event(), inventory._claim
    inventory._claim = lambda *arguments: (is_claiming.set(), may_go_on.wait(), claim(*arguments))
    threading.Thread(target=CENSUS.take).start()
    is_claiming.wait()
    threading.Timer(0.2, may_go_on.set).start()
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert (alive(), torch.cuda.memory_allocated()) == (None, 0)


@in_child()
def test_a_request_waits_for_a_census_that_holds_a_deleted_model():
    mmgp.install(vram_limit=100 * MIB)
    model = tower(8, 8).cuda()
    is_claiming, may_go_on, claim = threading.Event(), threading.Event(), inventory._claim
    inventory._claim = lambda *arguments: (is_claiming.set(), may_go_on.wait(), claim(*arguments))
    threading.Thread(target=CENSUS.take_beside_the_job).start()
    is_claiming.wait()
    threading.Timer(0.2, may_go_on.set).start()
    del model
    assert len(empty(80)) == 80 * MIB


@in_child()
def test_censuses_beside_a_training_loop_harm_nothing_and_add_no_origins():
    mmgp.install()
    model, flat = tower(20, 2).cuda(), torch.empty(4 * MIB, device="cuda")
    optimizers = [torch.optim.AdamW(model.parameters()) for _ in range(2)]
    model.register_buffer("part", flat[:8])
    optimizers[1].state[model[0].weight]["part"] = flat[8:16]
    CENSUS.take()
    gc.freeze()
    end = time.monotonic() + 3
    sys.setswitchinterval(1e-5)

    def train():
        while time.monotonic() < end:
            step(model, optimizers[0])

    trainer = threading.Thread(target=train)
    trainer.start()
    while trainer.is_alive():
        CENSUS.take(searches=False)
    CENSUS.take()
    ((_, before),) = VRAM.findings().live
    CENSUS.take()
    ((_, after),) = VRAM.findings().live
    assert (before.origins(), VRAM.training[0]["trainable"]) == (after.origins(), 40 * MIB)


@in_child()
def test_a_module_that_misbehaves_loses_only_its_own_names():
    @dataclasses.dataclass
    class Unhashable(nn.Module):
        size: int

    class Hostile(torch.Tensor):
        def __tensor_flatten__(self):
            raise KeyError

    mmgp.install(vram_limit=100 * MIB)
    _unbuilt, odd, _model = Unhashable(1), nn.Module(), tower(2, 8).cuda()
    odd.register_buffer("hostile", torch.empty(1).as_subclass(Hostile))
    odd.named_modules = None
    assert "weights of Sequential" in fail(90)
    assert list(models(report()["failures"][0])) == ["Sequential"]


@in_child()
def test_a_layer_that_has_left_a_named_model_does_not_pass_its_name_on():
    mmgp.install()
    debug.name_models({"teacher": (teacher := tower(50, 2))})
    for index in range(50):
        teacher[index] = nn.Identity()
    _student = tower(50, 2).cuda()
    assert list(models(report()["live"][0])) == ["Sequential"]


@in_child()
def test_models_of_one_class_are_told_apart():
    mmgp.install()
    _models = [tower(3, 8).cuda(), tower(2, 8).cuda()]
    found = {name: each["bytes"] // MIB for name, each in models(report()["live"][0]).items()}
    assert found == {"Sequential": 24, "Sequential (2)": 16}


@in_child()
def test_a_failure_while_a_model_moves_counts_the_whole_model():
    mmgp.install(vram_limit=100 * MIB)
    model = tower(40, 8)
    with pytest.raises(torch.OutOfMemoryError):
        model.cuda()
    advice = report()["failures"][0]["advice"]
    assert ("needs about 320.00 MiB" in advice["text"], "mmgp.offload" in advice["code"]) == (True, True), advice


@in_child()
def test_small_tensors_that_leak_get_an_origin_long_after_the_start():
    mmgp.install()
    for _ in range(30_000):
        empty(1 / 1024)
    _leaked = [torch.empty(1, device="cuda") for _ in range(100)]
    (holder,) = report()["live"][0]["holders"]
    assert (holder["allocations"] >= 99, holder["bytes"] / holder["allocations"]) == (True, 512)


@in_child(both_bindings=True)
def test_the_error_names_the_three_largest_holders():
    mmgp.install(vram_limit=200 * MIB)
    debug.name_models({"big\nmodel": (big := tower(8, 8).cuda())})
    _kept = [tower(2, 16).cuda(), empty(40), big]
    _small = torch.empty(MIB, device="cuda")
    named = fail(150).partition("The largest holders of VRAM: ")[2].partition(". Try next")[0].split("; ")
    assert (named[0], named[2], len(named)) == (
        "weights of big model (64.00 MiB)",
        "weights of Sequential (32.00 MiB)",
        3,
    )
    assert named[1].endswith("in empty (40.00 MiB)")


@in_child()
def test_sleeping_and_spilled_tensors_are_marked_until_they_are_back():
    mmgp.install()
    with mmgp.region("cache"), debug.tag("sleeper"):
        _sleeper = empty(8)
    mmgp.sleep("cache")
    # On a real GPU, entering a region makes cuBLAS's workspaces.
    mmgp.install(spill="in_place", vram_limit=torch.cuda.memory_reserved() + 100 * MIB)
    filler = empty(60)
    with pytest.warns(RuntimeWarning, match="spill"), debug.tag("late"):
        _late = empty(60)

    def away():
        return {each["tags"][0]: each["away"] for each in report()["live"][0]["holders"] if each["tags"]}

    assert away() == {"sleeper": {"asleep": 8 * MIB}, "late": {"spilled": mmgp.allocator.stats()["spilled"]}}
    del filler
    mmgp.unspill(), mmgp.wake("cache")
    assert away() == {"sleeper": {}, "late": {}}
    assert report()["phases"][0]["away"]["asleep"] == 8 * MIB


@in_child()
def test_a_census_fixes_no_pageable_weight_and_knows_those_that_are_paged_out():
    mmgp.install(spill=True, vram_limit=64 * MIB)
    with pytest.warns(RuntimeWarning, match="spill"):
        model = tower(16, 8).cuda()
    debug.name_models({"net": model})
    net, stats = models(report()["live"][0])["net"], mmgp.allocator.stats()
    assert (net["roles"]["weights"], net["away"], stats["fixed"]) == (128 * MIB, {"paged_out": stats["paged_out"]}, 0)
    assert "more than fits" in report()["phases"][0]["advice"]["text"]
