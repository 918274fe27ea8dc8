"""Unchanged jobs under `mmgp run --spill`, in far less VRAM than they need, give the same results as with room."""

import importlib.util
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from isolation import environment_for, python

JOBS = Path(__file__).with_name("jobs.py")
LIMITS_MIB = {
    "fused": 1200,
    "foreach_with_checkpointing": 1200,
    "qlora": 500,
    "compiled": 600,
    "saved_and_loaded": 300,
    "distributed": 1500,
    "offloaded": 400,
}


@pytest.mark.gpu
@pytest.mark.parametrize("job", LIMITS_MIB)
def test_a_job_gives_the_same_results(job, tmp_path):
    if job == "qlora" and not importlib.util.find_spec("bitsandbytes"):
        pytest.skip("bitsandbytes is not installed")
    limit = LIMITS_MIB[job]

    def run(options):
        result = python(*options, JOBS, job, tmp_path / str(len(options)), env=environment_for("gpu"))
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout.splitlines()[-1])

    with ThreadPoolExecutor() as threads:
        expected, found = threads.map(run, [[], ["-m", "mmgp", "run", "--spill", "--vram-limit", f"{limit}MiB"]])
    print({name: figure >> 20 for name, figure in found["stats"].items() if figure >> 20}, found["sites"])
    assert found["results"] == expected["results"]
    assert found["stats"]["peak_allocated"] > 1.5 * (limit << 20) >= 1.5 * found["stats"]["peak_reserved"]
    assert found["stats"]["moved_in"] > limit << 20
    assert job in ("distributed", "offloaded") or found["sites"] == []
