"""Snapshots and the memory history, on the simulated GPU and on a real one."""

import pickle
import time

import pytest
import torch
from torch.cuda import _memory_viz

import mmgp
from isolation import in_child
from tensors import MIB, empty, from_torch


def actions(snapshot):
    return [entry["action"] for entry in snapshot["device_traces"][0]]


@in_child()
def test_a_snapshot_accounts_for_every_byte_once():
    mmgp.install()
    blocks = [empty(size) for size in (16, 0.25, 16, 0.5, 16, 3.5)]
    del blocks[0:5:4]
    blocks.append(empty(32))
    waiting = empty(5)
    waiting.record_stream(torch.cuda.Stream())
    del waiting
    assert mmgp.allocator.stats()["views"] > 0

    segments, stats = torch.cuda.memory_snapshot(), torch.cuda.memory_stats()
    for field, key in [("total_size", "reserved"), ("allocated_size", "allocated"), ("active_size", "active")]:
        assert sum(segment[field] for segment in segments) == stats[f"{key}_bytes.all.current"]
    listed = [block for segment in segments for block in segment["blocks"]]
    live = {block["address"]: block["requested_size"] for block in listed if block["state"] == "active_allocated"}
    assert live == {block.data_ptr(): block.numel() for block in blocks}
    assert [block["size"] for block in listed if block["state"] == "active_pending_free"] == [5 * MIB]


@in_child()
def test_the_history_has_python_stacks_and_renders():
    mmgp.install(vram_limit="64MiB")
    torch.cuda.memory._record_memory_history(stacks="python")

    def make_weights():
        return empty(16)

    kept = make_weights()
    empty(8)
    torch.cuda.empty_cache()
    with pytest.raises(torch.OutOfMemoryError):
        empty(100)
    snapshot = pickle.loads(pickle.dumps(torch.cuda.memory._snapshot()))
    assert actions(snapshot) == [
        *["segment_map", "alloc"] * 2,
        *["free_requested", "free_completed", "segment_unmap", "oom"],
    ]
    entry = snapshot["device_traces"][0][1]
    assert (entry["addr"], entry["size"]) == (kept.data_ptr(), kept.numel())
    assert abs(entry["time_us"] / 1e6 - time.time()) < 600
    (block,) = snapshot["segments"][0]["blocks"]
    for frames in (entry["frames"], block["frames"]):
        assert "make_weights" in [frame["name"] for frame in frames]
    assert "16.0MiB" in _memory_viz.segsum(snapshot)
    assert "16.0MiB" in _memory_viz.trace(snapshot)
    assert "<html" in _memory_viz.trace_plot(snapshot)


@from_torch(2, 11)
@in_child()
def test_the_history_skips_what_it_is_told_to_and_has_metadata():
    mmgp.install()
    empty(1)
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=3, skip_actions=["free_requested"])
    torch.cuda.memory._set_memory_metadata("decode")
    for _ in range(10):
        empty(1)
    snapshot = torch.cuda.memory._snapshot()
    assert actions(snapshot) == ["free_completed", "alloc", "free_completed"]
    assert snapshot["device_traces"][0][0]["user_metadata"] == "decode"


@in_child()
def test_the_history_is_bounded_and_stops():
    mmgp.install()
    empty(1)
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=3)
    for _ in range(10):
        empty(1)
    assert actions(torch.cuda.memory._snapshot()) == ["alloc", "free_requested", "free_completed"]
    assert actions(torch.cuda.memory._snapshot()) == ["free_requested", "free_completed", "snapshot"]
    torch.cuda.memory._record_memory_history(enabled=None)
    empty(1)
    assert actions(torch.cuda.memory._snapshot()) == []
