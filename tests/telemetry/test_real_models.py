"""Totals, roles and advice for models of transformers', which need a real GPU."""

import gc
import tempfile

import pytest
import torch

import mmgp
from isolation import in_child
from jobs import client, eventually, processes
from mmgp._reports import report_text
from mmgp._telemetry.recorder import VRAM
from mmgp.allocator import debug
from mmgp.sizes import GIB, MIB, in_words


def llama(layers, width=512, device="cuda"):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=4096,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=8,
        use_cache=False,
    )
    with torch.device(device):
        return LlamaForCausalLM(config)


def loss_of(model, batch=4, length=256):
    tokens = torch.randint(0, 4096, (batch, length), device="cuda")
    return model(tokens, labels=tokens).loss


def train(model, optimizer, batch=4, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()


def report():
    with tempfile.TemporaryDirectory() as folder:
        return debug.report(f"{folder}/report.json")


def taken_by(tensors):
    return sum(-(-each.nbytes // 512) * 512 for each in tensors if each.is_cuda)


@pytest.mark.parametrize("way", ["eager", "checkpointed", "autocast", "paged"])
@in_child("gpu")
def test_a_model_of_over_700_weights_in_training_has_the_same_exact_totals_everywhere(way):
    mmgp.install(**({"spill": True, "vram_limit": 4 * GIB} if way == "paged" else {}))
    model = llama(80).train()
    optimizer = torch.optim.AdamW(model.parameters())
    if way == "checkpointed":
        model.gradient_checkpointing_enable()
    with mmgp.dashboard.serve(0) as dashboard, torch.autocast("cuda", enabled=way == "autocast"):
        train(model, optimizer, steps=3)
        weights = list(model.parameters())
        expected = {
            "weights": taken_by([*weights, *model.buffers()]),
            "gradients": taken_by(each.grad for each in weights),
            "optimizer": taken_by(each for state in optimizer.state.values() for each in state.values()),
        }
        found = report()
        (own,) = (each for each in found["live"][0]["models"] if each["name"] == "LlamaForCausalLM")
        assert (len(weights) > 700, {role: own["roles"][role] for role in expected}) == (True, expected)
        assert f"| LlamaForCausalLM | {in_words(own['bytes'])} |" in report_text.summary(found)
        path = f"/api/processes/{eventually(lambda: processes(dashboard.url))[0]['id']}"
        for route, view_in in (("holders", lambda all_: all_["views"][0]), ("scene", lambda scene: scene["view"])):
            get = client(dashboard.url).get
            eventually(lambda: own in (view_in(get(f"{path}/{route}").json()) or {}).get("models", ()))  # noqa: B023
    lines = {each["line"] for each in found["origins"]}
    assert not any("no Python code" in line for line in lines)


@pytest.mark.parametrize("is_compiled", [False, True])
@in_child("gpu")
def test_the_activations_are_what_a_backward_pass_frees_and_its_gradients_need_no_census(is_compiled):
    mmgp.install()
    model = llama(2 if is_compiled else 12).train()
    runner = torch.compile(model, backend="aot_eager") if is_compiled else model
    with torch.no_grad():  # cuBLAS takes its workspace in the first product, which would count as an activation.
        loss_of(model)
    loss_of(runner).backward()
    model.zero_grad()
    before = torch.cuda.memory_allocated()
    loss = loss_of(runner)
    saved = torch.cuda.memory_allocated() - before
    live = report()["live"][0]
    assert live["roles"]["activations"] == pytest.approx(saved, rel=0.02), (saved, live["holders"])
    loss.backward()
    ((_, moment),) = VRAM.findings().live
    origins = VRAM.describe(moment.origins())
    gradients = [each for each in moment.groups() if origins[each.origin].role == "gradients"]
    assert sum(each.bytes for each in gradients) == taken_by(each.grad for each in model.parameters())
    assert {origins[each.origin].model for each in gradients} == {"LlamaForCausalLM"}


def _checkpoint(job):
    job["model"].gradient_checkpointing_enable()


def _fuse(job):
    for group in job["optimizer"].param_groups:
        group["fused"] = True


def _spill(job):
    mmgp.install(spill=True)


STEPS = {"gradient_checkpointing_enable": _checkpoint, "fused": _fuse, "spill=True": _spill}


@pytest.mark.parametrize(
    ("limit_mib", "batch", "step"),
    [(4400, 32, "gradient_checkpointing_enable"), (1900, 1, "fused"), (1200, 16, "spill=True")],
)
@in_child("gpu")
def test_a_job_that_takes_the_advice_fits(limit_mib, batch, step):
    """The model's weights take 400 MiB."""
    mmgp.install(vram_limit=limit_mib * MIB)
    job = {"model": llama(24).train()}
    job["optimizer"] = torch.optim.AdamW(job["model"].parameters())
    with pytest.raises(torch.OutOfMemoryError, match=r"largest holders of VRAM: .* of LlamaForCausalLM"):
        train(**job, batch=batch)
    advice = report()["failures"][-1]["advice"]
    assert (step in advice["code"], advice["fits"]) == (True, True), advice
    job["optimizer"] = torch.optim.AdamW(job["model"].parameters())
    job["model"].zero_grad(), gc.collect()
    STEPS[step](job)
    train(**job, batch=batch)


@in_child("gpu")
def test_offloads_uploads_waits_and_pinned_weights_reach_the_dashboard():
    mmgp.install()
    model = llama(8, 2048, "cpu").eval().bfloat16()
    manager = mmgp.offload.profile({"llm": model}, 1, budgets=1)
    with mmgp.dashboard.serve(0) as dashboard, torch.no_grad():
        path = f"/api/processes/{eventually(lambda: processes(dashboard.url))[0]['id']}"
        losses = set()

        def scene_after_several_steps():
            torch.manual_seed(0)
            losses.add(loss_of(model, 1, 16).item())
            scene = client(dashboard.url).get(f"{path}/scene").json()
            return scene["traffic"] and scene["traffic"]["to_gpu"] > 8 * GIB and scene

        scene = eventually(scene_after_several_steps)
    traffic = scene["traffic"]
    assert (len(losses), scene["present"]["pinned"]["llm"] > 900 * MIB) == (1, True)
    assert (traffic["to_ram"], 0 < traffic["waited_s"] < traffic["seconds"]) == (0, True), traffic
    manager.release()
