"""Adapters are applied as the layers run, and agree with PEFT's."""

import copy
import io
import json

import peft
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import pipelines
import quantized
from mmgp import offload
from mmgp.offload import activate_loras, load_loras_into_model, set_step_no_for_lora, unload_loras_from_model
from zoo import LAYER, LEAST, WIDTH, Tower, llama, noise, prompt, resident, wan_inputs, wan_transformer


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def matrices(model, rank=4, seed=0, chosen=lambda name: True):
    chance = torch.Generator().manual_seed(seed)
    return {
        name: tuple(
            torch.randn(shape, generator=chance) / 8 for shape in ((rank, each.in_features), (each.out_features, rank))
        )
        for name, each in model.named_modules()
        if isinstance(each, nn.Linear) and chosen(name)
    }


def write(path, pairs, start="", halves=("lora_A.weight", "lora_B.weight"), alpha=None, dots="."):
    tensors = {}
    for name, pair in pairs.items():
        stem = start + name.replace(".", dots)
        tensors |= {f"{stem}.{half}": each for half, each in zip(halves, pair, strict=True)}
        tensors |= {} if alpha is None else {f"{stem}.alpha": torch.tensor(alpha)}
    save_file(tensors, path)
    return path


def fused(model, *adapters):
    model = copy.deepcopy(model)
    for pairs, multiplier in adapters:
        for name, (down, up) in pairs.items():
            weight = model.get_submodule(name).weight
            weight += multiplier * (up.to(weight) @ down.to(weight))
    return model


KOHYA = ("lora_down.weight", "lora_up.weight")
STYLES = {
    "bare": ({}, 1),
    "PEFT": ({"start": "base_model.model."}, 1),
    "PEFT with a name": ({"halves": ("lora_A.default.weight", "lora_B.default.weight")}, 1),
    "diffusers": ({"start": "transformer."}, 1),
    "older diffusers": ({"start": "unet.", "halves": ("lora.down.weight", "lora.up.weight")}, 1),
    "ComfyUI": ({"start": "diffusion_model.", "halves": KOHYA, "alpha": 8.0}, 2),
    "kohya": ({"start": "lora_unet_", "halves": KOHYA, "alpha": 2, "dots": "_"}, 0.5),
}


@pytest.mark.parametrize("style", STYLES)
def test_each_style_of_keys(machine, tmp_path, style):
    model, inputs = wan_transformer(), wan_inputs(machine)
    pairs, (options, scale) = matrices(model), STYLES[style]
    expected = fused(model, (pairs, 0.7 * scale)).to(machine.device)(*inputs).sample
    machine.offload(model, 2, budgets=LEAST)
    path = write(tmp_path / "lora.safetensors", pairs, **options)
    assert load_loras_into_model(model, path, 0.7) == [path]
    torch.testing.assert_close(model(*inputs).sample, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "settings", [{}, {"use_rslora": True}, {"alpha_pattern": {"q_proj": 3}, "rank_pattern": {"up_proj": 2}}], ids=str
)
def test_what_peft_saves_gives_pefts_result(machine, tmp_path, settings):
    model = llama()
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", init_lora_weights=False, **settings)
    twin = peft.get_peft_model(resident(model, machine), config)
    twin.save_pretrained(tmp_path)
    machine.offload(model, 2, budgets=LEAST)
    load_loras_into_model(model, tmp_path)
    torch.testing.assert_close(model(prompt(machine)).logits, twin(prompt(machine)).logits)


def test_a_kohya_file_for_convolutions_and_a_text_encoder_gives_diffusers_result(machine, tmp_path):
    from diffusers.utils import convert_state_dict_to_kohya

    pipe = pipelines.build("SD", "text")
    twin, trained = resident(pipe, machine), copy.deepcopy(pipe.unet)
    targets = ["to_q", "to_out.0", "proj_in", "conv1", "conv_shortcut"]
    trained.add_adapter(peft.LoraConfig(r=4, lora_alpha=4, target_modules=targets, init_lora_weights=False))
    tensors = convert_state_dict_to_kohya(
        {f"unet.{key}": each for key, each in peft.get_peft_model_state_dict(trained).items()}
    )
    tensors = {key: each * 0.5 if key.endswith("alpha") else each.contiguous() for key, each in tensors.items()}
    for name, pair in matrices(pipe.text_encoder, chosen=lambda name: name.endswith("v_proj")).items():
        stem = "lora_te_text_model_" + name.removeprefix("text_model.").replace(".", "_")
        tensors |= {f"{stem}.{half}": each for half, each in zip(KOHYA, pair, strict=True)}
        twin.text_encoder.get_submodule(name).weight += (pair[1] @ pair[0]).to(machine.device)
    save_file(tensors, path := tmp_path / "kohya.safetensors")
    twin.load_lora_weights({key: each for key, each in tensors.items() if key.startswith("lora_unet")})
    machine.offload(pipe, 2, budgets=LEAST)
    for model, other in ((pipe.unet, "lora_te"), (pipe.text_encoder, "the main model")):
        with pytest.warns(RuntimeWarning, match=f"also has an adapter for {other}"):
            assert load_loras_into_model(model, path) == [path]
    torch.testing.assert_close(
        pipelines.draw(pipe, "SD", "text"), pipelines.draw(twin, "SD", "text"), rtol=0, atol=2e-3
    )


def test_keys_of_the_original_layout_go_through_diffusers_conversion(machine, tmp_path):
    model, inputs = wan_transformer(), wan_inputs(machine)
    pairs = matrices(model, chosen=lambda name: name.startswith("blocks."))
    expected = fused(model, (pairs, 1)).to(machine.device)(*inputs).sample
    names = {"attn1": "self_attn", "attn2": "cross_attn", "to_out.0": "o", "to_": "", "net.0.proj": "0", "net.2": "2"}
    for ours, theirs in names.items():
        pairs = {name.replace(ours, theirs): pair for name, pair in pairs.items()}
    machine.offload(model, 2, budgets=LEAST)
    load_loras_into_model(model, write(tmp_path / "wan.safetensors", pairs, "diffusion_model."))
    torch.testing.assert_close(model(*inputs).sample, expected, rtol=1e-3, atol=1e-3)


def test_differences_of_weights_and_biases(machine, tmp_path):
    model, x = Tower(3), noise(machine)
    twin, tensors = resident(model, machine), {}
    for name, weight in twin.blocks[1].named_parameters(prefix="blocks.1"):
        key = name.replace(".weight", ".diff").replace(".bias", ".diff_b")
        tensors[key] = torch.randn(weight.shape) / 10
        weight += 0.5 * tensors[key].to(machine.device)
    save_file(tensors, tmp_path / "diff.safetensors")
    machine.offload(model, 2, budgets=LEAST)
    load_loras_into_model(model, tmp_path / "diff.safetensors", [0.5])
    torch.testing.assert_close(model(x), twin(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("order", ["before", "after", "never"])
def test_activating_stepping_and_unloading(machine, tmp_path, order):
    model, x = Tower(6), noise(machine)
    base, adapters = resident(model, machine), [matrices(model, seed=seed) for seed in range(3)]
    paths = [write(tmp_path / f"{number}.safetensors", each) for number, each in enumerate(adapters)]

    def is_like(*multipliers):
        expected = fused(base, *zip(adapters, multipliers, strict=True))(x)
        return torch.allclose(model(x), expected, rtol=1e-3, atol=1e-3)

    if order == "after":
        machine.offload(model, 2, budgets=LEAST)
    load_loras_into_model(model.to(machine.device) if order == "never" else model, paths, [1, 0.5])
    if order == "before":
        machine.offload(model, 2, budgets=LEAST)
    assert is_like(1, 0.5, 1)
    activate_loras(model, ["2", 0], [[0.1, 0.2, 0.3], -1])
    for step, multiplier in ((0, 0.1), (2, 0.3), (1, 0.2), (9, 0.3)):
        set_step_no_for_lora(model, step)
        assert is_like(-1, 0, multiplier)
    assert model.state_dict().keys() == base.state_dict().keys()
    torch.save(model, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False).to(machine.device)(x), model(x))
    activate_loras(model, [])
    assert torch.equal(model(x), base(x))
    load_loras_into_model(model, paths[1])
    assert is_like(0, 1, 0)
    unload_loras_from_model(model)
    assert torch.equal(model(x), base(x))
    assert (list(model.buffers()), type(model.blocks[0].first)) == ([], nn.Linear)


def test_adapters_stream_within_the_budget_and_a_multiplier_copies_nothing(machine, tmp_path):
    model, x = Tower(8), noise(machine)
    path = write(tmp_path / "lora.safetensors", matrices(model, rank=WIDTH // 2))
    machine.offload(model, 2, budgets=1)
    before = machine.pinned()
    load_loras_into_model(model, path)
    model(x), model(x)
    assert machine.peak_weight_bytes <= 1 << 20
    assert sum(machine.uploaded_by(model, x)) > 16 * LAYER
    assert machine.uploaded_by(lambda: (activate_loras(model, ["0"], [[1, 2]]), set_step_no_for_lora(model, 1))) == []
    assert machine.pinned() >= before + 16 * LAYER
    unload_loras_from_model(model)
    assert machine.pinned() == before


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize("form", quantized.FORMS)
def test_a_quantized_base_stays_as_it_is(machine, tmp_path, form):
    twin, model = (quantized.build(form, tmp_path / name, machine.device) for name in ("twin", "model"))
    pairs, inputs = (
        matrices(model, chosen=lambda name: name.startswith("blocks.")),
        wan_inputs(machine, quantized.DTYPE),
    )
    plain = quantized.on(twin, machine.device)(*inputs).sample
    for name, pair in pairs.items():
        down, up = (each.to(machine.device, quantized.DTYPE) for each in pair)
        twin.get_submodule(name).register_forward_hook(lambda _, x, y, down=down, up=up: y + x[0] @ down.T @ up.T)
    machine.offload(model, 2, budgets=LEAST)
    load_loras_into_model(model, write(tmp_path / "lora.safetensors", pairs))
    styled = model(*inputs).sample
    assert (styled - twin(*inputs).sample).abs().max() < 0.1 * (styled - plain).abs().max()
    unload_loras_from_model(model)
    assert torch.equal(model(*inputs).sample, plain)


def test_compiled_blocks_share_one_graph_whatever_the_multipliers(machine, tmp_path):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    model, x, graphs = Tower(5).double(), noise(machine).double(), []  # These blocks amplify rounding.
    base, pairs = resident(model, machine), matrices(model)
    machine.offload(model, 2, budgets=LEAST)
    for block in model.blocks:
        block.compile(backend=backend, fullgraph=True)
    assert torch.equal(model(x), base(x))
    load_loras_into_model(model, write(tmp_path / "lora.safetensors", pairs), [[0.2, 0.4, 0.6]])
    for step in range(3):
        set_step_no_for_lora(model, step)
        torch.testing.assert_close(model(x), fused(base, (pairs, 0.2 * (step + 1)))(x), rtol=1e-3, atol=1e-3)
    assert len(graphs) == 2
    unload_loras_from_model(model)
    assert torch.equal(model(x), base(x))


FIRST = "blocks.0.first"


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        ({"blocks.9.first.lora_A.weight": torch.ones(4, WIDTH)}, "no layer blocks.9.first"),
        ({f"{FIRST}.lora_A.weight": torch.ones(4, 7)}, f"{FIRST} needs floats of the shape [4, 128]"),
        ({"blocks.0.norm.lora_A.weight": torch.ones(4, WIDTH)}, "only one of the two matrices for blocks.0.norm"),
        ({f"{FIRST}.lora_magnitude_vector": torch.ones(WIDTH)}, "no plain LoRA"),
        ({f"{FIRST}.lora_A.bias": torch.ones(WIDTH)}, "no plain LoRA"),
        ({f"{FIRST}.alpha": torch.ones(3)}, "alpha"),
        (None, "bad.safetensors"),
    ],
)
def test_a_file_that_does_not_fit_is_left_out_whole(tmp_path, extra, named):
    model, x = Tower(2), torch.randn(3, WIDTH)
    base, pairs = copy.deepcopy(model), matrices(model)
    good, bad = write(tmp_path / "good.safetensors", pairs), tmp_path / "bad.safetensors"
    if extra:
        from safetensors.torch import load_file

        save_file(load_file(good) | extra, bad)
    for check_only in (True, False):
        with pytest.warns(RuntimeWarning, match="left out"):
            assert load_loras_into_model(model, [bad, good], [5, 0.5], check_only=check_only) == [good]
        ((path, message),) = model._loras_errors
        assert path == bad
        assert named in message
        torch.testing.assert_close(model(x), fused(base, (pairs, 0 if check_only else 0.5))(x), rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match=r"no adapter '0'\. The model has '1'"):
        activate_loras(model, ["0"])


@pytest.mark.parametrize("multipliers", ["1", [1, 2], [[]], [float("nan")], [["a"]]], ids=json.dumps)
def test_bad_multipliers_change_nothing(tmp_path, multipliers):
    model = Tower(1)
    with pytest.raises(ValueError, match="lora_multi"):
        offload.load_loras_into_model(model, write(tmp_path / "lora.safetensors", matrices(model)), multipliers)
    assert list(model.buffers()) == []


def test_what_diffusers_saves_for_one_model_keeps_its_alpha(machine, tmp_path):
    model, inputs = wan_transformer(), wan_inputs(machine)
    twin = resident(model, machine)
    twin.add_adapter(peft.LoraConfig(r=4, lora_alpha=12, target_modules=["to_q", "to_v"], init_lora_weights=False))
    twin.save_lora_adapter(tmp_path)
    load_loras_into_model(model.to(machine.device), tmp_path)
    torch.testing.assert_close(model(*inputs).sample, twin(*inputs).sample)


def test_a_part_of_wans_original_layout_with_underscores_and_differences(tmp_path):
    model, down, up, difference = wan_transformer(), torch.randn(2, 48), torch.randn(48, 2), torch.randn(48)
    expected = fused(model, ({"blocks.1.attn2.to_k": (down, up)}, 0.5))
    expected.blocks[2].norm2.bias += difference
    stem = "lora_unet_blocks_1_cross_attn_k"
    tensors = {f"{stem}.lora_down.weight": down, f"{stem}.lora_up.weight": up, f"{stem}.alpha": torch.tensor(1)}
    save_file(tensors | {"diffusion_model.blocks.2.norm3.diff_b": difference}, tmp_path / "wan.safetensors")
    load_loras_into_model(model, tmp_path / "wan.safetensors")
    inputs = wan_inputs(difference)
    torch.testing.assert_close(model(*inputs).sample, expected(*inputs).sample, rtol=1e-3, atol=1e-3)


def test_adapters_outlast_quantizing_and_layerwise_casting(machine, tmp_path):
    model, inputs = wan_transformer(), wan_inputs(machine)
    pairs = {name: (down, up / 1e3) for name, (down, up) in matrices(model).items()}
    path, styled = write(tmp_path / "lora.safetensors", pairs), fused(model, (pairs, 1e3)).to(machine.device)
    other = copy.deepcopy(model)
    other.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    for each, options in ((model, {"quantizeTransformer": True}), (other, {})):
        load_loras_into_model(each, path, 1e3)
        machine.offload(each, 2, budgets=LEAST, **options)
        for _ in range(2):
            assert (each(*inputs).sample - styled(*inputs).sample).abs().mean() < 0.05


def test_ctrl_c_while_adapters_are_pinned_leaves_the_model_offloaded(machine, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    model, x = Tower(4), noise(machine)
    base, pairs = resident(model, machine), matrices(model)
    manager, path = machine.offload(model, 2, budgets=LEAST), write(tmp_path / "lora.safetensors", pairs)
    with monkeypatch.context() as patch:
        patch.setattr(machine.gpu, "pin", interrupt)
        with pytest.raises(KeyboardInterrupt):
            load_loras_into_model(model, path)
    assert torch.equal(model(x), base(x))
    assert manager.active_models_ids == ["transformer"]
    load_loras_into_model(model, path)
    torch.testing.assert_close(model(x), fused(base, (pairs, 1))(x), rtol=1e-4, atol=1e-4)
