import copy
import functools
import gc
import inspect
import itertools
import random
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from mmgp import offload
from mmgp.allocator import events
from mmgp.errors import RamShortError
from mmgp.offload import progress
from mmgp.offload.transfer import staging
from mmgp.offload.weights import discovery
from mmgp.sizes import MIB
from zoo import LAYER, LEAST, WIDTH, Tower, noise, resident


def three(machine):
    models = {name: Tower(6) for name in ("encoder", "transformer", "vae")}
    return models, {name: resident(model, machine) for name, model in models.items()}


@pytest.mark.parametrize("profile", [1, 2, 5])
def test_models_come_and_go_in_any_order_and_co_tenants_stay(machine, profile):
    (models, twins), x = three(machine), noise(machine)
    manager = machine.offload(models, profile, coTenantsMap={"vae": ["encoder"]})
    active = []
    for name in random.Random(0).choices(list(models), k=30):
        assert torch.equal(models[name](x), twins[name](x))
        if name not in active:
            active = [*(each for each in active if (name, each) == ("vae", "encoder")), name]
        assert manager.active_models_ids == active


def test_loading_and_unloading_by_hand(machine):
    models, _ = three(machine)
    manager = machine.offload(models, 1, coTenantsMap={"vae": "encoder"})
    before = machine.allocated()
    manager.gpu_load("encoder"), manager.ensure_model_loaded("vae")
    assert machine.allocated() - before > 24 * LAYER
    manager.unload_all(keep=["vae"])
    assert manager.active_models_ids == ["vae"]
    for call in (manager.gpu_load, manager.unload_all):
        with pytest.raises(ValueError, match="no model 'clip'"):
            call("clip")
    manager.unload_all()
    assert (manager.active_models_ids, machine.allocated()) == ([], before)


@pytest.mark.parametrize("budget", [0, 0.3, LEAST])
def test_models_that_share_parts_and_call_one_another(machine, budget):
    first, second = Tower(4), Tower(4)
    second.blocks[0], second.blocks[2].first.weight = first.blocks[1], first.blocks[3].second.weight
    models = nn.ModuleDict({"first": first, "second": second, "part": first.blocks[2], "again": first})
    twins, x = resident(models, machine), noise(machine)
    for each in (models, twins):
        each["first"].blocks[1].first.register_forward_hook(
            lambda module, inputs, output, each=each: output + each["second"](output, order=[1, 2])
        )
    machine.offload(dict(models), 2, budgets=budget, coTenantsMap={"second": "first"})
    for name in random.Random(1).choices(list(models), k=20):
        assert torch.equal(models[name](x), twins[name](x))


def test_every_entry_point_brings_its_model(machine):
    class Coder(Tower):
        _offload_hooks = ("sample",)

        def sample(self, x):
            return x @ self.blocks[0].first.weight

        encode = decode = generate = sample

    manager = machine.offload(model := Coder(2), 1)
    for call in (model.sample, model.encode, model.decode, model.generate, model.forward, model.blocks[1].first):
        manager.unload_all()
        call(noise(machine))
        assert manager.active_models_ids == ["transformer"]


def test_towers_are_found_at_any_depth():
    model = nn.Sequential(nn.Linear(2, 2), nn.ModuleList([Tower(2), nn.Conv1d(1, 1, 1)]), Tower(3))
    assert list(discovery.blocks(model)) == [*model[1][0].blocks, *model[2].blocks]


@pytest.mark.parametrize("profile", [2, 5])
@pytest.mark.parametrize("options", [{}, {"budgets": 0.6}, {"prefetchWindow": 3}, {"asyncTransfers": False}])
def test_any_order_is_right_and_a_learned_one_moves_each_layer_once(machine, profile, options):
    model, chance = Tower(12), random.Random(2)
    twin, x = resident(model, machine), noise(machine)
    machine.offload(model, profile, autoPreload=False, **options)
    for order in [chance.choices(range(12), k=9) for _ in range(20)] + [chance.sample(range(12), 12)] * 3:
        assert torch.equal(model(x, order), twin(x, order))
    moved = sum(machine.uploaded_by(lambda: [model(x, order) for _ in range(4)])) / 4
    streamed = 24 - (6 if "budgets" in options else 0)
    assert moved == pytest.approx(streamed * LAYER, abs=LAYER)


def test_layers_lie_in_their_order_of_use_and_share_copies(machine):
    model, order = Tower(32), list(range(32))[::-1]
    twin, x = resident(model, machine), noise(machine)
    machine.offload(model, 2, prefetchWindow=15, autoPreload=False)
    model.blocks[31].first(x)  # A first call that teaches it nothing.
    assert all(torch.equal(model(x, order), twin(x, order)) for _ in range(3))
    assert len(machine.uploaded_by(model, x, order)) <= 64 / 8 + 2


def test_without_async_transfers_nothing_comes_early(machine):
    machine.offload(model := Tower(6), 2, asyncTransfers=False).gpu_load("transformer")
    assert machine.uploaded_by(model, noise(machine), [3]) == [LAYER, LAYER]


def test_a_block_in_a_loop_crosses_the_bus_once(machine):
    machine.offload(model := Tower(12), 2, prefetchWindow=1, autoPreload=False)
    assert sum(machine.uploaded_by(model, noise(machine), [4] * 50)) < 12 * LAYER


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({"budgets": LEAST}, 2 * LAYER),
        ({"budgets": 1}, MIB),
        ({"budgets": "25%"}, MIB),
        ({"budgets": 2, "workingVRAM": 3}, MIB),
        ({"budgets": 2, "vram_safety_coefficient": 0.25}, MIB),
    ],
)
def test_budgets_are_kept_and_used(machine, options, most):
    model, x = Tower(20), noise(machine)
    machine.shrink_to(4 * MIB)
    before = machine.allocated()
    machine.offload(model, 2, **options)
    model(x), model(x)
    assert most - LAYER <= machine.allocated() - before <= most
    assert most - LAYER <= machine.peak_weight_bytes <= most


def test_a_model_too_large_to_come_whole_is_streamed(machine):
    model = Tower(20)
    twin, x = resident(model, machine), noise(machine)
    machine.shrink_to(2 * MIB)
    before = machine.allocated()
    with pytest.warns(RuntimeWarning, match="transformer takes 2.54 MiB.* streamed"):
        machine.offload(model, 1)
    assert torch.equal(model(x), twin(x))
    assert machine.allocated() - before <= 0.8 * 2 * MIB


def pinned_shares(manager):
    return {
        model.name: sum(each.is_pinned for each in model.weights.layers) / len(model.weights.layers)
        for model in manager._scheduler.models
    }


def test_pinning_follows_priority_within_the_cap_and_frees_the_pageable_copy(machine):
    (models, twins), x = three(machine), noise(machine)
    storage = weakref.ref(models["transformer"].blocks[0].first.weight.untyped_storage())
    models["vae"].ballast = nn.Parameter(torch.ones(16 * MIB))
    cap = machine.pinned() + staging.SLOTS * MIB + 18.5 * LAYER
    with pytest.warns(RuntimeWarning, match="of encoder, .* of vae is not pinned.*perc_reserved_mem_max"):
        manager = machine.offload(models, 2, perc_reserved_mem_max=cap / machine.gpu.total_ram())
    assert pinned_shares(manager) == {"encoder": 0.5, "transformer": 1, "vae": 0}
    assert machine.pinned() <= cap
    assert storage() is None
    assert all(torch.equal(models[name](x), twins[name](x)) for name in models)


def test_partial_pinning_takes_only_the_blocks(machine):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), Tower(2))
    assert pinned_shares(machine.offload(model, pinnedMemory=True, partialPinning=True)) == {"transformer": 0.8}


def test_it_runs_when_nothing_can_be_pinned(machine):
    def refuse(nbytes, owner):
        raise RamShortError("RAM is short.")

    model, machine.gpu.pin = Tower(6), refuse
    twin, x = resident(model, machine), noise(machine)
    with pytest.warns(RuntimeWarning, match="not pinned.*RAM is short"):
        machine.offload(model, 2)
    assert torch.equal(model(x), twin(x))


@pytest.mark.parametrize("profile", [1, 2, 4, 5])
def test_release_gives_everything_back(machine, profile):
    (models, _), x = three(machine), noise(machine)
    models["vae"].register_buffer("mean", torch.ones(3))
    expected = {name: model(x.cpu()) for name, model in models.items()}
    attributes = [set(vars(module)) for module in models["vae"].modules()]
    before = machine.allocated(), machine.pinned()
    gc.disable()
    try:
        manager = machine.offload(models, profile)
        state = models["vae"].state_dict()
        del state["mean"]
        for model in models.values():
            model(x)
        assert machine.pinned() > before[1]
        manager.release(), manager.release()
        assert (machine.allocated(), machine.pinned()) == before
    finally:
        gc.enable()
    assert [set(vars(module)) for module in models["vae"].modules()] == attributes
    assert {(type(each), each.device.type) for each in models["vae"].parameters()} == {(nn.Parameter, "cpu")}
    assert all(torch.equal(model(x.cpu()), expected[name]) for name, model in models.items())
    assert torch.equal(state["blocks.0.first.weight"].cpu(), models["vae"].blocks[0].first.weight)
    with pytest.raises(RuntimeError, match="released"):
        manager.gpu_load("vae")
    models["vae"](x.cpu()).sum().backward()
    alive = weakref.ref(models.pop("encoder"))
    assert alive() is None


def test_other_wrappers_of_forward_survive(machine):
    model = Tower(2)
    model.forward = types.MethodType(lambda self, x, scale=2: Tower.forward(self, x) * scale, model)
    expected = resident(model, machine)(x := noise(machine))
    manager = machine.offload(model)
    assert torch.equal(copy.deepcopy(model)(x), expected)
    model.forward = functools.wraps(inner := model.forward)(lambda *args: -inner(*args))
    assert list(inspect.signature(model.forward).parameters) == ["x", "scale"]
    assert torch.equal(model(x), -expected)
    manager.release()
    assert torch.equal(model.to(machine.device)(x), -expected)


def test_a_second_profile_needs_a_release(machine):
    manager = machine.offload(model := Tower(2))
    with pytest.raises(ValueError, match=r"already offloaded.*release"):
        offload.all({"part": model.blocks[0]})
    manager.release()
    machine.offload(model, 1)
    assert model(noise(machine)).isfinite().all()


def test_a_failed_set_up_leaves_the_model_on_the_cpu(machine):
    def interrupt(nbytes, owner):
        if owner == "vae":
            raise KeyboardInterrupt
        return pin(nbytes, owner)

    (models, twins), pin, before = three(machine), machine.gpu.pin, machine.pinned()
    machine.gpu.pin = interrupt
    with pytest.raises(KeyboardInterrupt):
        machine.offload(models, 2)
    assert machine.pinned() == before
    for name, model in models.items():
        torch.testing.assert_close(model.state_dict(), twins[name].cpu().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("profile", [1, 2, 5])
def test_ctrl_c_at_any_call_leaves_it_usable(machine, profile):
    def interrupt(frame, event, argument):
        # Python looks for signals as a function starts, and as a built-in one returns.
        is_ours = "mmgp/offload" in frame.f_code.co_filename and frame.f_code.co_name != "<genexpr>"
        if event in ("call", "c_return") and is_ours and next(calls) == chosen:
            raise KeyboardInterrupt

    models = {"first": Tower(3), "second": Tower(1)}
    twin, x = resident(models["first"], machine), noise(machine)
    manager = machine.offload(models, profile)
    for chosen in itertools.count(step=3):
        calls = itertools.count()
        models["second"](x)
        try:
            with torch.no_grad():
                sys.setprofile(interrupt)
                models["first"](x, [2, 1, 0])
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert torch.equal(models["first"](x), twin(x)), chosen
        if next(calls) <= chosen:
            break
    assert chosen > 200
    manager.release()
    models["first"](x.cpu()).sum().backward()
    assert torch.is_autocast_cache_enabled()


def test_an_error_that_a_parent_catches_harms_nothing(machine):
    class Forgiving(Tower):
        def forward(self, x):
            with pytest.raises(RuntimeError):
                self.blocks[2].first(x[..., :3])
            return super().forward(x)

    model = Forgiving(4)
    twin, x = resident(model, machine), noise(machine)
    machine.offload(model, budgets=LEAST)
    assert torch.equal(model(x), twin(x))


@pytest.mark.parametrize("profile", [1, 2])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_training_gets_a_clear_error(machine, profile, is_frozen):
    model, x = Tower(4).requires_grad_(not is_frozen), noise(machine).requires_grad_(is_frozen)
    manager, before = machine.offload(model, profile), machine.allocated()
    loss = model(x).sum()
    with pytest.raises(RuntimeError, match=r"backward\(\) has reached transformer.*install\(spill=True\)"):
        loss.backward()
    manager.unload_all()
    assert machine.allocated() - before < LAYER, "the graph keeps weights"


def test_autocast_keeps_no_weights(machine):
    model = Tower(6)
    twin, x = resident(model, machine), noise(machine)
    autocast = functools.partial(torch.autocast, machine.device.type, torch.bfloat16)
    with torch.no_grad(), autocast():
        expected = twin(x)
    before = machine.allocated()
    machine.offload(model, budgets=LEAST)
    with torch.no_grad(), autocast():
        assert torch.equal(model(x), expected)
        assert machine.allocated() - before < 2 * LAYER, "autocast's cache holds weights or their casts"
    assert LAYER <= machine.peak_weight_bytes < 2 * LAYER


def test_threads_take_turns(machine):
    (models, twins), x = three(machine), noise(machine)
    machine.offload(models, 4)
    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(lambda name: torch.equal(models[name](x), twins[name](x)), list(models) * 10))


@pytest.mark.parametrize(
    ("ram_layers", "vram_layers", "chosen"),
    [(99, 99, 1), (99, 20, 2), (20, 99, 3), (20, 20, 4), (10, 20, 4), (2, 20, 5)],
)
@pytest.mark.filterwarnings("ignore:.*is not pinned")
def test_auto_chooses_by_the_ram_and_the_vram(machine, capsys, ram_layers, vram_layers, chosen):
    (models, twins), x = three(machine), noise(machine)
    machine.shrink_to(vram_layers * LAYER)
    share = (machine.pinned() + ram_layers * LAYER) / machine.gpu.total_ram()
    machine.offload(models, offload.profile_type.Auto, verboseLevel=1, perc_reserved_mem_max=share)
    assert f"Auto chose profile {chosen}, {offload.profile_type(chosen).name}." in capsys.readouterr().out
    assert all(torch.equal(models[name](x), twins[name](x)) for name in models)


def test_it_says_what_it_does(machine, capsys, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BEFORE_A_BAR", 0)
    models, _ = three(machine)
    machine.offload(models, 4).release()
    assert capsys.readouterr() == ("", "")
    events.start()
    try:
        cursor = events.since()[1]
        manager = machine.offload(models, 4, verboseLevel=1)
        models["vae"](noise(machine))
        manager.release()
        kinds = [
            event["kind"] for event in events.since(cursor)[0] if not event["kind"].startswith(("ram", "pin", "unpin"))
        ]
    finally:
        events.stop()
    assert kinds == ["ring", "load", "release", "unload", "released"]
    printed, bars = capsys.readouterr()
    assert "transformer has 780.00 KiB, of which 780.00 KiB is pinned. It streams through 192.00 KiB" in printed
    assert "Pinning" in bars
