"""torch.compile sees the graphs that it sees on the resident model."""

import copy
import itertools

import pytest
import torch
from torch import nn

from mmgp.offload.transfer import prefetch
from zoo import LAYER, LEAST, Block, Tower, llama, noise, resident, wan_inputs, wan_transformer


class Backend:
    """Keeps the operations of each graph, and runs it as it is."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph, inputs):
        self.graphs.append([str(node.target) for node in graph.graph.nodes if node.op.startswith("call_")])
        return graph.forward


@pytest.fixture
def backend():
    torch.compiler.reset()
    with torch.no_grad():
        yield Backend()
    torch.compiler.reset()


def graphs_of(model, *inputs):
    torch.compile(model, backend=(backend := Backend()), fullgraph=True)(*inputs)
    torch.compiler.reset()
    return backend.graphs


@pytest.mark.parametrize("place", [{"profile": 1}, {"profile": 2}, {"profile": 5, "budgets": LEAST}], ids=str)
@pytest.mark.parametrize("is_first", [True, False])
def test_repeated_blocks_share_one_graph(machine, backend, place, is_first):
    model, inputs = wan_transformer(), wan_inputs(machine)
    twin = resident(model, machine)
    expected = twin(*inputs).sample
    twin.compile_repeated_blocks(fullgraph=True, backend=(theirs := Backend()))
    twin(*inputs)
    torch.compiler.reset()
    steps = [
        lambda: model.compile_repeated_blocks(fullgraph=True, backend=backend),
        lambda: machine.offload(model, **place),
    ]
    for step in steps if is_first else steps[::-1]:
        step()
    for _ in range(3):
        assert torch.equal(model(*inputs).sample, expected)
        machine.managers[-1].unload_all()
    assert len(backend.graphs) == 1
    assert backend.graphs == theirs.graphs


@pytest.mark.parametrize("value", [True, "transformer", ["transformer"]])
def test_the_option_compiles_the_blocks_until_the_release(machine, backend, value, monkeypatch):
    compile_with = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: compile_with(function, backend=backend))
    model = Tower(6)
    twin, x = resident(model, machine), noise(machine)
    manager = machine.offload(model, 2, compile=value, budgets=LEAST)
    assert all(torch.equal(model(x), twin(x)) for _ in range(3))
    assert len(backend.graphs) == 1
    assert machine.peak_weight_bytes < 4 * LAYER
    manager.release()
    assert not any(block._compiled_call_impl for block in model.blocks)


def test_inductor_gives_the_compiled_resident_models_bits(machine, backend):
    model = Tower(4)
    twin, x = resident(model, machine), noise(machine)
    for block in twin.blocks:
        block.compile()
    machine.offload(model, 2, compile=True)
    assert all(torch.equal(model(x), twin(x)) for _ in range(2))


def test_the_next_block_is_uploaded_while_a_compiled_one_runs(machine, backend):
    model, x = Tower(8), noise(machine)
    manager = machine.offload(model, 2, autoPreload=False)
    for block in model.blocks:
        block.compile(backend=backend)
    model(x), model(x)
    assert manager._scheduler.models[0].nbytes >= 4 * LAYER
    assert sum(machine.uploaded_by(model, x)) == 16 * LAYER


@pytest.mark.parametrize("make", [lambda: Tower(3), lambda: nn.Sequential(Block(), Block())], ids=["own", "torch's"])
@pytest.mark.parametrize("is_first", [True, False])
def test_a_model_that_comes_whole_compiles_whole(machine, backend, make, is_first):
    model = make()
    twin, x = resident(model, machine), noise(machine)
    expected = graphs_of(twin, x)
    if is_first:
        machine.offload(model := torch.compile(model, backend=backend, fullgraph=True), 1)
    else:
        machine.offload(model, 1)
        model = torch.compile(model, backend=backend, fullgraph=True)
    for _ in range(3):
        assert torch.equal(model(x), twin(x))
        machine.managers[-1].unload_all()
    assert backend.graphs == expected


@pytest.mark.parametrize("is_first", [True, False])
def test_a_streamed_model_is_compiled_block_by_block(machine, backend, is_first):
    model = Tower(6)
    twin, x = resident(model, machine), noise(machine)
    expected = graphs_of(twin.blocks[0], x)
    compiled = torch.compile(model, backend=backend) if is_first else None
    machine.offload(compiled if is_first else model, 2, budgets=LEAST)
    compiled = compiled if is_first else torch.compile(model, backend=backend)
    assert all(torch.equal(compiled(x), twin(x)) for _ in range(3))
    assert backend.graphs == expected


@pytest.mark.parametrize("is_first", [True, False])
def test_one_graph_of_a_streamed_model_is_refused_with_the_other_way(machine, backend, is_first):
    model = Tower(6)
    twin, x = resident(model, machine), noise(machine)
    compiled = torch.compile(model, backend=backend, fullgraph=True) if is_first else None
    machine.offload(compiled if is_first else model, 2, budgets=LEAST)
    with pytest.raises(RuntimeError, match=r"^transformer is streamed.*compile_repeated_blocks"):
        (compiled if is_first else torch.compile(model, backend=backend, fullgraph=True))(x)
    assert torch.equal(model(x), twin(x))


def test_a_compiled_function_can_call_an_offloaded_model(machine, backend):
    def step(x):
        return model(x.sin()).cos()

    model = Tower(4)
    twin, x = resident(model, machine), noise(machine)
    machine.offload(model, 2, budgets=LEAST)
    with pytest.raises(RuntimeError, match="compile_repeated_blocks"):
        torch.compile(step, backend=backend, fullgraph=True)(x)
    torch.compiler.reset()
    assert torch.equal(torch.compile(step, backend=backend)(x), twin(x.sin()).cos())
    assert sorted(map(len, backend.graphs)) == [1, 1, 5]


def test_a_block_may_break_its_graph(machine, backend):
    model = Tower(4)
    twin, x = resident(model, machine), noise(machine)
    for block in model.blocks:
        block.first.register_forward_hook(lambda *_: torch._dynamo.graph_break())
        block.compile(backend=backend)
    machine.offload(model, 2, budgets=LEAST)
    assert all(torch.equal(model(x), twin(x)) for _ in range(3))
    assert backend.graphs


def test_gradients_keep_no_weights_of_a_compiled_block(machine, backend):
    model = Tower(8)
    twin, x = resident(model, machine), noise(machine).requires_grad_()
    for block in model.blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    machine.offload(model, 2, budgets=LEAST)
    with torch.enable_grad():
        torch.testing.assert_close(output := model(x), twin(x))
        assert machine.peak_weight_bytes < 4 * LAYER
        with pytest.raises(RuntimeError, match="spill=True"):
            output.sum().backward()


def test_a_static_cache_does_not_capture_the_model(machine, backend):
    model, prompt = llama(), torch.tensor([[1, 2, 3]], device=machine.device)
    options = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": "static", "pad_token_id": 0}
    expected = resident(model, machine).generate(prompt, disable_compile=True, **options)
    machine.offload(model, 2, budgets=LEAST)
    assert torch.equal(model.generate(prompt, **options), expected)
    assert hasattr(type(copy.deepcopy(model)), "_valid_auto_compile_criteria"), "transformers has renamed it"


def test_a_compiled_model_with_no_repeated_blocks_keeps_its_budget(machine, backend):
    model = nn.Sequential(*(nn.Linear(128 + step, 129 + step) for step in range(8)))
    twin, x = resident(model, machine), noise(machine)
    machine.offload(compiled := torch.compile(model, backend=backend), 2, budgets=LEAST)
    with pytest.warns(RuntimeWarning, match="leaves it uncompiled"):
        assert torch.equal(compiled(x), twin(x))
    assert machine.peak_weight_bytes < 2 * LAYER


def test_the_next_compiled_block_is_on_its_way_before_this_one_ends(machine, backend, monkeypatch):
    def block():
        sizes = [128, 128, 128, 128, 345, 128]
        return nn.Sequential(*(nn.Linear(*pair, bias=False) for pair in itertools.pairwise(sizes)))

    model, late = nn.Sequential(nn.Linear(128, 128), nn.Sequential(*(block() for _ in range(9)))), []
    monkeypatch.setattr(prefetch, "LARGEST_BATCH", LAYER)  # As in a real model, each layer is uploaded alone.
    offloaded = machine.offload(model, 2, autoPreload=False)._scheduler.models[0]
    for each in model[1]:
        each.compile(backend=backend, fullgraph=True)
    for _ in range(2):
        model(x := noise(machine))
    release = offloaded.streamer.release

    def watch(copy, is_last):
        at = next((at for at, each in enumerate(model[1][:-1]) if copy.group.slots[0].module in list(each)), None)
        following = () if at is None else offloaded.weights.layers_under(model[1][at + 1])
        late.extend(not offloaded.streamer.buffer.holds(group) for group in following)
        release(copy, is_last)

    offloaded.streamer.release = watch
    for _ in range(4):
        model(x)
    assert late
    assert not any(late)
