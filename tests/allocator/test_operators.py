"""PyTorch's own operator database, under its default allocator, under mmgp, and under paging's checking mode."""

import importlib.util
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from isolation import ROOT, environment_for, python

SHARES = 4


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("expecttest"), reason="the database needs expecttest")
@pytest.mark.parametrize("share", range(SHARES))
def test_each_sample_gives_the_same_bits(share):
    env = environment_for("gpu", CUBLAS_WORKSPACE_CONFIG=":4096:8", PYTHONHASHSEED=0)  # Some samples come from sets.

    def run(backend):
        result = python(ROOT / "tests/support/operators.py", backend, share, SHARES, env=env)
        assert result.returncode == 0, result.stderr
        report = json.loads(result.stdout.splitlines()[-1])
        assert report["backend"] == backend
        return {
            (name, index): each for name, digests in report["results"].items() for index, each in enumerate(digests)
        }

    with ThreadPoolExecutor() as threads:
        expected, again, *ours = threads.map(run, ["native", "native", "mmgp", "paging"])
    unsteady = [key for key in expected if expected[key] != again[key]]
    raising = [key for key, result in expected.items() if result.endswith(("Error", "Exception"))]
    print(f"{len({name for name, _ in expected})} operators, {len(expected)} samples, {len(raising)} of which raise")
    print(f"The default does not repeat itself on {len(unsteady)}: {sorted({name for name, _ in unsteady})}")
    assert len(unsteady) + len(raising) < len(expected) / 50
    for found in ours:
        assert found.keys() == expected.keys()
        assert [key for key in expected if found[key] != expected[key] and key not in unsteady] == []
