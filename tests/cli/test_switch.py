"""MMGP_INSTALL, and `mmgp run` with launchers. tests/install/test_distributions.py shows that each install has it."""

import os
import sys

import pytest

from isolation import ROOT, environment_for, python
from mmgp.replay import read_trace
from mmgp.sizes import MIB

REPORT = ROOT / "tests/support/ranks/report.py"
TORCHRUN = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", REPORT]


def switched(code, machine="simulated", **variables):
    """Runs it after mmgp.pth, as Python's start does."""
    start = f"import site; site.addpackage({str(ROOT / 'python')!r}, 'mmgp.pth', set())\n"
    return python("-c", start + code, env=environment_for(machine, **{"MMGP_INSTALL": 1, **variables}))


def run(*arguments, **variables):
    return python(
        "-m", "mmgp", "run", *arguments, env=environment_for("simulated", GLOO_SOCKET_IFNAME="lo", **variables)
    )


def workers(result):
    assert result.returncode == 0, result.stderr
    return [line for line in result.stdout.splitlines() if line.startswith("worker")]


@pytest.mark.parametrize(("value", "loaded"), [("", []), ("0", []), ("1", ["mmgp_switch"])])
def test_a_python_that_does_not_import_torch_loads_next_to_nothing(value, loaded):
    code = (
        "import sys, importlib.util; importlib.util.find_spec('torch'); print([m for m in sys.modules if 'mmgp' in m])"
    )
    assert switched(code, MMGP_INSTALL=value).stdout == f"{loaded}\n"


@pytest.mark.parametrize("binding", ["backend", "plugin"])
def test_a_helper_stays_silent_and_unseen_until_its_first_tensor(binding):
    result = switched(
        """
import importlib.util, os, sys, threading, stand_in
importlib.util.find_spec("torch")
import torch, mmgp
def show():
    agents = [name for name in os.listdir(os.environ["MMGP_RUNTIME_DIR"]) if name.endswith(".agent")]
    print(len(agents), threading.active_count(), stand_in.controls().stand_in_contexts(), file=sys.stderr)
print(mmgp.allocator.describe().partition("VRAM ")[2], type(torch.__loader__).__name__)
torch.cuda.init()
show()
torch.empty(1, device="cuda")
show()
""",
        MMGP_BINDING=binding,
        MMGP_SPILL="true",
        MMGP_VRAM_LIMIT="64 MiB",
    )
    how = ", in place" if binding == "plugin" else ""
    assert result.stdout == f"limit: 64.00 MiB. It may spill to RAM{how}. SourceFileLoader\n"
    lines = result.stderr.splitlines()
    assert (lines[0], lines[-1]) == ("0 1 0", "1 2 1")
    assert ("plug-in" in result.stderr) == (binding == "plugin")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MMGP_INSTALL", "2"),
        ("MMGP_SPILL", "maybe"),
        ("MMGP_VRAM_LIMIT", "much"),
        ("MMGP_HEADROOM", "5%"),
        ("MMGP_POOLS", "x"),
        ("MMGP_BINDING", "x"),
        ("MMGP_FOREIGN_CAPTURES", "x"),
    ],
)
def test_a_bad_value_names_its_variable(name, value):
    assert f"The environment variable {name} is wrong: " in switched("import torch", **{name: value}).stderr
    if name != "MMGP_INSTALL":
        assert f"The environment variable {name} is wrong: " in run("python", "-c", "", **{name: value}).stderr


def test_the_programs_own_install_comes_on_top():
    code = "import mmgp; print(mmgp.install(vram_limit='32MiB').parts[0].detail.partition('VRAM ')[2])"
    assert switched(code, MMGP_SPILL=1, MMGP_VRAM_LIMIT="1GiB").stdout == "limit: 32.00 MiB. It may spill to RAM.\n"


def test_a_worker_that_is_given_its_gpu_after_the_import_gets_mmgp():
    code = """
import os, torch
del os.environ["STAND_IN_HIDDEN"]
torch.empty(1, device="cuda")
print(torch.cuda.get_allocator_backend())
"""
    result = switched(code, STAND_IN_HIDDEN=1)
    assert (result.stdout, result.stderr) == ("mmgp\n", "")


def test_a_job_that_cannot_have_mmgp_is_told_when_it_starts_cuda():
    result = switched(
        "import sys, torch; print('imported', file=sys.stderr); torch.cuda.init()", STAND_IN_VIRTUAL_MEMORY=0
    )
    assert result.stderr.startswith("imported\n")
    assert "no virtual memory support" in result.stderr


@pytest.mark.parametrize(
    ("command", "count"),
    [
        ([REPORT, "spawn"], 2),
        ([REPORT, "lightning"], 2),
        (["torchrun", *TORCHRUN], 2),
        (["accelerate", "launch", "--num_processes=1", REPORT], 1),
        (["-m", "accelerate.commands.launch", "--num_processes=1", REPORT], 1),
        (["sh", "-c", f'"{sys.executable}" "$0"', REPORT], 1),
    ],
    ids=["spawn", "lightning", "torchrun", "accelerate", "accelerate-module", "shell"],
)
def test_run_reaches_every_worker_and_each_has_its_own_trace(tmp_path, command, count):
    result = run("--vram-limit", "64MiB", "--record", tmp_path / "job.trace", *command)
    assert workers(result) == ["worker mmgp 64"] * count
    assert [read_trace(path).peak_live for path in tmp_path.iterdir()] == [3 * MIB] * count


def test_forked_workers_have_their_own_traces(tmp_path):
    assert len(workers(run("--record", tmp_path / "job.trace", "python", REPORT, "fork"))) == 2
    assert [read_trace(path).peak_live for path in tmp_path.iterdir()] == [3 * MIB] * 2


@pytest.mark.parametrize("options", [[], ["--dashboard"]])
def test_run_passes_on_a_commands_arguments_and_status(tmp_path, options):
    (script := tmp_path / "job.sh").write_text('#!/bin/sh\necho "$1"\nexit 7\n')
    assert "is not executable" in run(script).stderr
    script.chmod(0o700)
    result = run(*options, script, "$HOME; *")
    assert (result.returncode, result.stdout) == (7, "$HOME; *\n")
    assert ("dashboard at" in result.stderr) == bool(options)


def test_a_shell_script_needs_no_first_line(tmp_path):
    (script := tmp_path / "job.sh").write_text('echo "$MMGP_INSTALL"\n')
    script.chmod(0o700)
    assert run(script).stdout == "1\n"


def test_an_earlier_trace_stays_if_the_job_records_none(tmp_path):
    (trace := tmp_path / "job.trace").write_text("earlier")
    assert run("--record", trace, "true").returncode == 0
    assert trace.read_text() == "earlier"


def test_the_systems_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('customized')")
    env = environment_for("any")
    env["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
    assert python("-m", "mmgp", "run", "python", "-c", "", env=env).stdout == "customized\n" * 2
