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
    assert (lines[0], lines[-1]) == ("mmgp-trace 4", "end")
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


def record(path, job, **variables):
    (script := path.with_name("job.py")).write_text(job)
    return python("-m", "mmgp", "run", "--record", path, script, env=environment_for("simulated", **variables))


@pytest.mark.parametrize("name", ["job.trace", "job.trace.gz"])
def test_a_job_that_is_killed_leaves_a_readable_trace_that_says_so(tmp_path, name):
    path = tmp_path / name
    wait = f"while not read_trace(Path({str(path)!r})).peak_live == {70 * MIB}: time.sleep(0.05)"
    record(path, f"{JOB}from pathlib import Path\nfrom mmgp.replay import read_trace\n{wait}\nos.kill(os.getpid(), 9)")
    answer = replay(path)
    assert (answer["peak_live"], answer["fits"], answer["ends_early"]) == (70 * MIB, None, True)


def test_a_disk_that_fills_up_at_the_end_of_a_line_leaves_a_trace_that_says_so(tmp_path):
    path = tmp_path / "job.trace"
    result = record(
        path,
        f"""
import os, resource, time
from tensors import empty
kept = [empty(100)]
while b"\\na " not in (written := open({str(path)!r}, "rb").read()): time.sleep(0.05)
resource.setrlimit(resource.RLIMIT_FSIZE, (len(written), len(written)))
kept += [empty(100) for _ in range(3)]
""",
    )
    assert (result.returncode, "ends early" in result.stderr, path.read_bytes()[-1:]) == (0, True, b"\n")
    answer = replay(path, "--vram", "128MiB")
    assert (answer["peak_live"], answer["fits"], answer["ends_early"]) == (100 * MIB, None, True)


def test_a_disk_with_no_room_for_the_header_leaves_no_empty_trace(tmp_path):
    job = "import resource, tensors\nresource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\ntensors.empty(1)"
    result = record(path := tmp_path / "job.trace", job)
    assert (result.returncode, "cannot record" in result.stderr, path.exists()) == (0, True, False)


@pytest.mark.parametrize("binding", ["backend", "plugin"])
def test_the_request_that_a_recorded_job_died_of_is_counted(tmp_path, binding):
    job = """
import torch
from tensors import empty
try:
    empty(90_000)
except torch.OutOfMemoryError:
    pass
kept = empty(50)
try:
    empty(80_000)
finally:
    del kept
"""
    path = tmp_path / "job.trace"
    assert "OutOfMemoryError" in record(path, job, MMGP_BINDING=binding).stderr
    answer = replay(path, "--vram", "1GiB")
    assert (answer["fits"], answer["failed_bytes"], answer["peak_live"]) == (False, 80_000 * MIB, 80_050 * MIB)
    assert (answer["ends_early"], answer["caught_ooms"], "got no further" in answer["note"]) == (False, 1, True)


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
        (lambda: "mmgp-trace 5\n", "up to version 4"),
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


@in_child()
def test_a_snapshot_that_is_taken_after_an_error_counts_the_request():
    mmgp.allocator.install()
    torch.cuda.memory._record_memory_history()
    kept = empty(10)
    with pytest.raises(torch.OutOfMemoryError):
        empty(1 << 20)
    with tempfile.NamedTemporaryFile() as file:
        torch.cuda.memory._dump_snapshot(file.name)
        trace = read_trace(Path(file.name))
    assert trace.peak_live == kept.nbytes + (1 << 20) * MIB
    assert (simulate(trace, 72 * MIB).fits, simulate(trace).fits) == (False, None)
