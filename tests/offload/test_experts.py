"""A mixture of experts moves only what its tokens pick."""

import pytest
import torch
from torch import nn

from zoo import LAYER, LEAST, WIDTH, noise, resident

EXPERTS = 16
EXPERT_BYTES = 3 * 64 * 128 * 4


def qwen(implementation):
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    sizes = {"hidden_size": 64, "moe_intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = Qwen3MoeConfig(
        vocab_size=300, num_experts=EXPERTS, num_experts_per_tok=2, experts_implementation=implementation, **sizes
    )
    return Qwen3MoeForCausalLM(config).eval()


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("profile", [2, 5])
@torch.no_grad()
def test_a_token_moves_only_its_experts_and_a_long_prompt_streams(machine, profile, implementation):
    model = qwen(implementation).to(torch.float32 if machine.is_fake else torch.bfloat16)
    twin, one = resident(model, machine), EXPERT_BYTES * model.dtype.itemsize // 4
    machine.offload(model, profile, autoPreload=False)
    for length in (1, 300, 300, 3, 1, 1):
        tokens = torch.randint(300, (1, length)).to(machine.device)
        assert torch.equal(model(tokens).logits, twin(tokens).logits)
        moved = sum(machine.uploaded_by(model, tokens))
        if length == 300:
            assert moved >= 3 * EXPERTS * one
        else:  # Pinned experts are read in place.
            assert moved <= 4 * length * (0 if profile == 2 else 2 * one) + 500_000


@pytest.mark.parametrize("profile", [2, 5])
@torch.no_grad()
def test_a_short_prompt_uploads_each_picked_expert_once(machine, profile):
    model = qwen("grouped_mm").to(torch.float32 if machine.is_fake else torch.bfloat16)
    twin, one = resident(model, machine), EXPERT_BYTES * model.dtype.itemsize // 4
    machine.offload(model, profile, autoPreload=False)
    for tokens in (torch.randint(300, (1, 200)), torch.tensor([[7] * 200])):
        assert torch.equal(model(tokens := tokens.to(machine.device)).logits, twin(tokens).logits)
    assert 2 * one <= sum(machine.uploaded_by(model, tokens)) <= 4 * 3 * one + 500_000


@pytest.mark.parametrize("has_budget", [True, False])
@torch.no_grad()
def test_a_short_prompt_takes_no_more_vram_than_a_long_one_if_there_is_none_to_spare(machine, has_budget):
    model = qwen("grouped_mm").to(torch.float32 if machine.is_fake else torch.bfloat16)
    machine.offload(model, 2, autoPreload=False, **{"budgets": LEAST} if has_budget else {})
    model(torch.randint(300, (1, 300)).to(machine.device))
    if not has_budget:
        machine.gpu.memory = lambda: (EXPERT_BYTES, 1 << 30)
    before = machine.peak_weight_bytes
    model(torch.randint(300, (1, 200)).to(machine.device))
    assert machine.peak_weight_bytes == before


@pytest.mark.parametrize("profile", [2, 5])
@torch.no_grad()
def test_an_idle_prefetch_buffer_keeps_experts_and_forgets_edited_ones(machine, profile):
    model = qwen("grouped_mm").to(torch.float32 if machine.is_fake else torch.bfloat16)
    twin, one = resident(model, machine), EXPERT_BYTES * model.dtype.itemsize // 4
    experts = 4 * EXPERTS * one
    budget = sum(each.nbytes for each in model.parameters()) - experts // 3
    offloaded = machine.offload(model, profile, budgets=budget / 2**20)._scheduler.models[0]
    for length in (1, 1, 300, 1, 1):
        tokens = torch.randint(300, (1, length)).to(machine.device)
        assert torch.equal(model(tokens).logits, twin(tokens).logits)
    cached = [each for each in offloaded.streamer.picking.experts if offloaded.streamer.buffer.holds(each)]
    assert len(cached) == 2
    assert sum(machine.uploaded_by(model, tokens)) == (0 if profile == 2 else 2 * 2 * one)
    for each in (model, twin):
        each.model.layers[0].mlp.experts.down_proj.mul_(3)
    assert torch.equal(model(tokens).logits, twin(tokens).logits)


class Listed(nn.Module):
    top_k = 1

    def __init__(self, calls_all):
        super().__init__()
        self.calls_all, self.gate = calls_all, nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(EXPERTS))

    def forward(self, x):
        picks, result = self.gate(x).argmax(-1), x.clone()
        for number in range(EXPERTS) if self.calls_all else picks.unique().tolist():
            result[picks == number] += self.experts[number](x[picks == number])
        return result


@pytest.mark.parametrize("calls_all", [False, True])
@pytest.mark.parametrize("profile", [2, 5])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_list_of_experts(machine, profile, calls_all, mode):
    model = nn.Sequential(*(Listed(calls_all) for _ in range(4)))
    twin = resident(model, machine)
    machine.offload(model, profile, autoPreload=False)
    with mode():
        for tokens in (50, 1, 2, 50, 1):
            assert torch.equal(model(x := noise(machine, tokens, WIDTH)), twin(x))
        assert sum(machine.uploaded_by(model, noise(machine, 1, WIDTH))) <= (0 if profile == 2 else 4) * LAYER + LAYER


class Fused(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 10)

    def forward(self, x):
        return self.function(self.weight, x)


class Router(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.experts = Fused(function)

    def forward(self, x):
        return x + self.experts(x)


def through_an_address(weight, x):
    """Stands for a C++ extension, which takes the address of a weight in this way."""
    assert torch._C.TensorBase.data_ptr(weight) != 0
    return x @ weight[2]


ODD_EXPERTS = {
    "all at once": lambda weight, x: (x @ weight).mean(0),
    "counted from the end": lambda weight, x: (x @ weight[torch.tensor([-1, 3, 3], device=x.device)]).sum(0),
    "a mask": lambda weight, x: (x @ weight[torch.arange(EXPERTS, device=x.device) < 2]).sum(0),
    "a part of each": lambda weight, x: x * weight[:, 1].sum(0),
    "an edit": lambda weight, x: x @ weight.detach()[1].mul_(0.5),
    "an extension": through_an_address,
}


@pytest.mark.parametrize("name", ODD_EXPERTS)
@pytest.mark.parametrize("profile", [2, 5])
@pytest.mark.parametrize("is_known", [False, True])
@torch.no_grad()
def test_experts_that_are_read_in_other_ways_are_right(machine, profile, name, is_known, monkeypatch):
    if is_known and name != "an extension":  # Only the code of known libraries is given placeholders.
        monkeypatch.setattr(Fused, "__module__", "transformers.models.odd")
    model = nn.Sequential(*(Router(ODD_EXPERTS[name]) for _ in range(3)))
    twin = resident(model, machine)
    machine.offload(model, profile, budgets=LEAST)
    for tokens in (1, 50, 1):
        assert torch.equal(model(x := noise(machine, tokens, WIDTH)), twin(x))


@torch.no_grad()
def test_pefts_adapters_on_fused_experts(machine):
    import peft

    settings = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(qwen("eager"), settings).eval()
    twin = resident(model, machine)
    machine.offload(model, 2, budgets=LEAST)
    for length in (1, 40, 1):
        tokens = torch.randint(300, (1, length)).to(machine.device)
        assert torch.equal(model(tokens).logits, twin(tokens).logits)
