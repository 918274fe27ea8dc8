"""What pipelines and users do to a model after `profile()` ends as it does on the resident model."""

import copy

import pytest
import torch
from torch import nn

import pipelines
from zoo import LAYER, LEAST, Tower, continuation, film, llama, noise, resident, wan_pipeline

PLACES = [{"profile": 1}, {"profile": 2, "budgets": LEAST}, {"profile": 5, "budgets": LEAST}]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("task", pipelines.TASKS)
@pytest.mark.parametrize("family", pipelines.FAMILIES)
def test_a_pipeline_draws_the_resident_ones_image(machine, family, task, dtype):
    pipe = pipelines.build(family, task, dtype)
    twin = resident(pipe, machine)
    machine.offload(pipe, 2, budgets=LEAST)
    for _ in range(2):
        expected = pipelines.draw(twin, family, task)
        assert expected.isfinite().all()
        assert torch.equal(pipelines.draw(pipe, family, task), expected)


def test_from_pipe_shares_the_offloaded_models(machine):
    from diffusers import StableDiffusionXLImg2ImgPipeline

    pipe = pipelines.build("SDXL", "text", torch.float16)
    twin = resident(pipe, machine)
    manager = machine.offload(pipe, 2)
    ours, theirs = (StableDiffusionXLImg2ImgPipeline.from_pipe(each) for each in (pipe, twin))
    assert torch.equal(pipelines.draw(ours, "SDXL", "image"), pipelines.draw(theirs, "SDXL", "image"))
    assert manager.active_models_ids == ["vae"]


@pytest.mark.parametrize("place", PLACES, ids=str)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_cast_model_streams_within_its_budget_and_holds_no_old_ram(machine, place, mode):
    model, before = Tower(8), machine.pinned()
    twin, held = resident(model, machine), model.blocks[0].first.weight
    machine.offload(model, **place)
    for dtype in (torch.bfloat16, torch.float32, torch.float16):
        with mode():
            model.to(dtype)
        x = noise(machine).to(dtype)
        assert torch.equal(model(x), twin.to(dtype)(x))
    assert held is model.blocks[0].first.weight
    assert held.dtype == torch.float16
    if place["profile"] != 5:
        assert machine.pinned() - before < 9 * LAYER
    if place["profile"] != 1:
        assert machine.peak_weight_bytes < 2 * LAYER
        assert sum(machine.uploaded_by(model, x)) == 8 * LAYER


def test_a_cast_leaves_the_other_models_on_the_gpu_and_keeps_ties(machine):
    models = {"first": Tower(2), "second": llama()}
    twin = resident(models["second"], machine)
    manager = machine.offload(models, 1, coTenantsMap={"second": "first"})
    models["first"](noise(machine))
    models["second"].bfloat16()
    assert manager.active_models_ids == ["first"]
    assert torch.equal(continuation(models["second"], machine), continuation(twin.bfloat16(), machine))
    assert models["second"].lm_head.weight is models["second"].model.embed_tokens.weight
    models["second"].to(machine.device, torch.bfloat16)
    assert manager.active_models_ids == ["first", "second"], "a conversion that changes nothing evicts nothing"


@pytest.mark.parametrize(("kind", "form"), [(nn.Conv2d, torch.channels_last), (nn.Conv3d, torch.channels_last_3d)])
def test_a_memory_format(machine, kind, form):
    model = nn.Sequential(*(kind(32, 32, 3, padding=1) for _ in range(3)))
    twin, x = resident(model, machine).to(memory_format=form), noise(machine, 1, 32, *model[0].kernel_size)
    machine.offload(model, 2, budgets=LEAST)
    model.to(memory_format=form)
    assert model[0].weight.stride() == twin[0].weight.stride()
    assert torch.equal(model(x), twin(x))


def test_a_module_casts_itself_while_it_runs(machine):
    class Adaptive(Tower):
        def forward(self, x):
            return super(Adaptive, self.to(x.dtype)).forward(x)

    model = Adaptive(4)
    twin = resident(model, machine)
    machine.offload(model, 2, budgets=LEAST)
    for dtype in (torch.float32, torch.bfloat16, torch.bfloat16, torch.float32):
        assert torch.equal(model(x := noise(machine).to(dtype)), twin(x))


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("size", [310, 370])
def test_resized_embeddings(machine, is_tied, size):
    model = llama(tie_word_embeddings=is_tied, vocab_size=340)
    twin = resident(model, machine)
    manager = machine.offload(model, 2, budgets=LEAST)
    for each in (model, twin):
        continuation(each, machine)
        torch.manual_seed(5)
        each.resize_token_embeddings(size)
    assert torch.equal(continuation(model, machine), continuation(twin, machine))
    assert "offloaded" in repr(model.lm_head.weight)
    manager.release()
    torch.testing.assert_close(model.state_dict(), twin.cpu().state_dict(), rtol=0, atol=0)


def test_save_pretrained_writes_the_resident_pipelines_files(machine, tmp_path):
    pipe = wan_pipeline()
    twin, decoder = copy.deepcopy(pipe), llama()
    for each, folder in ((twin, "theirs/pipe"), (decoder, "theirs/llama")):
        each.save_pretrained(tmp_path / folder)
    machine.offload({**pipe.components, "llama": decoder}, 2, budgets=LEAST)
    film(pipe)
    for each, folder in ((pipe, "ours/pipe"), (decoder, "ours/llama")):
        each.save_pretrained(tmp_path / folder)
    ours, theirs = (
        {each.relative_to(folder): each.read_bytes() for each in folder.rglob("*.safetensors")}
        for folder in (tmp_path / "ours", tmp_path / "theirs")
    )
    assert len(ours) == 5
    assert ours == theirs


def test_a_model_goes_to_the_cpu_and_back(machine):
    model = nn.Sequential(Tower(4), nn.BatchNorm1d(5)).eval()
    twin, x = resident(model, machine), noise(machine)
    on_cpu, before = model(x.cpu()), machine.allocated()
    machine.offload(model, 2, budgets=LEAST)
    assert torch.equal(model(x), twin(x))
    assert torch.equal(model.to("cpu")(x.cpu()), on_cpu)
    assert {each.device.type for each in model.state_dict().values()} == {"cpu"}
    assert torch.equal(model.to(machine.device)(x), twin(x))
    assert machine.allocated() - before < 2 * LAYER


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda model: model.to("meta"), r"^vae is offloaded.*\.to\(\) cannot move it to meta"),
        (lambda model: setattr(model.weight, "data", torch.ones(1, device="meta")), r"weight of vae.*`\.data =`"),
        (lambda model: model.weight.detach().transpose_(0, 1), "transpose_.*weight of vae"),
        (lambda model: model.weight.untyped_storage().resize_(0), "weight of vae.*no storage"),
    ],
)
def test_what_cannot_work_names_the_model_the_call_and_the_way_out(machine, change, named):
    model = nn.Conv2d(2, 2, 3)
    model.rope = nn.Module()
    model.rope.register_buffer("frequencies", torch.rand(3))
    twin, x = resident(model, machine), noise(machine)
    manager = machine.offload({"vae": model})
    with pytest.raises(RuntimeError, match=rf"{named}.*release\(\) first"):
        change(model)
    assert torch.equal(model(x), twin(x))
    manager.release()
    torch.testing.assert_close(model.state_dict(), twin.cpu().state_dict(), rtol=0, atol=0)


def test_a_cast_in_inference_mode_leaves_the_buffers_usable(machine):
    model = llama()
    expected = continuation(resident(model, machine).bfloat16(), machine)
    machine.offload(model, 2, budgets=LEAST)
    with torch.inference_mode():
        assert torch.equal(continuation(model.bfloat16(), machine), expected)
    assert torch.equal(continuation(model, machine), expected)
