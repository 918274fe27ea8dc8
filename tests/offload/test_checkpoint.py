import copy
import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from mmgp.offload import load_model_data
from zoo import LEAST, Tower, llama, same_state, wan_transformer


@pytest.fixture
def saved(tmp_path):
    state = Tower(2).state_dict()
    save_file(state, tmp_path / "whole.safetensors")
    files = {name: f"part{index % 2}.safetensors" for index, name in enumerate(state)}
    for file in set(files.values()):
        save_file({name: state[name] for name in state if files[name] == file}, tmp_path / file)
    (tmp_path / "index.json").write_text(json.dumps({"weight_map": files}))
    return state


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("names", ["whole.safetensors", "index.json", ["part0.safetensors", "part1.safetensors"]])
def test_one_file_a_list_or_an_index(tmp_path, saved, device, names):
    model = Tower(2).to(device)
    load_model_data(model, str(tmp_path / names) if isinstance(names, str) else [tmp_path / each for each in names])
    same_state(model, saved)
    assert all(type(each) is nn.Parameter and each.requires_grad for each in model.parameters())


@pytest.mark.parametrize("is_writable", [True, False])
def test_only_a_read_only_load_lies_in_the_file(tmp_path, saved, is_writable):
    file, model = tmp_path / "whole.safetensors", Tower(2)
    before = file.read_bytes()
    load_model_data(model, file, writable_tensors=is_writable)
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(str(file))]
    ranges = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    assert {any(each.data_ptr() in mapping for mapping in ranges) for each in model.parameters()} == {not is_writable}
    model.blocks[0].first.weight.data.zero_()
    assert file.read_bytes() == before


def test_dtypes_and_preprocessing(tmp_path, saved):
    model = nn.Sequential(Tower(2)).half()
    model[0].blocks[1]._lock_dtype = torch.float32

    def rename(state):
        return {f"0.{name}": each for name, each in state.items()}

    load_model_data(model, tmp_path / "whole.safetensors", default_dtype=torch.bfloat16, preprocess_sd=rename)
    same_state(model[0], {name: each if "blocks.1" in name else each.bfloat16() for name, each in saved.items()})


def test_a_base_models_prefix_comes_off_and_the_other_keys_stay(tmp_path, saved):
    model = Tower(2)
    model.base_model_prefix = "base"
    save_file({("base." if "blocks.0" in name else "") + name: each for name, each in saved.items()}, tmp_path / "file")
    load_model_data(model, tmp_path / "file")
    same_state(model, saved)


def test_missing_and_unused_weights_can_be_ignored(tmp_path, saved):
    larger, smaller = Tower(3), Tower(1)
    expected = {name: each.clone() for name, each in larger.state_dict().items()} | saved
    load_model_data(larger, tmp_path / "index.json", ignore_missing_keys=True)
    load_model_data(smaller, tmp_path / "index.json", ignore_unused_weights=True)
    same_state(larger, expected)
    same_state(smaller, {name: saved[name] for name in smaller.state_dict()})


def rewrite(change):
    return lambda folder, state: save_file(change(dict(state)), folder / "whole.safetensors")


def cut(name, keep):
    return lambda folder, state: (folder / name).write_bytes((folder / name).read_bytes()[:keep])


def index(content):
    return lambda folder, state: (folder / "index.json").write_text(json.dumps(content))


LAST = "blocks.1.second.bias"


@pytest.mark.parametrize(
    ("file", "spoil", "named"),
    [
        ("whole.safetensors", cut("whole.safetensors", -1), "whole.safetensors is truncated"),
        ("whole.safetensors", cut("whole.safetensors", 0), "whole.safetensors is truncated"),
        ("index.json", cut("part1.safetensors", 100), "part1.safetensors is truncated"),
        ("index.json", cut("index.json", 30), "index.json is not a whole JSON file"),
        ("index.json", lambda folder, state: (folder / "part1.safetensors").unlink(), "part1.safetensors"),
        ("index.json", index([]), "weight_map"),
        ("index.json", index({"weight_map": {"a": "part0.safetensors"}}), "part0.safetensors lacks a,"),
        ("index.json", index({"weight_map": {"a": "../part0.safetensors"}}), "outside its folder"),
        (
            "index.json",
            index({"weight_map": {LAST: "whole.safetensors", "blocks.0.norm.weight": "part0.safetensors"}}),
            "is in both",
        ),
        ("whole.safetensors", rewrite(lambda state: state | {"extra": torch.ones(1)}), "no use for extra"),
        ("whole.safetensors", rewrite(lambda state: dict(list(state.items())[:-1])), f"lacks {LAST}"),
        ("whole.safetensors", rewrite(lambda state: state | {LAST: torch.ones(3)}), f"{LAST} ([3], and [128]"),
        ("whole.safetensors", rewrite(lambda state: state | {LAST: state[LAST].int()}), f"{LAST} (torch.int32"),
    ],
)
def test_a_bad_checkpoint_is_named_and_changes_nothing(tmp_path, saved, file, spoil, named):
    model = Tower(2)
    before = {name: each.clone() for name, each in model.state_dict().items()}
    spoil(tmp_path, saved)
    with pytest.raises((ValueError, FileNotFoundError), match=re.escape(named)):
        load_model_data(model, tmp_path / file)
    same_state(model, before)


def test_tied_weights_with_two_values_are_refused(tmp_path, saved):
    model = Tower(2)
    model.blocks[1].first.weight = model.blocks[0].first.weight
    with pytest.raises(ValueError, match=r"tied blocks\.0\.first\.weight and blocks\.1\.first\.weight"):
        load_model_data(model, tmp_path / "whole.safetensors")


@pytest.mark.parametrize("make", [llama, wan_transformer])
def test_buffers_that_no_file_holds_are_computed(tmp_path, make):
    original = make()
    original.save_pretrained(tmp_path, max_shard_size="100KB")
    with torch.device("meta"):
        model = make()
    load_model_data(model, next(tmp_path.glob("*.index.json")))
    same_state(model, original.state_dict())
    torch.testing.assert_close(dict(model.named_buffers()), dict(original.named_buffers()), rtol=0, atol=0)
    assert len(list(model.parameters())) == len(list(original.parameters()))


def test_a_buffer_that_cannot_be_computed_gets_a_warning(tmp_path, saved):
    model = Tower(2)
    model.register_buffer("frequencies", torch.ones(3), persistent=False)
    with pytest.warns(RuntimeWarning, match="frequencies"):
        load_model_data(model.to("meta"), tmp_path / "whole.safetensors")


def test_a_pretrained_model_generates_as_when_transformers_loads_it(machine):
    from accelerate import init_empty_weights
    from huggingface_hub import hf_hub_download
    from transformers import GPT2LMHeadModel

    name = "distilbert/distilgpt2"
    # A copy is aligned, as weights on a GPU are. Those in the mapped file are not, and some CPUs round by alignment.
    twin = copy.deepcopy(GPT2LMHeadModel.from_pretrained(name)).to(machine.device)
    with init_empty_weights():
        model = GPT2LMHeadModel(twin.config).eval()
    load_model_data(model, hf_hub_download(name, "model.safetensors"), writable_tensors=False)
    assert model.lm_head.weight is model.transformer.wte.weight
    machine.offload(model, budgets=LEAST)
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    prompt = torch.tensor([[464, 3797, 3332, 319, 262]], device=machine.device)
    ours, theirs = (torch.stack(each.generate(prompt, **options).logits) for each in (model, twin))
    assert torch.equal(ours, theirs)
