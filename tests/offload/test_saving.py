"""A model is quantized once, saved, and built again from that one file."""

import copy
import json

import pytest
import torch
from optimum import quanto
from safetensors import safe_open

from mmgp.offload import fast_load_transformers_model, load_model_data, save_model
from mmgp.offload.loading import saving
from zoo import LEAST, Tower, continuation, llama, resident, wan_transformer


def same_state(model, twin):
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(dict(model.named_buffers()), dict(twin.named_buffers()), rtol=0, atol=0)


@pytest.mark.parametrize("make", [llama, wan_transformer])
@pytest.mark.parametrize("profile", [None, 2, 5])
def test_a_model_comes_back_bit_for_bit(machine, tmp_path, make, profile):
    twin = copy.deepcopy(model := make())
    if profile:
        machine.offload(model, profile)
    save_model(model, tmp_path / "model.safetensors")
    again = fast_load_transformers_model(str(tmp_path / "model.safetensors"))
    assert (type(again), again.training, len(list(again.parameters()))) == (
        type(twin),
        False,
        len(list(twin.parameters())),
    )
    same_state(again, twin)
    assert [each.name for each in tmp_path.iterdir()] == ["model.safetensors"]


@pytest.mark.parametrize("qtype", ["qint8", "qfloat8", "qint4"])
@pytest.mark.parametrize("when", ["saving", "saving an offloaded model", "loading"])
def test_quantizing_gives_quantos_model(machine, tmp_path, qtype, when):
    twin, path = copy.deepcopy(model := llama()), tmp_path / "model.safetensors"
    plain = continuation(resident(model, machine), machine)
    quanto.quantize(twin, weights=qtype)
    quanto.freeze(twin)
    if "offloaded" in when:
        machine.offload(model, 2)
    options = {"do_quantize": True, "quantizationType": qtype}
    save_model(model, path, **options if "saving" in when else {})
    again = fast_load_transformers_model(path, **options if when == "loading" else {})
    same_state(again, twin)
    assert torch.equal(continuation(model.to(machine.device), machine), plain), "saving has changed the model"
    machine.offload(again, 2, budgets=LEAST)
    assert torch.equal(continuation(again, machine), continuation(twin.to(machine.device), machine))


def test_a_failed_save_leaves_the_older_file_whole(tmp_path, monkeypatch):
    def fail(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    save_model(first := Tower(1), path := tmp_path / "model.safetensors")
    monkeypatch.setattr(saving, "save_file", fail)
    with pytest.raises(OSError, match="No space"):
        save_model(Tower(1), path)
    load_model_data(model := Tower(1), path)
    same_state(model, first)
    assert list(tmp_path.iterdir()) == [path]


def test_a_model_is_saved_over_the_file_that_it_maps(tmp_path):
    save_model(twin := Tower(2), path := tmp_path / "model.safetensors")
    load_model_data(model := Tower(2), path, writable_tensors=False)
    save_model(model, path, filter_sd=lambda state: {name: each for name, each in state.items() if "blocks.0" in name})
    same_state(model, twin)
    with safe_open(path, "pt") as file:
        assert set(file.keys()) == set(Tower(1).state_dict())


def test_the_order_of_the_configs(tmp_path):
    def config(name, epsilon):
        (tmp_path / name).write_text(
            json.dumps(model.config.to_dict() | {"rms_norm_eps": epsilon, "architectures": ["LlamaForCausalLM"]})
        )
        return tmp_path / name

    def epsilon(name, **options):
        return fast_load_transformers_model(tmp_path / name, **options).config.rms_norm_eps

    (model := llama()).save_pretrained(tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match="defaultConfigPath"):
        epsilon("model.safetensors")
    default = {"defaultConfigPath": config("default.json", 0.1)}
    assert epsilon("model.safetensors", **default) == 0.1
    config("config.json", 0.2)
    assert epsilon("model.safetensors", **default) == epsilon(".") == 0.2
    save_model(model, tmp_path / "own.safetensors", config_file_path=config("own.json", 0.3))
    assert epsilon("own.safetensors", **default) == 0.3
    assert epsilon("own.safetensors", forcedConfigPath=config("forced.json", 0.4)) == 0.4


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("{", "not a whole JSON file"),
        ("[]", "no model's config"),
        ("{}", "names no class"),
        ('{"architectures": ["LlamaForCausalLM"], "hidden_act": "SILU"}', "does not describe a LlamaForCausalLM.*SILU"),
        ('{"architectures": ["pipeline"]}', "names pipeline, which is no model"),
        ('{"_class_name": "Absent"}', "names Absent, which is no model"),
    ],
)
def test_a_bad_config_is_named(tmp_path, text, named):
    llama().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=rf"config\.json.*{named}"):
        fast_load_transformers_model(tmp_path)


def test_the_class_can_be_given(tmp_path):
    from transformers import LlamaModel

    (twin := llama()).save_pretrained(tmp_path)
    same_state(fast_load_transformers_model(tmp_path, modelClass=LlamaModel), twin.model)


def test_the_generation_config_is_saved(tmp_path):
    (model := llama()).generation_config.repetition_penalty = 1.5
    save_model(model, tmp_path / "model.safetensors")
    assert fast_load_transformers_model(tmp_path / "model.safetensors").generation_config.repetition_penalty == 1.5


def test_a_layer_with_a_forward_of_its_own_is_not_replaced_and_a_warning_says_how_little_is(tmp_path):
    class Router(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).softmax(-1)

    model = torch.nn.Sequential(torch.nn.Linear(8, 8), Router(8, 8), torch.nn.Conv1d(8, 8, 3))
    save_model(model, tmp_path / "model.safetensors")
    with pytest.warns(RuntimeWarning, match="stays unquantized"):
        load_model_data(model, tmp_path / "model.safetensors", do_quantize=True)
    assert [type(each) for each in model] == [quanto.nn.QLinear, Router, torch.nn.Conv1d]
