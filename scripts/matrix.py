"""Builds the release wheels, tests them on each torch release and platform, and prints a Markdown table."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from pin_torch import ROOT, read_table

WORK = ROOT / ".venvs/matrix"
DIST = WORK / "dist"
VERSIONS = {"2.3": "2.3.1"} | {release: row["version"] for release, row in read_table().items()}
# The ends of the range of Pythons go with the ends of that of torch. The others get this script's.
PYTHONS = {"2.3": "3.10", "2.7": "3.10", list(VERSIONS)[-1]: "3.14"}
PLUG_IN_ONLY = {"2.3": "plugin", "2.6": "(plugin or test_ram)"}  # The tests that apply.
FOR_OLD_TORCH = {"2.3": ["numpy<2", "nvidia-cuda-nvcc-cu12==12.1.105"]}  # The stand-in needs its headers.
EMULATED_TORCH = "2.9.1"
CONTRACT = "backend backend_simulated graph_helpers history hooks install pinned pools ram regions sharing spill"
TEST_PACKAGES = ["pytest", "pytest-xdist", "safetensors", "setuptools"]
INSTALLED = ["--override-ini", "pythonpath=. tests/support", "-p", "no:cacheprovider", "--quiet"]


def run(*command: str | Path, cwd: Path = ROOT, **variables: str | Path) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"UV_CACHE_DIR": str(ROOT / ".venvs/uv-cache")} | {name: str(variables[name]) for name in variables}
    return subprocess.check_output(
        command,
        cwd=cwd,
        env=environment,
        stdin=subprocess.DEVNULL,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


def wheel_for(tag: str) -> Path:
    (wheel,) = DIST.glob(f"*-py3-none-{tag}.whl")
    return wheel


def tally(output: str) -> str:
    return ", ".join(re.findall(r"\d+ (?:passed|skipped)", output.strip().splitlines()[-1]))


def conda_python(version: str, platform: str = "linux-64", *more: str) -> Path:
    prefix = WORK / f"python-{version}-{platform}"
    if not (prefix / "bin/python").exists():
        channel = ["--override-channels", "--channel", "conda-forge", "--platform", platform]
        run(
            "micromamba",
            "create",
            "--yes",
            "--prefix",
            prefix,
            *channel,
            f"python={version}",
            *more,
            CONDA_OVERRIDE_GLIBC="2.28",
        )
    return prefix / "bin/python"


def install_for(platform: str, folder: Path, *requirements: str | Path) -> None:
    run(
        "uv",
        "pip",
        "install",
        "--python-version=3.12",
        f"--python-platform={platform}",
        "--target",
        folder,
        *requirements,
    )


def test_torch(release: str, scratch: Path) -> str:
    """The contract suite on the simulated GPU. Only a release that the wheel has no libraries for may compile any."""
    python, cache = scratch / "venv/bin/python", WORK / "cache"
    run(
        "uv",
        "venv",
        "--python",
        conda_python(PYTHONS[release]) if release in PYTHONS else sys.executable,
        scratch / "venv",
    )
    packages = [f"torch=={VERSIONS[release]}", *FOR_OLD_TORCH.get(release, ["numpy"]), *TEST_PACKAGES]
    run("uv", "pip", "install", "--python", python, wheel_for("manylinux*_x86_64"), *packages)
    names = CONTRACT.split() + ([] if release in PLUG_IN_ONLY else ["paging", "pin_memory"])  # These need the backend.
    files = [next(ROOT.glob(f"tests/*/test_{name}.py")) for name in names]
    chosen = PLUG_IN_ONLY.get(release, "test_") + " and not operator_database"  # That takes minutes, in scripts/test.
    pytest = ["-m", "pytest", *INSTALLED, "--numprocesses=auto", "--maxprocesses=8", "-m", "not gpu"]
    result = tally(run(python, *pytest, *files, "-k", chosen, XDG_CACHE_HOME=cache))
    cached = cache.glob(f"mmgp/*torch{VERSIONS[release]}*/*.so")
    compiled = sorted(path.name for path in cached if path.name != "libextension.so")  # The tests build that one.
    if compiled != (["liboom_error.so"] if release == "2.3" else []):
        raise ValueError(f"these were compiled: {compiled}")
    ways = "plug-in" if release in PLUG_IN_ONLY else "backend, pager and plug-in"
    return f"{ways}, {run(python, '--version').strip()}: {result}"


def test_natively(platform: str, *more: str) -> str:
    output = run(
        "bazel", "test", "--noshow_progress", f"--config={platform}", "--define=one_unit=1", "//components/...", *more
    )
    return f"{re.findall(r'Executed [0-9]+ out of ([0-9]+) tests', output)[0]} native test programs"


def test_aarch64(scratch: Path) -> str:
    native = test_natively("linux_aarch64")
    python = conda_python("3.12", "linux-aarch64", "sysroot_linux-aarch64=2.28")
    install_for("aarch64-manylinux_2_28", scratch, wheel_for("manylinux*_aarch64"), f"torch=={EMULATED_TORCH}", "numpy")
    sysroot = python.parent.parent / "aarch64-conda-linux-gnu/sysroot"
    emulated = partial(run, "qemu-aarch64", "-L", sysroot, python, "-m", cwd=scratch, CXX="false")
    emulated("mmgp", "replay", "resnet_train")
    for library in ("oom_error", "ram_alloc"):
        emulated("mmgp.native.trial", library)
    return f"{native}; from the wheel, a replay, and ram_alloc under torch {EMULATED_TORCH}"


def test_windows(scratch: Path) -> str:
    native = test_natively("windows_x86_64", "//tests/support/stand_in:all")
    stand_in = Path(
        run("bazel", "info", "--config=windows_x86_64", "bazel-bin").splitlines()[-1], "tests/support/stand_in"
    )
    install_for("windows", scratch, "--no-deps", wheel_for("win_amd64"), f"torch=={EMULATED_TORCH}")
    wine = partial(
        run, "scripts/wine-python", "-m", PYTHONPATH=scratch, MMGP_STAND_IN=f"Z:{stand_in}", WINEDLLOVERRIDES="dxgi=n"
    )
    wine("mmgp", "replay", "resnet_train")
    result = tally(wine("pytest", *INSTALLED, "tests/windows", "tests/telemetry/test_portable.py"))
    return f"{native}; from the wheel, a replay, and {result}"


def test_bytes(scratch: Path) -> str:
    """A second checkout has another path, and Bazel's own folders and tools anew."""
    run("git", "clone", "--quiet", ROOT, scratch / "checkout")
    release = list(VERSIONS)[-1]
    try:
        run(sys.executable, "scripts/release.py", "--torch", release, "--out", scratch, cwd=scratch / "checkout")
    finally:
        run("bazel", "clean", "--expunge", cwd=scratch / "checkout")
    count = 0
    for path in scratch.glob("*.whl"):
        with zipfile.ZipFile(path) as second, zipfile.ZipFile(DIST / path.name) as first:
            for name in (name for name in second.namelist() if name.endswith((".so", ".dll"))):
                if first.read(name) != second.read(name):
                    raise ValueError(f"{name} differs in {path.name}. Is every change committed?")
                count += 1
    return f"{count} libraries, for three platforms and torch {release}, are identical"


def test_symbols(scratch: Path) -> str:
    python = scratch / "bin/python"
    run("uv", "venv", "--python", sys.executable, scratch)
    run("uv", "pip", "install", "--python", python, wheel_for("manylinux*_x86_64"), "pytest")
    run(python, "-m", "pytest", *INSTALLED, "tests/install/test_distributions.py", "-k", "glibc", MMGP_DIST=DIST)
    return "both Linux wheels need only glibc 2.17, and no CUDA runtime"


CASES: dict[str, Callable[[Path], str]] = {
    **{release: partial(test_torch, release) for release in VERSIONS},
    "aarch64": test_aarch64,
    "windows": test_windows,
    "symbols": test_symbols,
    "bytes": test_bytes,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"some of {', '.join(CASES)}; by default all")
    cases = parser.parse_args().cases or list(CASES)
    if unknown := set(cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    for case, program in (("aarch64", "qemu-aarch64"), ("windows", "wine")):
        if case in cases and not shutil.which(program):
            parser.error(f"the case {case} needs {program}")
    for folder in (DIST, WORK / "cache"):
        shutil.rmtree(folder, ignore_errors=True)
    if subprocess.call([sys.executable, ROOT / "scripts/release.py", "--out", DIST]) != 0:
        return 1
    print("\n| Case | Result |\n|---|---|", flush=True)
    failures = 0
    for case in cases:
        try:
            with tempfile.TemporaryDirectory(dir=WORK) as scratch:
                result = CASES[case](Path(scratch))
        except (subprocess.CalledProcessError, ValueError) as error:
            (WORK / f"{case}.log").write_text(f"{error}\n{getattr(error, 'output', '')}")
            result, failures = f"FAILED: see {WORK.relative_to(ROOT)}/{case}.log", failures + 1
        print(f"| {case} | {result} |", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
