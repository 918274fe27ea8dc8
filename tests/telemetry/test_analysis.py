"""Moments over time, leaks and advice, on made-up moments."""

import bisect
import math
import random

import pytest

from mmgp._analysis import advice, leaks
from mmgp._analysis.archive import Archive
from mmgp._analysis.breakdown import break_down
from mmgp._analysis.moments import Failure, Group, Moment, Origin, Situation, compress, pack_groups
from mmgp.protocol.history import History
from mmgp.sizes import GIB, MIB

WEEK = 7 * 86_400


def group(origin, nbytes, age=0.0, count=1):
    return Group(origin, count, int(nbytes), int(nbytes / count), 0, age, 0)


def moment(t, *groups, unrecorded=0):
    return Moment(t, t, sum(each.bytes for each in groups) + unrecorded, "", compress(pack_groups(groups)))


def test_a_week_of_moments_is_bounded_and_keeps_each_peak_that_stands_out():
    archive, chance, noise = Archive(8 * MIB), random.Random(0), bytes(20_000)
    peaks = {3000: 40 * GIB, 3600: 25 * GIB, 200_010: 18 * GIB, 500_010: 17 * GIB}
    for t in range(0, WEEK, 30):
        archive.add(Moment(t, t, peaks.get(t, int(chance.uniform(10, 10.5) * GIB)), "", noise))
    assert 100 < len(archive.moments) <= 8 * MIB / len(noise)
    assert {t: archive.highest(t - 100, t + 100).total for t in peaks} == peaks
    assert [each.t for each in archive.moments[-5:]] == list(range(WEEK - 150, WEEK, 30))
    assert all(archive.highest(day * 86_400, (day + 1) * 86_400) for day in range(7))


def test_a_moment_lasts_until_the_next_and_a_second_reading_replaces_it():
    archive = Archive(MIB)
    archive.add(moment(1, group(3, 100)))
    archive.extend(9)
    archive.add(moment(1.01, group(4, 100)))
    archive.add(moment(10, group(5, 50)))
    assert [each.origins() for each in archive.moments] == [{4}, {5}]
    assert (archive.highest(5, 6).total, archive.highest(9.5, 11).total, archive.at(0)) == (100, 50, None)


@pytest.mark.parametrize("damaged", [b"nonsense", compress(b"." * 47), compress(b"." * 48)[:-2]])
def test_a_damaged_moment_is_a_value_error(damaged):
    with pytest.raises(ValueError, match="a moment is"):
        Moment(0, 0, 0, "", damaged).groups()


def test_merged_samples_never_add_up_to_more_than_one_did():
    history = History(20)
    for tick in range(600):
        live, reserved = [(0, 0), (800, 800), (0, 800), (100, 100)][tick % 4]
        tensors, cache = [(800, 0), (0, 800), (0, 0)][tick % 3]
        ram = {"ram.tensors": tensors, "ram.cache": cache, "ram.rest": 600, "ram.resident": 600 + tensors + cache}
        gpu = {
            "gpu0.live": live,
            "gpu0.reserved": reserved,
            "gpu0.others": 0 if reserved else 300,
            "gpu0.peak": 900 * (tick == 7),
        }
        history.add({"t": tick / 2, **ram, **gpu})
    shown = history.between(0, 300, 10)
    assert max(each["ram.tensors"] + each["ram.cache"] + each["ram.rest"] for each in shown) == 1400
    assert max(each["gpu0.reserved"] + each["gpu0.others"] for each in shown) == 800
    assert (shown[-1], max(each["gpu0.peak"] for each in shown)) == (history.samples[-1], 900)
    assert "since" not in shown[-1]


def test_sums_are_exact_however_many_origins_there_are():
    origins = {n: Origin("llm", f"layers.{n // 9}.part{n % 9}", role="weights") for n in range(9000)}
    origins[9000] = Origin(line="job.py:1 in main", tags=("batch",))
    sums = break_down([group(n, MIB + n) for n in origins], origins, total := sum(MIB + n for n in origins) + 512)
    llm, outside = sums["models"]
    assert (llm["bytes"], len(llm["modules"]), len(sums["holders"])) == (sum(MIB + n for n in range(9000)), 9, 10)
    assert llm["modules"][0] == {"name": "layers.*.part8", "bytes": sum(MIB + n for n in range(8, 9000, 9))}
    assert (outside["modules"], sum(sums["roles"].values())) == ([{"name": "batch", "bytes": MIB + 9000}], total)


def leaks_in(level_at, seconds, has_old_ones=True):
    origins, chance = {1: Origin(line="suspect"), 2: Origin(line="noise")}, random.Random(seconds)
    moments = [
        moment(t, group(1, level_at(t), t * has_old_ones), group(2, chance.uniform(1, 9) * GIB))
        for t in (tick / 2 for tick in range(2 * seconds))
    ]
    found = leaks.LeakFinder().find(moments, origins, seconds)
    return {each["line"]: each["bytes_a_second"] for each in found}


@pytest.mark.parametrize("seconds", [12, 70, 700, 5000])
@pytest.mark.parametrize("has_old_ones", [True, False])
def test_a_leak_has_its_rate_beside_tensors_that_come_and_go(seconds, has_old_ones):
    assert leaks_in(lambda t: 512 * int(2 * t), seconds, has_old_ones) == {"suspect": pytest.approx(1024, rel=0.01)}


def test_a_leak_that_has_only_just_begun_is_found():
    assert leaks_in(lambda t: GIB + max(t - 900, 0) * MIB, 1000) == {"suspect": pytest.approx(MIB, rel=0.01)}


@pytest.mark.parametrize(
    "level_at",
    [lambda t: GIB, lambda t: min(t, 200) * MIB, lambda t: (t % 50) * MIB, lambda t: (2 + math.sin(t)) * GIB],
    ids=["steady", "grew and stopped", "a cache that is emptied", "swinging"],
)
def test_what_does_not_keep_growing_is_no_leak(level_at):
    assert [leaks_in(level_at, seconds) for seconds in range(400, 1000, 37)] == [{}] * 17


def leaks_of_kept_tensors(births, seconds, role="other"):
    """Each birth is the time of a tensor that is never freed."""
    moments = []
    for t in range(0, seconds, max(seconds // 2000, 1)):
        ages = [t - birth for birth in births[: bisect.bisect(births, t)]] or [0]
        moments.append(moment(t, Group(1, len(ages), len(ages) * MIB, MIB, 0, ages[0], ages[-1])))
    return bool(leaks.LeakFinder().find(moments, {1: Origin(role=role)}, seconds))


def test_growth_in_steps_is_a_leak_but_loading_and_growth_that_has_stopped_are_not():
    assert leaks_of_kept_tensors(range(0, 3000, 600), 3000)
    assert leaks_of_kept_tensors(range(7200, 9600, 300), 9600)
    assert leaks_of_kept_tensors(range(0, 3000, 300), 3000, "weights")
    assert not leaks_of_kept_tensors(range(30), 30, "weights")
    assert not leaks_of_kept_tensors(range(0, 13_200, 20), 14_400)


def failure(capacity, *, begun=20, roles=(), request="activations", stack=(), most_saved=0, **facts):
    """Makes a model of 20 blocks and 2 GiB, with 200 MiB of activations in each block that has begun."""
    origins, groups = {0: Origin("net", "layers.0", role=request)}, []

    def add(role, module, nbytes):
        origins[number := len(origins)] = Origin("net", module, role=role, stack=stack)
        groups.append(group(number, nbytes, count=8))

    for block in range(20):
        add("weights", f"layers.{block}.mlp", 2 * GIB / 20)
        if block < begun:
            add("activations", f"layers.{block}.mlp", 200 * MIB)
    for role, nbytes in roles:
        add(role, "", nbytes)
    situation = Situation(int(capacity), int(capacity), **facts)
    return advice.at_a_failure(
        Failure(0, moment(0, *groups)._replace(most_saved=most_saved), 100 * MIB, 0, situation), origins
    )


ADAM = {"trainable": 2 * GIB, "adam_parameters": GIB // 2, "adam_state": 4 * GIB}
TRAINED = {**ADAM, "roles": [("optimizer", 4 * GIB)]}


@pytest.mark.parametrize(
    ("capacity", "options", "code"),
    [
        (4 * GIB, {"begun": 10}, "inference_mode"),
        (10 * GIB, TRAINED, "torch.utils.checkpoint"),
        (
            10 * GIB,
            {**TRAINED, "stack": ("transformers/models/llama/modeling_llama.py:1 in forward",)},
            "gradient_checkpointing_enable",
        ),
        (10 * GIB, {**TRAINED, "stack": ("torch/utils/checkpoint.py:1 in checkpoint",)}, "batch_size"),
        (
            9 * GIB,
            {
                **ADAM,
                "begun": 0,
                "adam_temporaries": 2 * GIB,
                "request": "optimizer_step",
                "roles": [("gradients", 2 * GIB), ("optimizer", 4 * GIB), ("optimizer_step", GIB)],
            },
            '"fused"',
        ),
        (
            6 * GIB,
            {**ADAM, "begun": 0, "request": "optimizer", "roles": [("gradients", 2 * GIB), ("optimizer", 2 * GIB)]},
            "AdamW8bit",
        ),
        (2 * GIB, {"begun": 0, "request": "weights"}, "mmgp.offload"),
        # Checkpointing would get this job through its forward pass, but its optimizer's state would not fit.
        (4 * GIB, {**ADAM, "begun": 10}, "spill=True"),
    ],
)
def test_the_advice_is_the_first_step_that_makes_the_whole_job_fit(capacity, options, code):
    found = failure(capacity, **options)
    assert (code in found["code"], found["fits"]) == (True, True), found


def test_advice_says_so_if_no_step_is_enough():
    found = failure(2.5 * GIB, begun=2, spills=True, **ADAM)
    assert (found["fits"], "not be enough" in found["text"]) == (False, True)


def test_a_fused_optimizer_is_not_advised_if_the_next_forward_pass_would_fail():
    roles = [("gradients", 2 * GIB), ("optimizer", 4 * GIB), ("optimizer_step", GIB)]
    options = {**ADAM, "begun": 0, "adam_temporaries": 2 * GIB, "request": "optimizer_step", "roles": roles}
    assert "fused" in failure(9 * GIB, most_saved=2 * GIB, **options)["code"]
    assert "fused" not in failure(9 * GIB, most_saved=5 * GIB, **options)["code"]


@pytest.mark.parametrize("role", ["activations", "other"])
def test_tensors_of_many_passes_are_named_instead_of_checkpointed(role):
    origins = {n: Origin("net", f"layers.{n}", line="net.py:7 in forward", role=role) for n in range(8)}
    held = moment(60, *(Group(n, 50, 500 * MIB, 10 * MIB, 0, 50, 0.1) for n in origins))
    failed = Failure(0, held, 200 * MIB, 0, situation := Situation(4 * GIB, 4 * GIB, trainable=MIB))
    found = advice.at_a_failure(failed, origins)
    assert ("net.py:7" in found["text"], "detach" in found["code"], found["fits"]) == (True, True, True)
    assert ("If they are results" in found["text"]) == (role == "other")
    assert advice.at_a_peak(held, origins, situation, [failed]) == found


def test_tensors_of_many_sizes_from_one_line_are_no_pile():
    held = moment(60, Group(0, 146, 3 * GIB, 500 * MIB, 0, 50, 48))
    failed = Failure(0, held, 2 * GIB, 0, Situation(4 * GIB, 4 * GIB))
    found = advice.at_a_failure(failed, {0: Origin(line="load.py:7 in read", role="other")})
    assert found["code"] == "mmgp.install(spill=True)"


def test_checkpointing_is_not_advised_if_the_logits_would_not_fit():
    assert "checkpoint" in failure(10 * GIB, **TRAINED)["code"]
    # An earlier step's backward pass has left cuBLAS's workspace.
    options = {**TRAINED, "roles": [*TRAINED["roles"], ("backward", 32 * MIB)], "most_saved": 4000 * MIB}
    assert "checkpoint" not in failure(10 * GIB, logits_ratio=60, **options)["code"]
