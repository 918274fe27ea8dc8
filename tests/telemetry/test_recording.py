import gzip
import json
import os
import pickle
import tempfile
from pathlib import Path

import pytest
import torch

import mmgp
from isolation import MACHINES, environment_for, in_child, python
from mmgp.replay import TraceError, read_trace, simulate
from mmgp.sizes import MIB
from tensors import empty

JOB = """
import os, time, torch
from tensors import empty
first = empty(40)
first.record_stream(torch.cuda.Stream())
with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
    empty(30)
del first
second = empty(50)
del pool
"""


def replay(path, *options):
    return json.loads(python("-m", "mmgp", "replay", "--json", *options, path).stdout)


@pytest.mark.parametrize("machine", MACHINES)
def test_a_recorded_job_replays_with_its_streams_and_pools(tmp_path, machine):
    (tmp_path / "job.py").write_text(JOB + "print(torch.cuda.max_memory_reserved())")
    env = environment_for(machine, RANK=1, WORLD_SIZE=2)
    result = python("-m", "mmgp", "run", "--record", tmp_path / "job.trace.gz", tmp_path / "job.py", env=env)
    lines = gzip.decompress((path := tmp_path / "job.rank1.trace.gz").read_bytes()).decode().splitlines()
    assert lines[0] == "mmgp-trace 3"
    assert [line[0] for line in lines[1:] if line[0] not in "ouxet"][:9] == list("sasraffap")
    outcome = replay(path)
    assert (outcome["peak_live"], outcome["peak_reserved"]) == (70 * MIB, int(result.stdout))


@pytest.mark.parametrize("options", [[], ["--no-uses"]])
def test_a_recording_has_uses_unless_they_are_declined(tmp_path, options):
    (script := tmp_path / "job.py").write_text(
        "import torch, tensors\n"
        "kept = [tensors.filled(8, seed) for seed in range(12)]\n"
        "copies = [each.clone() for each in kept]\n"
        "torch.cuda.synchronize()  # An operator's time is known only once the GPU has run it.\n"
    )
    env = environment_for("simulated")
    python("-m", "mmgp", "run", "--record", path := tmp_path / "job.trace", *options, script, env=env)
    assert replay(path)["fits"]
    result = python("-m", "mmgp", "replay", "--json", "--spill", "--vram", "50%", path)
    if options:
        assert (result.returncode, "does not say when tensors are used" in result.stderr) == (2, True)
    else:
        assert json.loads(result.stdout)["moved_in"] > 0


def test_a_job_that_is_killed_leaves_a_readable_trace(tmp_path):
    path = tmp_path / "job.trace"
    (tmp_path / "job.py").write_text(
        JOB + f"while b'p' not in open({str(path)!r}, 'rb').read()[12:]: time.sleep(0.05)\nos.kill(os.getpid(), 9)"
    )
    python("-m", "mmgp", "run", "--record", path, tmp_path / "job.py", env=environment_for("simulated"))
    assert replay(path)["peak_live"] == 70 * MIB


def test_a_record_that_cannot_be_written_stops_nothing_midway(tmp_path):
    (script := tmp_path / "job.py").write_text("print('ran')")
    for target, named in ((tmp_path / "no" / "job.trace", "job.trace"), (script, "would overwrite")):
        result = python("-m", "mmgp", "run", "--record", target, script, env=environment_for("simulated"))
        assert (result.returncode, result.stdout, named in result.stderr) == (2, "", True)


def trace_of(tmp_path, content):
    (tmp_path / "trace").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_trace(tmp_path / "trace")


def test_a_pool_keeps_its_memory_until_it_is_released(tmp_path):
    steps = f"mmgp-trace 2\na 1 {40 * MIB} 0 7\nf 1\n{{}}a 2 {40 * MIB} 0\n"
    assert not simulate(trace_of(tmp_path, steps.format("")), 50 * MIB).fits
    assert simulate(trace_of(tmp_path, steps.format("p 7\n")), 50 * MIB).fits


def test_each_gpu_is_played_alone(tmp_path):
    trace = trace_of(tmp_path, f"mmgp-trace 2\ns 1 3\na 1 {40 * MIB} 0\na 2 {60 * MIB} 1\nr 2 0\nf 2\n")
    assert (trace.peak_live, simulate(trace, 64 * MIB).peak_reserved) == (60 * MIB, 60 * MIB)
    assert simulate(trace, 50 * MIB).failed_line == 4


class Intruder:
    def __reduce__(self):
        return os.mkdir, (os.environ["MMGP_RUNTIME_DIR"] + "/ran",)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: "mmgp-trace 4\n", "up to version 3"),
        (lambda: "mmgp-trace 2\nr 1 0\n", "line 2: allocation 1 is not live"),
        (lambda: "mmgp-trace 2\ncut\n", "could not keep up"),
        (lambda: pickle.dumps({"segments": [], "device_traces": [[Intruder()]]}), "Nothing was run"),
        (lambda: pickle.dumps({"segments": [], "device_traces": [[]]}), "no history"),
        (lambda: pickle.dumps({"segments": []})[:-3], "cut short"),
        (lambda: pickle.dumps([1]), "no memory snapshot"),
    ],
)
def test_bad_input_is_named(tmp_path, runtime_folder, make, named):
    with pytest.raises(TraceError, match=named):
        trace_of(tmp_path, make())
    assert os.listdir(runtime_folder) == []


@in_child()
@pytest.mark.parametrize("is_ours", [False, True])
def test_a_snapshot_of_pytorchs_replays_with_what_came_before_its_history(is_ours):
    if is_ours:
        mmgp.allocator.install()
    kept, freed = empty(10), empty(20)
    torch.cuda.memory._record_memory_history()
    empty(40)
    del freed
    empty(50)
    with tempfile.NamedTemporaryFile() as file:
        torch.cuda.memory._dump_snapshot(file.name)
        trace = read_trace(Path(file.name))
    assert trace.peak_live == kept.nbytes + 60 * MIB
    assert simulate(trace, 72 * MIB).fits
