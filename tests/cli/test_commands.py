"""`mmgp run`, `doctor` and `demo`."""

import json
import re
import subprocess

import pytest
import torch

from isolation import MACHINES, environment_for, has_gpu, in_child, python
from mmgp.cli import demo, demo_paging, main
from tensors import MIB, empty, filled, holds

JOB = """
import sys, torch, neighbour
print(__name__, sys.argv[1:], torch.cuda.get_allocator_backend(), torch.cuda.mem_get_info()[0] >> 20)
sys.exit(3)
"""


@pytest.mark.parametrize("target", [["job.py"], ["-m", "job"]])
def test_run_installs_first_and_passes_on_arguments_and_status(tmp_path, target):
    (tmp_path / "job.py").write_text(JOB)
    (tmp_path / "neighbour.py").touch()
    arguments = ["run", "--vram-limit", "64MiB", *target, "-m", "--vram-limit", "--", "-h"]
    result = python("-m", "mmgp", *arguments, cwd=tmp_path, env=environment_for("simulated"))
    assert (result.returncode, result.stdout) == (3, "__main__ ['-m', '--vram-limit', '--', '-h'] mmgp 64\n")


def test_run_lets_the_script_set_variables_before_it_imports_torch(tmp_path):
    (script := tmp_path / "job.py").write_text(
        "import os\n"
        "os.environ.update(OMP_NUM_THREADS='1', MKL_NUM_THREADS='1', MMGP_VRAM_LIMIT='64MiB')\n"
        "import torch\n"
        "print(torch.get_num_threads(), torch.cuda.get_allocator_backend(), torch.cuda.mem_get_info()[0] >> 20)\n"
    )
    assert python("-m", "mmgp", "run", script, env=environment_for("simulated")).stdout == "1 mmgp 64\n"


@pytest.mark.parametrize(
    "code",
    [
        "import helper",
        "import os\nos.environ['X'] = '1'\ndef main():\n    import mmgp\n    print(mmgp.allocator.active)\nmain()",
        "import os\ndel os.environ['MMGP_INSTALL']\nimport torch, helper",
    ],
)
def test_a_script_finds_mmgp_installed(tmp_path, code):
    (tmp_path / "helper.py").write_text("import mmgp\nprint(mmgp.allocator.active)")
    (script := tmp_path / "job.py").write_text(code)
    assert python("-m", "mmgp", "run", script, env=environment_for("simulated")).stdout == "vmm\n"


def test_a_modules_package_finds_mmgp_installed(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/__init__.py").write_text("import torch\nprint(torch.cuda.get_allocator_backend())")
    (tmp_path / "job/train.py").touch()
    result = python("-m", "mmgp", "run", "-m", "job.train", cwd=tmp_path, env=environment_for("simulated"))
    assert result.stdout == "mmgp\n"


@pytest.mark.skipif(has_gpu(), reason="there is a GPU")
def test_run_refuses_to_record_without_a_gpu_before_the_script_starts(tmp_path):
    (script := tmp_path / "job.py").write_text("import os\nprint(os.environ['MMGP_INSTALL'])")
    result = python("-m", "mmgp", "run", "--record", tmp_path / "job.trace", script)
    assert (result.returncode, result.stdout, "--record needs" in result.stderr) == (2, "", True)


@pytest.mark.parametrize("target", [["job/__main__.py"], ["-m", "job"], ["job"]])
def test_run_gives_the_script_what_python_gives_it(tmp_path, target):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/__main__.py").write_text(
        "import atexit, concurrent.futures, multiprocessing, pickle, sys\n"
        "class State: pass\n"
        "if __name__ == '__main__':\n"
        "    print(__file__, __package__, type(__loader__), __builtins__, sys.argv, sys.path[0])\n"
        "    atexit.register(lambda: print(pickle.dumps(State)))\n"
        "    if not __package__:\n"
        "        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context('spawn')) as pool:\n"
        "            print(type(pool.submit(State).result()))\n"
    )
    expected = python(*target, "x", cwd=tmp_path).stdout
    assert "State" in expected
    assert python("-m", "mmgp", "run", *target, "x", cwd=tmp_path).stdout == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["missing.py"], "there is no file missing.py"),
        (["-m", "missing"], "there is no module missing"),
        (["-m", "json.missing.too"], "there is no module json.missing.too"),
        (["--vram-limit", "much", __file__], "'much' is not a size"),
    ],
)
def test_run_explains_a_mistake(arguments, message):
    result = python("-m", "mmgp", "run", *arguments)
    assert result.returncode == 2
    assert message in result.stderr


@pytest.mark.parametrize("machine", MACHINES)
def test_doctor_names_the_way_into_pytorch(machine):
    result = python("-m", "mmgp", "doctor", env=environment_for(machine))
    assert "Way into PyTorch: the backend" in result.stdout
    assert "PROBLEM" not in result.stdout
    versioned = re.findall(r"^(\w+) +\d+\.\d+\.\d+,", result.stdout, re.MULTILINE)
    assert {"mmgp", "vmm_alloc", "pager", "ram_alloc", "oom_error", "Dashboard"} <= set(versioned)


def test_doctor_says_that_the_plug_in_cannot_page():
    result = python("-m", "mmgp", "doctor", env=environment_for("simulated", MMGP_BINDING="plugin"))
    assert re.search(r"^pager +none, because paging needs the backend", result.stdout, re.MULTILINE)


@pytest.mark.parametrize("machine", ["any", *MACHINES])
def test_the_pager_passes_its_trial(machine):
    result = python("-m", "mmgp.native.trial", "pager", env=environment_for(machine))
    assert result.returncode == 0, result.stderr


def test_doctor_says_what_to_do():
    result = python("-m", "mmgp", "doctor", env=environment_for("simulated", STAND_IN_VERSION=11000))
    assert "PROBLEM: The NVIDIA driver supports CUDA 11.0, which is older than 11.2. Update it." in result.stdout
    assert "Way into PyTorch: none" in result.stdout


@pytest.mark.skipif(has_gpu(), reason="there is a GPU")
def test_demo_replays_a_trace_when_there_is_no_gpu():
    result = python("-m", "mmgp", "demo")
    assert result.returncode == 0
    assert "no NVIDIA GPU" in result.stdout
    assert "On a simulated GPU" in result.stdout
    rows = re.findall(r"^(\d\.\d\d) +\S+ GiB +(\S+) ", result.stdout.partition("are simulated")[2], re.MULTILINE)
    assert [float(share) for share, _ in rows] == [1.0, 0.9, 0.75, 0.6, 0.5, 0.35]
    slowdowns = [float(slowdown) for _, slowdown in rows]
    assert 1 <= slowdowns[0] < slowdowns[2] < slowdowns[-1]
    answer = python("-m", "mmgp", "replay", "resnet_train", "--spill", "--vram", "50%").stdout
    assert f"takes {slowdowns[4]:.2f} times as long" in answer


def test_on_a_gpu_the_demo_prints_the_curve_that_its_job_reports(monkeypatch, capsys):
    points = [demo_paging.Point(0.5, 64 * MIB, 1.5, 96 * MIB), demo_paging.Point(0.35, 45 * MIB)]

    def run(command, **unused):
        result = points if command[-1] == "paging" else {"live": MIB, "taken": MIB, "seconds": 1, "loss": 7}
        return subprocess.CompletedProcess(command, 0, json.dumps(result))

    monkeypatch.setattr(demo, "_check_machine", lambda: None)
    monkeypatch.setattr(subprocess, "run", run)
    assert main(["demo"]) == 0
    *_, half, least = capsys.readouterr().out.partition("measured on this GPU")[2].splitlines()
    assert half.split() == ["0.50", "64.00", "MiB", "1.50", "96.00", "MiB"]
    assert least.endswith("45.00 MiB  out of memory")


@in_child()
def test_the_demo_measures_a_job_in_each_share_of_its_peak():
    def job():
        tensors = [filled(8, seed) for seed in range(20)]
        assert all(holds(each.clone(), seed) for seed, each in enumerate(tensors))

    points = list(demo_paging.measure(job))
    assert [each.vram for each in points] == [int(share * 21 * 8 * MIB) for share in demo_paging.SHARES]
    assert all(each.slowdown > 0 for each in points)
    assert points[-1].moved_in > points[0].moved_in


@in_child("simulated")
def test_the_demos_curve_goes_on_after_a_share_that_is_too_small():
    def job():
        empty(64)
        if 40 * MIB < torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() < 50 * MIB:
            empty(1 << 24)

    rows = [each.row() for each in demo_paging.measure(job)]
    assert [each.endswith("out of memory") for each in rows] == [False, False, True, False, False, False]
