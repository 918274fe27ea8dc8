"""Checkpoints as people have them give what the libraries' own loaders give."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import pipelines
import quantized
from mmgp import wrappers
from mmgp.offload import load_model_data
from mmgp.offload.loading import stored
from zoo import LEAST, WIDTH, Tower, llama, noise, same_state, wan_inputs, wan_transformer


def empty(make):
    with torch.device("meta"):
        return make().eval()


def saved(tensors, folder, name="file.safetensors"):
    save_file({key: each.contiguous().clone() for key, each in tensors.items()}, folder / name)
    return folder / name


def bytes_of(model):
    return sum(leaf.nbytes for each in model.parameters() for leaf in wrappers.leaves(each))


@pytest.mark.parametrize("kind", [transformers.BertModel, transformers.BertForMaskedLM])
def test_bert_with_its_old_names_and_other_heads(kind):
    from huggingface_hub import hf_hub_download

    twin = kind.from_pretrained(name := "google-bert/bert-base-uncased")
    with pytest.warns(RuntimeWarning, match="has no use for .*cls\\."):
        load_model_data(model := empty(lambda: kind(twin.config)), hf_hub_download(name, "model.safetensors"))
    same_state(model, twin.state_dict())


def test_a_layer_too_many_is_no_other_head(tmp_path):
    llama().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"no use for model\.layers\.3"):
        load_model_data(empty(lambda: llama(num_hidden_layers=3)), tmp_path)


def test_mixtral_as_save_pretrained_writes_it(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_local_experts": 12}
    config = transformers.MixtralConfig(vocab_size=100, num_attention_heads=8, **sizes)
    (twin := transformers.MixtralForCausalLM(config)).save_pretrained(tmp_path, max_shard_size="200KB")
    load_model_data(model := empty(lambda: transformers.MixtralForCausalLM(config)), tmp_path)
    same_state(model, twin.state_dict())


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weight_norm_and_a_batch_norm_with_no_counter(machine, tmp_path, norm):
    def make(norm):
        return nn.Sequential(norm(nn.Linear(WIDTH, WIDTH)), nn.BatchNorm1d(5)).eval()

    twin = make(nn.utils.weight_norm)
    path = saved({name: each for name, each in twin.state_dict().items() if "tracked" not in name}, tmp_path)
    load_model_data(model := empty(lambda: make(norm)), path)
    machine.offload(model, budgets=LEAST)
    torch.testing.assert_close(model(x := noise(machine)), twin.to(machine.device)(x))


def with_prefix(prefix, state):
    return {prefix + name: each for name, each in state.items()}


@pytest.mark.parametrize(
    "options", [{}, {"modelPrefix": "model.diffusion_model"}, {"ignore_missing_keys": True}], ids=str
)
def test_a_prefix_beside_other_models(tmp_path, options):
    state = Tower(2).state_dict()
    path = saved(with_prefix("model.diffusion_model.", state) | with_prefix("vae.", Tower(1).state_dict()), tmp_path)
    load_model_data(model := Tower(2), path, **options)
    same_state(model, state)


@pytest.mark.parametrize(
    ("prefixes", "options", "named"),
    [
        (["model.", "model_ema."], {}, "both model. and model_ema.. Choose one with modelPrefix"),
        (["model."], {"modelPrefix": "unet"}, "no key under the modelPrefix unet"),
        (["other_"], {"ignore_missing_keys": True, "ignore_unused_weights": True}, "None of its keys match"),
    ],
)
def test_what_has_no_one_prefix_is_refused(tmp_path, prefixes, options, named):
    path = saved(
        {key: each for one in prefixes for key, each in with_prefix(one, Tower(2).state_dict()).items()}, tmp_path
    )
    with pytest.raises(ValueError, match=re.escape(named)):
        load_model_data(Tower(2), path, **options)


WAN_NAMES = {
    "attn1": "self_attn",
    "attn2": "cross_attn",
    ".to_out.0.": ".o.",
    ".to_": ".",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
    ".norm2.": ".norm3.",
    ".scale_shift_table": ".modulation",
    "scale_shift_table": "head.modulation",
    "proj_out": "head.head",
    "condition_embedder.time_proj": "time_projection.1",
    "condition_embedder.": "",
    "embedder.linear_1": "embedding.0",
    "embedder.linear_2": "embedding.2",
}


@pytest.mark.parametrize("options", [{}, {"ignore_unused_weights": True}], ids=str)
@pytest.mark.parametrize(("scale", "dimensions"), [("scale_weight", None), ("weight_scale", 1)])
def test_scaled_fp8_in_the_original_layout(machine, tmp_path, scale, dimensions, options):
    twin = quantized.original()
    entries, meant = quantized.scaled_fp8(twin.state_dict(), scale, dimensions)
    twin.load_state_dict(meant)
    for ours, theirs in WAN_NAMES.items():
        entries = {name.replace(ours, theirs): each for name, each in entries.items()}
    path = saved(with_prefix("model.diffusion_model.", entries | {"scaled_fp8": torch.zeros(2)}), tmp_path)
    load_model_data(model := empty(quantized.original), path, **options)
    assert bytes_of(model) < 0.65 * bytes_of(twin)
    machine.offload(model, 2, budgets=LEAST)
    inputs = wan_inputs(machine, quantized.DTYPE)
    with torch.no_grad():
        assert torch.equal(model(*inputs).sample, twin.to(machine.device)(*inputs).sample)


def test_scales_for_blocks(tmp_path):
    weight, scale = torch.randn(200, 256).to(torch.float8_e4m3fn), torch.rand(2, 2)
    load_model_data(
        model := nn.Linear(256, 200, bias=False), saved({"weight": weight, "weight_scale_inv": scale}, tmp_path)
    )
    assert torch.equal(model.weight + 0, weight.float() * scale.kron(torch.ones(128, 128))[:200])


@pytest.mark.parametrize(
    "entries",
    [
        {"weight": torch.ones(8, 8, dtype=torch.int8), "weight_scale": torch.ones(1)},
        {"weight": torch.ones(8, 8).to(torch.float8_e4m3fn), "weight_scale": torch.ones(5, 7)},
    ],
)
def test_a_scale_is_never_unused(tmp_path, entries):
    with pytest.raises(ValueError, match="does not know, with the scale weight_scale"):
        load_model_data(nn.Linear(8, 8, bias=False), saved(entries, tmp_path), ignore_unused_weights=True)


def test_plain_fp8_stays_fp8_unless_it_is_given_a_dtype(machine, tmp_path):
    twin = Tower(2).to(torch.float8_e4m3fn)
    path = saved(twin.state_dict(), tmp_path)
    load_model_data(model := empty(lambda: Tower(2)), path)
    assert {(type(each), each.dtype) for each in model.parameters()} == {(nn.Parameter, torch.float8_e4m3fn)}
    load_model_data(model := empty(lambda: Tower(2)), path, default_dtype=torch.bfloat16)
    assert bytes_of(model) < 1.05 * bytes_of(twin)
    machine.offload(model, 2, budgets=LEAST)
    assert torch.equal(model(x := noise(machine).bfloat16()), twin.to(machine.device, torch.bfloat16)(x))
    assert torch.equal(model.float()(x.float()), twin.float()(x.float()))
    with pytest.raises(RuntimeError, match="cannot be edited"):
        model.blocks[0].first.weight.data += 1


def test_layerwise_casting_still_follows_a_load_of_fp8(tmp_path, machine):
    twin = wan_transformer()
    state = {
        name: each.to(torch.float8_e4m3fn) if quantized.is_large(name, each) else each
        for name, each in twin.state_dict().items()
    }
    twin.load_state_dict(state)
    load_model_data(model := empty(wan_transformer), saved(state, tmp_path), default_dtype=torch.float32)
    model.enable_layerwise_casting(
        torch.float8_e4m3fn, torch.float32, skip_modules_pattern=["bias", "norm", "embed", "proj_out"]
    )
    machine.offload(model, 2, budgets=LEAST)
    torch.testing.assert_close(
        model(*wan_inputs(machine)).sample, twin.to(machine.device)(*wan_inputs(machine)).sample, rtol=0, atol=0.05
    )


def test_a_gguf_gives_diffusers_bits(machine, tmp_path):
    twin = quantized.build("GGUF", tmp_path, machine.device)
    load_model_data(model := empty(quantized.original), tmp_path / "wan.gguf", default_dtype=quantized.DTYPE)
    assert bytes_of(model) < 1.05 * bytes_of(twin)
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):  # It keeps some norms in float32.
        if ours.dtype != theirs.dtype and theirs.is_floating_point():
            theirs.data = theirs.data.to(ours.dtype)
    machine.offload(model, 2, budgets=LEAST)
    inputs = wan_inputs(machine, quantized.DTYPE)
    with torch.no_grad():
        assert torch.equal(model(*inputs).sample, quantized.on(twin, machine.device)(*inputs).sample)


@pytest.mark.parametrize("form", ["gguf", "fp8"])
def test_a_fused_projection_is_cut_and_stays_packed(form, tmp_path):
    from mmgp.offload.loading import files, folding

    state = {"blocks.qkv.weight": torch.randn(96, 64)}
    path = (
        quantized.write_gguf(state, tmp_path / "a.gguf")
        if form == "gguf"
        else saved(quantized.scaled_fp8(state, dimensions=1)[0], tmp_path)
    )
    (weight,) = folding.fold(files.read(path, lazily=True).tensors, {}, (), None, torch.float32).values()
    for pieces in (weight.chunk(3), weight.split([32, 64]), [weight[:8], weight[8:]]):
        assert {type(each) for each in pieces} == {type(weight)}
        assert torch.equal(torch.cat([each + 0 for each in pieces]), weight + 0)
    assert torch.equal(weight[:, 3:9], (weight + 0)[:, 3:9])


def test_a_gguf_of_llama_cpp(tmp_path):
    import gguf

    twin, state = llama(), {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 4)
    for name, each in twin.named_parameters():
        if each.dim() == 2:
            kind = gguf.GGMLQuantizationType.Q8_0
            packed = each.detach().clone()
            each.data = torch.from_numpy(gguf.dequantize(gguf.quantize(packed.numpy(), kind), kind)).half().float()
        values = packed if each.dim() == 2 else each.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp interleaves the halves of each head.
            values = values.reshape(4, 2, 8, 64).transpose(1, 2).reshape(64, 64)
        state[names.get_name(name, try_suffixes=[".weight"])] = values
    path = quantized.write_gguf(state, tmp_path / "llama.gguf", "Q8_0", "llama", lambda name, each: each.dim() == 2)
    load_model_data(model := empty(llama), path)
    assert bytes_of(model) < 0.3 * bytes_of(twin)
    torch.testing.assert_close(
        {name: each + 0 for name, each in model.state_dict().items()}, twin.state_dict(), rtol=0, atol=0
    )


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize(
    "form", ["NF4", "NF4 with quantized scales", "bitsandbytes int8", "quanto int8", "quanto int4"]
)
def test_the_state_dict_of_a_quantized_model(machine, tmp_path, form):
    twin = quantized.build(form, tmp_path / "twin", machine.device)
    load_model_data(model := empty(quantized.original), saved(twin.state_dict(), tmp_path))
    machine.offload(model, 2, budgets=LEAST)
    inputs = wan_inputs(machine, quantized.DTYPE)
    with torch.no_grad():
        assert torch.equal(model(*inputs).sample, quantized.on(twin, machine.device)(*inputs).sample)


@pytest.mark.parametrize("wrap", [lambda state: state, lambda state: {"state_dict": state, "epoch": 3}])
@pytest.mark.parametrize("is_zip", [True, False])
def test_a_file_of_torch_save(tmp_path, wrap, is_zip):
    torch.save(wrap(state := Tower(2).state_dict()), tmp_path / "model.pth", _use_new_zipfile_serialization=is_zip)
    load_model_data(model := empty(lambda: Tower(2)), tmp_path / "model.pth")
    same_state(model, state)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickles_code_never_runs(tmp_path):
    torch.save({"weight": MakesAFolder(tmp_path / "made")}, tmp_path / "model.pth")
    with pytest.raises(ValueError, match="runs no code"):
        load_model_data(Tower(1), tmp_path / "model.pth")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("name", ["a.gguf", "a.pth", "a.safetensors"])
@pytest.mark.parametrize("share", [0.001, 0.5, 0.999])
def test_a_download_that_was_cut_short(tmp_path, name, share):
    writers = {".gguf": quantized.write_gguf, ".pth": torch.save, ".safetensors": save_file}
    writers[(path := tmp_path / name).suffix](Tower(2).state_dict(), path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        load_model_data(Tower(2), path)


def test_a_folder(tmp_path):
    (pipe := pipelines.build("SD", "text")).save_pretrained(tmp_path)
    pipe.unet.save_pretrained(tmp_path / "unet", variant="fp16")
    load_model_data(model := empty(pipelines.unet), tmp_path / "unet")
    same_state(model, pipe.unet.state_dict())
    with pytest.raises(ValueError, match="whole pipeline"):
        load_model_data(model, tmp_path)
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        load_model_data(model, tmp_path / "scheduler")
    (tmp_path / "vae/diffusion_pytorch_model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        load_model_data(model, tmp_path / "vae")


@pytest.mark.parametrize("chosen", ["a.safetensors", "b.safetensors"])
def test_the_index_decides_between_two_shards(tmp_path, chosen):
    shards = {name: nn.Linear(2, 2).state_dict() for name in ("a.safetensors", "b.safetensors")}
    for name, state in shards.items():
        saved(state, tmp_path, name)
    other = next(name for name in shards if name != chosen)
    (tmp_path / "index.json").write_text(json.dumps({"weight_map": {"weight": chosen, "bias": other}}))
    load_model_data(model := nn.Linear(2, 2), tmp_path / "index.json")
    same_state(model, {"weight": shards[chosen]["weight"], "bias": shards[other]["bias"]})


def test_only_one_shard_is_mapped_at_a_time(tmp_path, monkeypatch):
    def view(*arguments):
        tensor = original(*arguments)
        mapped.append(len(set(re.findall(rf"{tmp_path}/\S+", Path("/proc/self/maps").read_text()))))
        return tensor

    llama().save_pretrained(tmp_path, max_shard_size="100KB")
    original, mapped = stored.Reader.view, []
    monkeypatch.setattr(stored.Reader, "view", view)
    load_model_data(empty(llama), tmp_path)
    assert set(mapped) == {1}
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_postprocessing_sees_the_models_names_and_progress_can_be_silenced(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("mmgp.offload.progress.SECONDS_BEFORE_A_BAR", 0)
    path = saved(with_prefix("net.", state := Tower(2).state_dict()), tmp_path)
    load_model_data(
        model := Tower(2), path, postprocess_sd=lambda found: {name: -found[name] for name in state}, verboseLevel=0
    )
    same_state(model, {name: -each for name, each in state.items()})
    assert capsys.readouterr() == ("", "")
    load_model_data(model, path)
    assert "Loading" in capsys.readouterr().err


def test_a_model_with_fp8_layers_of_its_own_gets_plain_tensors(tmp_path):
    model = nn.Linear(8, 8, bias=False)
    model.register_buffer("scale_weight", torch.ones(1))
    state = {"weight": torch.randn(8, 8).to(torch.float8_e4m3fn), "scale_weight": torch.full([1], 0.5)}
    load_model_data(model, saved(state, tmp_path), default_dtype=torch.float32)
    same_state(model, state)


def test_a_head_that_the_config_ties_and_the_file_has_apart(tmp_path):
    (twin := llama(tie_word_embeddings=False)).save_pretrained(tmp_path)
    load_model_data(model := llama(), tmp_path)
    same_state(model, twin.state_dict())


def test_what_transformers_computes_need_not_be_in_the_file(tmp_path):
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    config = transformers.MarianConfig(vocab_size=50, pad_token_id=0, decoder_start_token_id=0, **sizes)
    (twin := transformers.MarianMTModel(config)).save_pretrained(tmp_path)
    load_model_data(model := empty(lambda: transformers.MarianMTModel(config)), tmp_path)
    same_state(model, twin.state_dict())


def test_gpt2_in_4_bits_gets_linear_layers(tmp_path):
    config = transformers.GPT2Config(vocab_size=50, n_embd=64, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "plain")
    settings = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    twin = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "plain", **settings)
    twin.save_pretrained(tmp_path / "small")
    load_model_data(model := empty(lambda: transformers.GPT2LMHeadModel(config)), tmp_path / "small")
    tokens = torch.tensor([[1, 2, 3]])
    torch.testing.assert_close(model(tokens).logits, twin(tokens).logits, rtol=0, atol=0.01)
