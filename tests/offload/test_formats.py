"""Quantized weights stream in their packed form, and give the resident model's bits."""

import copy

import pytest
import torch
from safetensors.torch import load_file

import quantized
from mmgp import offload
from quantized import DTYPE, FORMS
from zoo import LEAST, llama, wan_inputs

pytestmark = pytest.mark.filterwarnings("ignore:MatMul8bitLt")
BLOCK_BYTES = sum(each.nbytes for each in quantized.original().blocks.parameters())


@pytest.fixture(params=FORMS)
def pair(request, machine, tmp_path):
    """A model, and the output of its twin on the GPU."""
    twin, model = (quantized.build(request.param, tmp_path / name, machine.device) for name in ("twin", "model"))
    with torch.no_grad():
        return model, run(quantized.on(twin, machine.device), machine)


def run(model, machine):
    return model(*wan_inputs(machine, DTYPE)).sample


@pytest.mark.parametrize("place", [{"profile": 1}, {"profile": 2, "budgets": LEAST}, {"budgets": LEAST}], ids=str)
def test_the_bits_are_the_resident_models(machine, pair, place):
    model, expected = pair
    # Those fail in inference mode on a resident model too, and quanto rounds their scales anew each time they move.
    is_quantos_4_bits = type(model.blocks[0].attn1.to_q.weight).__name__.endswith("QBitsTensor")
    manager = machine.offload(model, **place)
    for mode in (torch.no_grad, torch.no_grad if is_quantos_4_bits else torch.inference_mode, torch.no_grad):
        with mode():
            assert torch.equal(run(model, machine), expected)
        quantized.on(model, machine.device)
    offloaded = manager._scheduler.models[0]
    in_blocks = offloaded.weights.layers_under(model.blocks)
    assert 0.2 * BLOCK_BYTES < sum(each.nbytes for each in in_blocks) < 0.7 * BLOCK_BYTES or not machine.is_fake
    assert not any(each.version for each in offloaded.weights.groups), "a call has written a weight back"
    manager.release()
    assert {each.device.type for each in model.parameters()} == {"cpu"}
    if not is_quantos_4_bits:
        with torch.no_grad():
            assert torch.equal(run(quantized.on(model, machine.device), machine), expected)


def test_no_part_of_a_weight_stays_on_the_gpu(machine, pair):
    model, _ = pair
    manager = machine.offload(model, 2, budgets=LEAST)
    with torch.no_grad():
        run(model, machine)
    manager.unload_all()
    layer = model.blocks[0].attn1.to_q
    states = (getattr(layer.weight, "quant_state", None), getattr(layer, "state", None), layer.weight)
    parts = [each for state in states if state is not None for each in vars(state).values()]
    leaves = [each for each in (layer.weight, *parts) if type(each) in (torch.Tensor, torch.nn.Parameter)]
    assert [each.shape for each in leaves if each.numel() > 16] == []


def test_a_deep_copy_is_a_resident_model(machine, pair):
    model, expected = pair
    if type(model.blocks[0].attn1.to_q.weight).__name__.startswith(("GGUF", "WeightQ", "TinyGemm")):
        pytest.skip("the library cannot copy such a model")
    machine.offload(model, 2)
    with torch.no_grad():
        assert torch.equal(run(copy.deepcopy(model), machine), expected)


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_save_model_keeps_the_quantization(machine, pair, tmp_path, is_offloaded):
    model, expected = pair
    if is_offloaded:
        machine.offload(model, 2)
    offload.save_model(model, path := tmp_path / "saved.safetensors")
    whole = sum(each.nbytes for each in quantized.original().parameters())
    assert path.stat().st_size < whole - 0.25 * BLOCK_BYTES or not machine.is_fake
    machine.offload(again := offload.fast_load_transformers_model(path), 2, budgets=LEAST)
    with torch.no_grad():
        assert torch.equal(run(again, machine), expected)


def test_compiled_blocks_give_the_resident_models_result_to_rounding(machine, pair):
    model, expected = pair
    if type(model.blocks[0].attn1.to_q.weight).__name__.endswith(("GGUFParameter", "QBitsTensor")):
        pytest.skip("this backend fails on the resident model too")
    torch.compiler.reset()
    machine.offload(model, 2)
    model.compile_repeated_blocks(backend="aot_eager")
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(run(model, machine), expected, rtol=0, atol=0.1)


def test_save_pretrained_writes_torchaos_weights(machine, tmp_path):
    from torchao.quantization import Float8WeightOnlyConfig
    from transformers import AutoModelForCausalLM, TorchAoConfig

    llama().bfloat16().save_pretrained(tmp_path / "plain")
    settings = TorchAoConfig(Float8WeightOnlyConfig())
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", quantization_config=settings)
    model.save_pretrained(tmp_path / "resident")
    machine.offload(model, 2)
    model.save_pretrained(tmp_path / "offloaded")
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("offloaded", "resident"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
