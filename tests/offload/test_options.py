import re
from pathlib import Path

import pytest
import torch
from torch import nn

import mmgp
from isolation import in_child, python
from mmgp.offload import options
from mmgp.sizes import GIB, MIB, Size
from zoo import Tower

IDS = ["text_encoder", "transformer", "vae"]


def parse(profile=5, can_preload=True, **given):
    return options.parse(IDS, profile, given, can_preload).models


@pytest.mark.parametrize(
    ("profile", "pinned", "is_whole"),
    [
        (mmgp.profile_type.HighRAM_HighVRAM, IDS, True),
        (mmgp.profile_type.HighRAM_LowVRAM, IDS, False),
        (mmgp.profile_type.LowRAM_HighVRAM, ["transformer"], True),
        (4, ["transformer"], False),
        (5, [], False),
        (None, [], True),
    ],
)
def test_profiles(profile, pinned, is_whole):
    models = parse(profile)
    assert [name for name in IDS if models[name].pinned] == pinned
    assert {each.budget for each in models.values()} == {Size() if is_whole else None}
    assert not any(each.quantized for each in models.values())


@pytest.mark.parametrize(
    ("given", "size"),
    [(100, Size(100 * MIB)), ("100", Size(100 * MIB)), (0.5, Size(MIB // 2)), ("2 gb", Size(2 * GIB)), (0, Size())],
)
def test_a_bare_budget_counts_megabytes(given, size):
    assert parse(budgets=given)["vae"].budget == size


def test_budgets_by_model():
    models = parse(budgets={"vae": "70%", "*": 3})
    assert [models[name].budget for name in IDS] == [Size(3 * MIB), Size(3 * MIB), Size(share=0.7)]


def test_the_preload_is_on_with_our_allocator_and_no_budget():
    assert [each.preloads for each in parse(budgets={"vae": 1}).values()] == [True, True, False]
    assert parse(budgets=1, autoPreload=True)["vae"].preloads
    assert not parse(autoPreload=False)["vae"].preloads
    assert not parse(can_preload=False)["vae"].preloads


def test_what_applications_of_the_older_package_pass():
    assert parse(loras=[], compile="") == parse(loras=["transformer"]) == parse()
    assert options.parse(IDS, 5, {"perc_reserved_mem_max": 0}, True) == options.parse(IDS, 5, {}, True)
    with pytest.warns(RuntimeWarning, match="no model 'unet'"):
        assert parse(budgets={"unet": 1, "vae": 2}) == parse(budgets={"vae": 2})


@pytest.mark.parametrize(
    "line",
    [
        "mmgp.offload.shared_state",
        "mmgp.offload.get_cache",
        "mmgp.offload.split_linear_modules",
        "from mmgp import safetensors2",
        "import mmgp.quant_router",
    ],
)
def test_what_only_the_older_package_has_points_to_the_page(line):
    with pytest.raises((AttributeError, ImportError), match=r"docs/migrating\.md"):
        exec(line)
    assert re.split("[ .]", line)[-1] in (Path(__file__).parents[2] / "docs/migrating.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"budget": 1}, "no option budget. Did you mean budgets?"),
        ({"budgets": "lots"}, "'lots' is not a size"),
        ({"budgets": -1}, "-1 is not a size"),
        ({"budgets": True}, "True is not a size"),
        ({"budgets": float("nan")}, "nan is not a size"),
        ({"budgets": "120%"}, "120%"),
        ({"workingVRAM": {"unet": 1}}, "no model 'unet'"),
        ({"workingVRAM": {"transformer": []}}, "workingVRAM['transformer']"),
        ({"pinnedMemory": ["clip"]}, "no model 'clip'"),
        ({"pinnedMemory": 3}, "pinnedMemory"),
        ({"coTenantsMap": {"transformer": ["clip"]}}, "no model 'clip'"),
        ({"coTenantsMap": ["transformer"]}, "coTenantsMap"),
        ({"extraModelsToQuantize": "clip"}, "no model 'clip'"),
        ({"quantizeTransformer": True, "quantizationType": "qint4"}, "qint4"),
        ({"convertWeightsFloatTo": torch.int8}, "convertWeightsFloatTo"),
        ({"prefetchWindow": -1}, "prefetchWindow"),
        ({"asyncTransfers": "no"}, "asyncTransfers"),
        ({"vram_safety_coefficient": 80}, "vram_safety_coefficient"),
        ({"perc_reserved_mem_max": "50%"}, "perc_reserved_mem_max"),
        ({"verboseLevel": "loud"}, "verboseLevel"),
        ({"profile_no": 6}, "no profile 6"),
        ({"autoPreload": True}, "mmgp.install()"),
        ({"loras": ["clip"]}, "loras: there is no model 'clip'"),
        ({"compile": "clip"}, "compile: there is no model 'clip'"),
    ],
)
def test_a_bad_option_is_named_and_changes_nothing(given, named):
    if "quantizationType" in given:
        pytest.importorskip("optimum.quanto")
    model = Tower(1)
    addresses = [each.data_ptr() for each in model.parameters()]
    with pytest.raises(ValueError, match=re.escape(named)):
        mmgp.offload.profile(model, **{"convertWeightsFloatTo": torch.float16, **given})
    assert [each.data_ptr() for each in model.parameters()] == addresses
    assert "forward" not in vars(model)


class Exotic(nn.Parameter):
    pass


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: Exotic(torch.ones(2)), "is a Exotic"),
        (lambda: nn.Parameter(torch.eye(2).to_sparse()), "is not an ordinary dense tensor (torch.sparse_coo)"),
        (lambda: nn.Parameter(torch.ones(2, device="meta")), "is on the meta device"),
    ],
)
def test_a_tensor_that_cannot_move_is_refused_by_name(make, named):
    model = Tower(2)
    model.blocks[1].odd = make()
    with pytest.raises((TypeError, ValueError), match=re.escape(f"vae.blocks.1.odd {named}")):
        mmgp.offload.all({"vae": model})
    assert type(model.blocks[0].first.weight) is nn.Parameter


def test_what_is_no_model_is_refused():
    with pytest.raises(TypeError, match="not a list"):
        mmgp.offload.all([Tower(1)])
    with pytest.raises(ValueError, match="holds no model"):
        mmgp.offload.all({"tokenizer": object()})
    model = Tower(1)
    model._offload_hooks = ["sample"]
    with pytest.raises(ValueError, match="'sample'"):
        mmgp.offload.all(model)


@in_child("any", CUDA_VISIBLE_DEVICES="")
def test_it_needs_a_gpu():
    with pytest.raises(mmgp.errors.UnavailableError, match="NVIDIA GPU"):
        mmgp.offload.all(Tower(1))


def test_importing_it_imports_no_torch():
    result = python("-c", "import sys; from mmgp import offload, profile_type; print('torch' in sys.modules)")
    assert result.stdout == "False\n", result.stderr
