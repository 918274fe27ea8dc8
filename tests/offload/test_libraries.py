"""Real classes of diffusers, transformers, PEFT and optimum-quanto give the resident model's bits."""

import copy
import inspect

import pytest
import torch

from mmgp import offload
from zoo import LEAST, continuation, film, llama, prompt, resident, wan_pipeline

SETTINGS = [(1, {}), (2, {}), (3, {}), (4, {"budgets": 0.2}), (5, {}), (2, {"budgets": LEAST})]


@pytest.mark.parametrize(("profile", "options"), SETTINGS)
def test_a_pipeline_with_two_transformers(machine, profile, options):
    pipe = wan_pipeline()
    expected = film(resident(pipe, machine))
    manager = machine.offload(pipe, profile, **options)
    assert set(manager.models) == {"text_encoder", "transformer", "transformer_2", "vae"}
    assert pipe.device == pipe._execution_device == pipe.vae.device == machine.device
    assert torch.get_default_device() == torch.device("cpu")
    seen = []
    watch = {"callback_on_step_end": lambda *_: seen.append(manager.active_models_ids) or {}}
    assert torch.equal(film(pipe, **watch), expected)
    assert (seen[0], seen[-1], manager.active_models_ids) == (["transformer"], ["transformer_2"], ["vae"])
    assert torch.equal(film(pipe.to(machine.device)), expected)
    manager.release()
    assert pipe.device == torch.device("cpu")
    assert torch.equal(film(pipe.to(machine.device)), expected)


@pytest.mark.parametrize(("profile", "options"), SETTINGS)
def test_generation_with_a_tied_head(machine, profile, options):
    model = llama().bfloat16()
    expected, signature = continuation(resident(model, machine), machine), inspect.signature(model.forward)
    manager = machine.offload(model, profile, **options)
    assert inspect.signature(model.forward) == signature
    assert torch.equal(continuation(model, machine), expected)
    with torch.inference_mode():
        assert torch.equal(continuation(model, machine), expected)
    manager.release()
    assert model.lm_head.weight is model.model.embed_tokens.weight


def lora_for(transformer):
    chance = torch.Generator().manual_seed(3)
    layers = {name: each for name, each in transformer.named_modules() if name.endswith(("to_q", "to_v", "net.2"))}
    return {
        f"transformer.{name}.{half}.weight": torch.randn(shape, generator=chance) / 4
        for name, layer in layers.items()
        for half, shape in (("lora_A", (4, layer.in_features)), ("lora_B", (layer.out_features, 4)))
    }


@pytest.mark.parametrize("budget", [0, LEAST])
@pytest.mark.parametrize("safe", [False, True])
def test_a_lora_is_loaded_and_fused_after_offloading(machine, budget, safe):
    pytest.importorskip("peft")
    pipe = wan_pipeline()
    twin, lora = resident(pipe, machine), lora_for(pipe.transformer)
    manager = machine.offload(pipe, 2, budgets=budget)
    films = [film(pipe)]
    for change in (
        lambda each: each.load_lora_weights(copy.deepcopy(lora), adapter_name="style"),
        lambda each: each.fuse_lora(components=["transformer"], lora_scale=0.5, safe_fusing=safe),
        lambda each: each.unfuse_lora(components=["transformer"]),
        lambda each: (each.fuse_lora(components=["transformer"], lora_scale=2.0), each.unload_lora_weights()),
    ):
        manager.gpu_load("transformer")
        change(pipe), change(twin)
        films.append(film(pipe))
        assert torch.equal(films[-1], film(twin))
    assert not any(torch.equal(films[0], later) for later in films[1:])
    manager.release()
    torch.testing.assert_close(pipe.transformer.state_dict(), twin.transformer.cpu().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dora", [False, True])
def test_adapters_that_came_before(machine, dora):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False, use_dora=dora)
    model = peft.get_peft_model(llama(), settings).eval()
    twin = resident(model, machine)
    machine.offload(model, 2, budgets=LEAST)
    assert torch.equal(
        model.generate(prompt(machine), max_new_tokens=3), twin.generate(prompt(machine), max_new_tokens=3)
    )
    with torch.no_grad():
        assert torch.equal(model(prompt(machine)).logits, twin(prompt(machine)).logits)
    assert torch.equal(continuation(model.merge_and_unload(), machine), continuation(twin.merge_and_unload(), machine))


def test_weights_in_fp8_that_diffusers_casts_layer_by_layer(machine):
    pipe = wan_pipeline()
    pipe.transformer.to(torch.float8_e4m3fn).float()
    expected = film(resident(pipe, machine))
    pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    manager = machine.offload(pipe, 2, budgets=LEAST)
    assert torch.equal(film(pipe), expected)
    with torch.inference_mode():
        assert torch.equal(film(pipe), expected)
    assert pipe.transformer.blocks[0].attn1.to_q.weight.dtype == torch.float8_e4m3fn
    assert not any(layer.version for each in manager._scheduler.models for layer in each.weights.layers), "copied back"


@pytest.mark.parametrize("budget", [0, LEAST])
@pytest.mark.parametrize("by_us", [False, True])
def test_quanto_tensors(machine, budget, by_us):
    quanto = pytest.importorskip("optimum.quanto")
    model = llama()
    twin = copy.deepcopy(model)
    for each in [twin] if by_us else [twin, model]:
        quanto.quantize(each, weights=quanto.qint8)
        quanto.freeze(each)
    on_cpu = twin(prompt(machine).cpu()).logits.detach()
    expected = continuation(twin.to(machine.device), machine)
    manager = machine.offload(model, 2, budgets=budget, quantizeTransformer=by_us)
    assert torch.equal(continuation(model, machine), expected)
    assert torch.equal(continuation(model.to(machine.device), machine), expected)
    assert model.state_dict().keys() == twin.state_dict().keys()
    manager.release()
    assert model.lm_head.weight._data.dtype == torch.int8
    assert torch.equal(model(prompt(machine).cpu()).logits, on_cpu)


@pytest.mark.parametrize("safe", [False, True])
def test_a_lora_works_on_a_quantized_model_and_cannot_be_fused(machine, safe):
    pytest.importorskip("optimum.quanto")
    pipe = wan_pipeline()
    lora = lora_for(pipe.transformer)
    machine.offload(pipe, 2, quantizeTransformer=True)
    plain = film(pipe)
    pipe.load_lora_weights(lora)
    styled = film(pipe)
    with pytest.raises(RuntimeError, match="quantized weight cannot be edited"):
        pipe.fuse_lora(components=["transformer"], safe_fusing=safe)
    assert torch.equal(film(pipe), styled)
    assert not torch.equal(styled, plain)


def test_only_the_models_that_ask_are_quantized(machine):
    quanto = pytest.importorskip("optimum.quanto")
    pipe = wan_pipeline()
    expected = film(resident(pipe, machine))
    machine.offload(pipe, extraModelsToQuantize=["text_encoder"], quantizeTransformer=True, quantizationType="qfloat8")
    types = {
        name: {each.qtype for each in getattr(pipe, name).parameters() if isinstance(each, quanto.QTensor)}
        for name in ("text_encoder", "transformer", "transformer_2")
    }
    assert types == {"text_encoder": {quanto.qfloat8}, "transformer": {quanto.qfloat8}, "transformer_2": set()}
    assert (film(pipe) - expected).abs().mean() < 0.02


def test_a_model_that_accelerate_has_placed_works_after_the_call_that_the_error_names(machine):
    from accelerate import cpu_offload, hooks

    model = llama()
    expected = continuation(resident(model, machine), machine)
    with pytest.raises(ValueError, match=r"accelerate\.hooks\.remove_hook_from_module\(model, recurse=True\)"):
        offload.all(cpu_offload(model, "cpu"))
    hooks.remove_hook_from_module(model, recurse=True)
    machine.offload(model)
    assert torch.equal(continuation(model, machine), expected)


def test_a_pipeline_of_transformers(machine):
    from transformers import ByT5Tokenizer, pipeline

    model = llama(vocab_size=384)
    twin, pipe = (
        pipeline("text-generation", each, tokenizer=ByT5Tokenizer(), device=device)
        for each, device in ((copy.deepcopy(model), machine.device), (model, "cpu"))
    )
    manager = machine.offload(pipe, budgets=LEAST)
    options = {"max_new_tokens": 4, "do_sample": False, "return_tensors": True}
    assert pipe("a cat", **options) == twin("a cat", **options)
    assert manager.active_models_ids == ["transformer"]
