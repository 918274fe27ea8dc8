import random

import pytest

from mmgp.offload import options
from mmgp.offload.planning import plan
from mmgp.offload.planning.order import LayerOrder
from mmgp.offload.planning.plan import Layer
from mmgp.offload.planning.planner import Planner, Vram
from mmgp.offload.planning.ring_allocator import RingAllocator

BLOCK = [50] * 8 + [135] * 2
WAN = [Layer(50), Layer(300), *(Layer(size, block) for block in range(12) for size in BLOCK), Layer(1)]
TOTAL = sum(layer.nbytes for layer in WAN)


def taken(layers, placement):
    return placement.buffer_size + sum(layers[index].nbytes for index in placement.resident)


def test_a_model_that_fits_stays_whole():
    assert plan.place(WAN, TOTAL, None) == plan.Placement(frozenset(range(len(WAN))), 0)


@pytest.mark.parametrize("budget", [-5, 0, 1, 299, 300])
def test_a_budget_under_the_largest_layer_is_the_least_that_runs(budget):
    assert plan.place(WAN, budget, None) == plan.Placement(frozenset(), 300)


def test_a_parents_weights_count_towards_the_least():
    assert (
        plan.place([Layer(30), Layer(20, 0, ancestor_bytes=30), Layer(20, 1, ancestor_bytes=30)], 0, None).buffer_size
        == 50
    )


@pytest.mark.parametrize(("window", "buffer_size"), [(None, 670), (0, 135), (1, 1340), (3, 2680)])
def test_the_window_sizes_the_buffer_and_the_rest_keeps_layers(window, buffer_size):
    placement = plan.place(WAN, 4000, window)
    assert placement.buffer_size == buffer_size
    assert {0, 1, len(WAN) - 1} <= placement.resident
    assert 4000 - 50 < taken(WAN, placement) <= 4000


def test_resident_layers_are_spread_over_the_blocks():
    placement = plan.place(WAN, TOTAL // 2, None)
    counts = [sum(WAN[index].block == block for index in placement.resident) for block in range(12)]
    assert max(counts) - min(counts) <= 2


def test_any_placement_runs_and_keeps_its_budget():
    chance = random.Random(0)
    for _ in range(2000):
        layers = [Layer(chance.randint(1, 99), chance.choice([None, 0, 1, 2])) for _ in range(chance.randint(0, 12))]
        budget = chance.randint(0, 700)
        placement = plan.place(layers, budget, chance.choice([None, 0, 1, 5]))
        assert taken(layers, placement) <= max(budget, plan.min_buffer_size(layers))
        assert all(
            each.nbytes <= placement.buffer_size for at, each in enumerate(layers) if at not in placement.resident
        )


def test_working_vram_and_the_coefficient_both_cap_the_weights():
    assert [plan.cap_on_weights(1000, 0.8, working) for working in (0, 300, 2000)] == [800, 700, 0]


def planner(**given):
    return Planner(WAN, 10, options.parse(["unet"], None, given, can_preload=True).models["unet"])


def test_the_weights_of_other_models_count_towards_the_cap():
    assert planner().cap(Vram(spare=6000, total=10_000, held_by_others=4000)) == 4000
    assert planner().cap(Vram(spare=5000, total=10_000, held_by_others=4000), held=1000) == 3000


def test_a_model_that_is_forced_to_stream_leaves_the_spare_vram_to_the_preload():
    roomy, tight = Vram(2 * TOTAL, 2 * TOTAL, 0), Vram(5000, 5000, 0)
    assert [planner().is_forced_to_stream(each) for each in (roomy, tight)] == [False, True]
    assert planner().place(roomy).buffer_size == 0
    assert taken(WAN, planner().place(tight)) == sum(BLOCK)
    assert 3990 - 50 < taken(WAN, planner(autoPreload=False).place(tight)) <= 3990


def test_pinning_goes_by_model_and_then_to_the_towers():
    model = [Layer(30), Layer(10, 0), Layer(10, 1)]
    assert plan.to_pin([model, model], 75, only_blocks=False) == [[0, 1, 2], [1, 2]]
    assert plan.to_pin([model, model], 30, only_blocks=True) == [[1, 2], [1]]


def test_runs_keep_their_limit():
    assert plan.runs([9, 2, 2, 2, 5], 5) == [range(1), range(1, 3), range(3, 4), range(4, 5)]
    assert plan.runs([], 5) == []


def predictions(order, noted):
    for layer in noted:
        order.record(layer)
    order.rewind()
    return "".join(iter(order.predict, None))


def test_the_order_starts_as_defined_and_is_learned_across_steps():
    assert predictions(LayerOrder("abcd"), "a") == "bcda"
    assert predictions(LayerOrder("abcd"), "cadb" + "c") == "adbc"


def test_a_layer_with_two_places_has_a_successor_for_each():
    assert predictions(LayerOrder("abcdx"), "axbxc" * 2) == "axbxc"


def test_the_ring_allocator_goes_round_and_names_the_former_owners():
    busy = {"a", "b"}
    ring = RingAllocator(10, "nobody", busy.__contains__)
    assert ring.occupy(ring.find(4), 4, "a") == [((0, 4), "nobody")]
    assert ring.occupy(ring.find(4), 4, "b") == [((4, 8), "nobody")]
    assert ring.find(3) is None
    busy.remove("a")
    assert (ring.find(2), ring.find(3), ring.find(5)) == (8, 0, None)
    busy.clear()
    assert ring.occupy(2, 7, "c") == [((2, 4), "a"), ((4, 8), "b"), ((8, 9), "nobody")]
