"""Whatever is done to a weight, at rest or in a forward pass, ends as it does on the resident model."""

import copy
import io
import weakref

import pytest
import torch
from torch import nn

from zoo import LAYER, LEAST, WIDTH, Tower, noise, resident

PLACES = [
    pytest.param({"profile": 1}, id="whole"),
    pytest.param({"profile": 2, "budgets": 0.3}, id="pinned"),
    pytest.param({"profile": 5, "budgets": LEAST}, id="least"),
]


def same_state(model, twin):
    torch.testing.assert_close(model.state_dict(), twin.cpu().state_dict(), rtol=0, atol=0)


class Around(nn.Module):
    """Runs `before(self, x)`, the tower, and adds the two."""

    def __init__(self, before, **parts):
        super().__init__()
        self.before, self.parts, self.tower = before, nn.ModuleDict(parts), Tower(4)

    def forward(self, x):
        return self.before(self.parts, x) + self.tower(x)


class Own(nn.Module):
    def __init__(self, function, dtype=torch.float32):
        super().__init__()
        self.function, self.weight = function, nn.Parameter((torch.randn(WIDTH, WIDTH) / 10).to(dtype), False)

    def forward(self, x):
        return self.function(self, x)


def edit_in_place(self, x):
    self.weight.mul_(0.5)
    return x @ self.weight


def edit_data(self, x):
    self.weight.data[3] += 1
    return x @ self.weight


def assign_data(self, x):
    old = self.weight.data
    self.weight.data = old * 2
    return x @ self.weight + x @ old


def replace(self, x):
    self.weight = nn.Parameter(self.weight + 1, False)
    return x @ self.weight


def with_buffer(size):
    module = Own(lambda self, x: x * self.count.add_(1)[0])
    module.register_buffer("count", torch.zeros(size))
    return module


def overlapping():
    whole = torch.randn(3 * WIDTH, WIDTH)
    first, second = Own(edit_in_place), nn.Linear(WIDTH, WIDTH)
    first.weight.data, second.weight.data = whole[:WIDTH], whole[:WIDTH].t()
    return first, second


def call(parts, x):
    return parts["a"](x)


def first_of(parts, x):
    return parts["a"](x)[0]


ODD_MODULES = {
    "a parent reads": lambda: Around(lambda p, x: x @ p["a"].weight.T[:, :] + p["a"].bias, a=nn.Linear(WIDTH, WIDTH)),
    "a parent edits": lambda: Around(
        lambda p, x: (p["a"].weight.data.mul_(0.5), p["a"](x))[1], a=nn.Linear(WIDTH, WIDTH)
    ),
    "attention": lambda: Around(lambda p, x: p["a"](x, x, x)[0], a=nn.MultiheadAttention(WIDTH, 4)),
    "encoder": lambda: Around(call, a=nn.TransformerEncoderLayer(WIDTH, 4, 256, batch_first=True).eval()),
    "returns a view": lambda: Around(call, a=Own(lambda self, x: self.weight[:5])),
    "returns itself": lambda: Around(lambda p, x: p["a"](x)[:5], a=Own(lambda self, x: self.weight)),
    "edits in place": lambda: Around(call, a=Own(edit_in_place)),
    "edits data": lambda: Around(call, a=Own(edit_data)),
    "assigns data": lambda: Around(call, a=Own(assign_data)),
    "replaces": lambda: Around(call, a=Own(replace)),
    "fp8": lambda: Around(call, a=Own(lambda self, x: x @ self.weight.float(), torch.float8_e4m3fn)),
    "small buffer": lambda: Around(call, a=with_buffer(1)),
    "large buffer": lambda: Around(call, a=with_buffer(1 << 19)),
    "batch norm": lambda: Around(call, a=nn.BatchNorm1d(5)),
    "recurrent": lambda: Around(first_of, a=nn.LSTM(WIDTH, WIDTH)),
    "parametrized": lambda: Around(call, a=nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))),
    "called twice": lambda: Around(lambda p, x: p["a"](p["a"](x)), a=nn.Linear(WIDTH, WIDTH)),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", ODD_MODULES)
def test_odd_modules(machine, name, place):
    model = ODD_MODULES[name]()
    twin, x = resident(model, machine), noise(machine)
    manager = machine.offload(model, **place)
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad, torch.no_grad):
        with torch.no_grad() if name == "replaces" else mode():
            assert torch.equal(model(x), twin(x))
    manager.release()
    same_state(model, twin)


def swap_and_back(weight):
    old = weight.data
    weight.data = torch.ones_like(weight)
    old[0] = 3
    weight.data = old


EDITS = {
    "in place": lambda weight: weight.detach().mul_(2),
    "data": lambda weight: setattr(weight, "data", weight.data + 1),
    "view": lambda weight: weight.data.t()[2:5].zero_(),
    "reshape": lambda weight: weight.data.reshape(-1).chunk(2)[1].fill_(0.1),
    "index": lambda weight: weight.data.__setitem__([1, 7], 4),
    "out": lambda weight: torch.neg(weight.data, out=weight.data),
    "foreach": lambda weight: torch._foreach_add_([weight.data], 1),
    "from the cpu": lambda weight: weight.data.copy_(torch.eye(WIDTH) * 2),
    "init": nn.init.eye_,
    "swap": swap_and_back,
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_edits_between_calls(machine, place, mode):
    model = Tower(4)
    twin, x, held = resident(model, machine), noise(machine), model.blocks[0].first.weight
    manager = machine.offload(model, **place)
    for name, edit in EDITS.items():
        before = model(x)
        with torch.no_grad() if name == "data" else mode():
            edit(held), edit(twin.blocks[0].first.weight)
        assert torch.equal(model(x), twin(x)), name
        assert not torch.equal(model(x), before), name
    model.load_state_dict(state := Tower(4).state_dict()), twin.load_state_dict(state)
    assert torch.equal(model(x), twin(x))
    manager.release()
    same_state(model, twin)
    assert held is model.blocks[0].first.weight


@pytest.mark.parametrize("place", PLACES)
def test_an_edit_through_a_view_that_a_module_returned(machine, place):
    model = Around(lambda p, x: p["a"](x)[:5].mul_(2) + 0, a=Own(lambda self, x: self.weight[:9]))
    twin, x = resident(model, machine), noise(machine)
    manager = machine.offload(model, **place)
    assert all(torch.equal(model(x), twin(x)) for _ in range(3))
    manager.release()
    same_state(model, twin)


@pytest.mark.parametrize("place", PLACES)
def test_tensors_that_overlap_stay_shared(machine, place):
    first, second = overlapping()
    model, x = nn.Sequential(first, Tower(4), second), noise(machine)
    expected = first.weight.clone()
    manager = machine.offload(model, **place)
    model(x), model(x)
    assert torch.equal(second.weight.cpu(), expected.t() / 4)
    manager.release()
    assert first.weight.data_ptr() == second.weight.data_ptr()


def test_weights_at_rest_can_be_read_copied_and_pickled(machine):
    model = Tower(2)
    model.blocks[0].first.weight.role = "first"
    twin, x = resident(model, machine), noise(machine)
    machine.offload(model, 2, budgets=LEAST)
    weight, expected = model.blocks[0].first.weight, twin.blocks[0].first.weight
    assert isinstance(weight, nn.Parameter)
    assert (weight.role, weight.device, weight.requires_grad) == ("first", machine.device, True)
    assert (weight[1, 2].item(), weight[3].tolist()) == (expected[1, 2].item(), expected[3].tolist())
    assert "offloaded" in repr(weight)
    assert torch.equal(copy.deepcopy(model)(x), twin(x))
    torch.save(model, file := io.BytesIO())
    same_state(torch.load(io.BytesIO(file.getvalue()), weights_only=False), twin)


@pytest.mark.parametrize("place", PLACES)
def test_an_edit_spares_the_tensors_that_the_model_came_with(machine, place):
    model = Tower(2)
    backup, twin = model.state_dict(), copy.deepcopy(model)
    machine.offload(model, **place)
    model.blocks[0].first.weight.data.zero_()
    torch.testing.assert_close(backup, twin.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
def test_a_weight_that_a_hook_computes_does_not_stay(machine):
    model, twin = (nn.utils.weight_norm(nn.Linear(WIDTH, WIDTH)) for _ in range(2))
    twin.load_state_dict(model.state_dict())
    at_rest, x = model.weight.data_ptr(), noise(machine)
    machine.offload(model, budgets=LEAST)
    assert torch.equal(model(x), twin.to(machine.device)(x))
    assert model.weight.data_ptr() == at_rest


def test_only_so_many_small_buffers_stay(machine, capsys):
    model = nn.Sequential(*(with_buffer(1 << 17) for _ in range(40)))
    twin, x = resident(model, machine), noise(machine)
    machine.offload(model, budgets=LEAST, verboseLevel=1)
    assert "16.00 MiB of buffers" in capsys.readouterr().out
    assert all(torch.equal(model(x), twin(x)) for _ in range(2))


def test_a_module_can_be_frozen_while_it_runs(machine):
    model = Own(lambda self, x: x @ self.requires_grad_(False).weight).requires_grad_()
    machine.offload(model)
    model(noise(machine))
    assert not model.weight.requires_grad


def test_a_parent_gets_an_address_for_a_kernel_of_its_own(machine):
    def addresses(parts, x):
        weight = parts["a"].weight
        assert weight[1].data_ptr() - weight.data_ptr() == 4 * WIDTH
        assert weight.data_ptr() == parts["a"].weight.data_ptr() != 0
        return x

    model = Around(addresses, a=nn.Linear(WIDTH, WIDTH))
    twin, x = resident(model, machine), noise(machine)
    machine.offload(model, budgets=LEAST)
    assert torch.equal(model(x), twin(x))


def test_floats_are_converted_except_under_a_lock(machine):
    model = Tower(3)
    model.blocks[1]._lock_dtype = torch.float32
    model.blocks[2].first.weight = model.blocks[0].first.weight
    model.register_buffer("frequencies", torch.ones(3), persistent=False)
    expected = model.blocks[0].second.weight.bfloat16()
    machine.offload(model, convertWeightsFloatTo=torch.bfloat16).release()
    types = [{each.dtype for each in block.parameters()} for block in model.blocks]
    assert types == [{torch.bfloat16}, {torch.float32}, {torch.bfloat16}]
    assert model.frequencies.dtype == torch.float32
    assert model.blocks[2].first.weight is model.blocks[0].first.weight
    assert torch.equal(model.blocks[0].second.weight, expected)


def test_a_model_that_was_made_in_inference_mode_on_the_gpu(machine):
    with torch.inference_mode():
        model = nn.Sequential(Tower(3), nn.BatchNorm1d(5)).to(machine.device).eval()
        expected = model(x := noise(machine))
        manager = machine.offload(model, 2, budgets=LEAST)
        assert torch.equal(model(x), expected)
        manager.release()
        assert torch.equal(model.to(machine.device)(x), expected)


KEEPSAKES = {
    "the weight": (lambda weight: weight, lambda kept: kept),
    "a view": (lambda weight: weight[:], lambda kept: kept),
    "its data": (lambda weight: weight.data, lambda kept: kept),
    "its storage": (torch.Tensor.untyped_storage, lambda kept: torch.empty(0, device=kept.device).set_(kept)),
    "a capsule": (lambda weight: torch.to_dlpack(weight.detach()), torch.from_dlpack),
}


@pytest.mark.parametrize("name", KEEPSAKES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_what_a_later_call_keeps_of_a_streamed_weight_stays_right(machine, name, mode):
    keep, read = KEEPSAKES[name]
    model, kept, seen = Tower(), [], []
    layer = model.blocks[2].first

    def forward(x):
        seen.append((weakref.ref(layer.weight), getattr(layer.weight, "role", None)))
        kept.extend([keep(layer.weight)] if len(seen) == 3 else [])
        return nn.Linear.forward(layer, x)

    twin, x, layer.forward = resident(model, machine), noise(machine), forward
    machine.offload(model, 2, budgets=5.5 * LAYER / 2**20)
    with mode():
        for step in range(5):
            layer.weight.role = step // 4
            assert torch.equal(model(x, range(step % 2, 8)), twin(x, range(step % 2, 8)))
            assert step != 1 or seen[0][0]() is seen[1][0]() is not None, "the layer's tensors were made anew"
        assert torch.equal(read(kept[0]).flatten()[: WIDTH * WIDTH], twin.blocks[2].first.weight.flatten())
    assert [role for _, role in seen] == [0, 0, 0, 0, 1]


def test_what_a_module_caches_on_a_streamed_weight_lasts_for_one_call(machine):
    def forward(self, x):
        if not hasattr(self.weight, "transposed"):
            self.weight.transposed = self.weight.t().contiguous()
            made.append(weakref.ref(self.weight.transposed))
        return x @ self.weight.transposed * getattr(self.weight, "scale", 1)

    model, made, x = nn.Sequential(*(Own(forward) for _ in range(6))), [], noise(machine)
    machine.offload(model, 2, budgets=LEAST)
    with torch.no_grad():
        first = model(x)
        assert [each() for each in made] == [None] * 6
        model[3].weight.mul_(2)
        assert torch.equal(model(x), 2 * first)


def test_an_attribute_that_is_deleted_at_rest_is_gone_in_the_next_call(machine):
    model = nn.Sequential(*(Own(lambda self, x: x @ self.weight * getattr(self.weight, "scale", 1)) for _ in range(6)))
    machine.offload(model, 2, budgets=LEAST)
    with torch.no_grad():
        model[3].weight.scale = 2
        first = model(x := noise(machine))
        del model[3].weight.scale
        assert torch.equal(2 * model(x), first)
