import gc
import json
import math
import tempfile

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import mmgp
from isolation import in_child
from mmgp.allocator import events, ram_debug
from mmgp.protocol.history import History
from mmgp.sizes import GIB, MIB


def unpin(t, owner):
    return {"t": t, "kind": "unpin", "text": "", "owner": owner, "blocks": 2, "size": GIB // 2, "ram_private": GIB}


def test_json_has_seconds_and_gib_and_takes_any_value():
    odd = {"t": 12.0, "kind": "mark", "text": "\udc80", "thing": object(), "ratio": math.nan}
    rows = events.as_json([unpin(11.5, "vae"), odd], 10)
    assert rows[0] == {
        "time_s": 1.5,
        "kind": "unpin",
        "text": "",
        "owner": "vae",
        "blocks": 2,
        "gb": 0.5,
        "ram_private_gb": 1,
    }
    assert json.loads(json.dumps(rows[1], allow_nan=False)) == {
        "time_s": 2,
        "kind": "mark",
        "text": "?",
        "thing": "<object>",
        "ratio": "nan",
    }


def test_the_table_merges_unpins_counts_the_rest_and_keeps_text_inert():
    mark = {"t": 0, "kind": "mark", "text": "a|b\n<i>[x](http://y) to_q _z_"}
    rows = events.as_json([mark, unpin(1, "vae"), unpin(2, "vae"), unpin(3, "clip"), unpin(4, "vae")], 0)
    lines = events.timeline_json(rows, top=2).splitlines()
    assert r"| a\|b \<i\>\[x\](http\://y) to_q \_z\_ |" in lines[2]
    assert lines[3].startswith("| 1.000 | unpin | vae: 4 blocks, 1.00 GiB | 1.00 GiB |")
    assert lines[4:] == ["", "2 more rows are left out."]
    assert len(events.timeline_json(rows).splitlines()) == 6


@in_child("any")
def test_dropped_events_are_counted_and_a_failing_feed_harms_nobody():
    events.start()
    events.add_feed(lambda: 1 / 0)
    for _ in range(events.CAPACITY + 4):
        events.record("mark", "")
    assert (events.dropped(), events.cursor()) == (5, events.CAPACITY + 5)


def test_a_week_of_history_is_small_and_loses_no_peak():
    history = History(200)
    for second in range(0, 7 * 86_400, 5):
        history.add({"t": second, "live": 99 if second == 1000 else 1})
    assert len(history.samples) < 3000
    assert [each["t"] for each in history.samples[-3:]] == [604_785, 604_790, 604_795]
    shown = history.between(0, 604_800, 50)
    assert len(shown) < 110
    assert [each.get("since", 0) <= 1000 <= each["t"] < 20_000 for each in shown if each["live"] == 99] == [True]


@in_child()
def test_pinned_ram_is_registered_and_its_events_are_batched():
    events.start()
    blocks = [mmgp.pinned.empty(MIB, torch.uint8, owner=owner) for owner in ("a", "a", "ring")]
    assert events.pinned_by_owner() == {"a": [2, 2 * MIB], "ring": [1, MIB]}
    assert events.pinned_by_owner(["ring"]) == {"ring": [1, MIB]}
    entry = events.registrations[blocks[2].data_ptr()]
    assert {**entry, "t": 0} == {"size": MIB, "cls": "pinned_ring", "owner": "ring", "pool": False, "t": 0}
    with pytest.raises(TypeError):
        entry["size"] = 0
    while blocks:
        del blocks[0]
    told = [(each["kind"], each["owner"], each["blocks"]) for each in events.events]
    assert told == [("pin", "a", 2), ("pin", "ring", 1), ("unpin", "a", 2), ("unpin", "ring", 1)]
    assert not events.registrations


@in_child()
def test_offload_names_its_files_phases_and_the_models_that_outlive_a_release():
    mmgp.install()
    models = {name: nn.Sequential(nn.Linear(1024, 1024)) for name in ("kept", "dropped")}
    with tempfile.TemporaryDirectory() as folder:
        save_file(models["kept"].state_dict(), f"{folder}/kept.safetensors")
        mmgp.offload.load_model_data(models["kept"], f"{folder}/kept.safetensors")
        assert (
            events.sources(models["kept"][0]) == events.sources(nn.Sequential(models["kept"])) == ["kept.safetensors"]
        )
        manager = mmgp.offload.profile(models, 1)
        assert dict(events.owner_files) == {"kept": ("kept.safetensors",), "dropped": ()}
        assert events.pooled_by_owner() == {"kept": 1, "dropped": 1}
        manager.gpu_load("kept"), manager.gpu_load("dropped")
        assert [each["name"] for each in mmgp.allocator.debug.report(f"{folder}/v.json")["phases"]] == [
            "kept",
            "dropped",
        ]
        manager.release()
        del models["dropped"]
        alive = ram_debug.report(f"{folder}/r.json")["alive_after_release"]
    assert [(each["id"], each["class"], each["files"]) for each in alive] == [
        ("kept", "Sequential", ["kept.safetensors"])
    ]
    gc.collect()
    released = events.releases[-1]["models"]
    assert (released["dropped"]["ref"](), released["kept"]["pinned"]) == (None, 4 * MIB + 4096)
    assert (events.events[-1]["kind"], events.events[-1]["pinned"]) == ("released", 0)
