"""`mmgp run`, `doctor` and `demo`."""

import re

import pytest

from isolation import MACHINES, environment_for, has_gpu, python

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
    assert {"mmgp", "vmm_alloc", "ram_alloc", "oom_error", "Dashboard"} <= set(versioned)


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
