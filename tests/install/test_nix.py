"""As much of the flake as can be checked without nixpkgs."""

import json
import re
import shutil
import subprocess

import pytest

from isolation import ROOT


@pytest.fixture
def nix(tmp_path):
    if not shutil.which("nix"):
        pytest.skip("nix is not on the PATH")
    (tmp_path / "flake").mkdir()
    for name in ("flake.nix", "flake.lock"):
        shutil.copy(ROOT / name, tmp_path / "flake")
    offline = ["--extra-experimental-features", "nix-command flakes", "--offline", "--store", tmp_path / "store"]

    def run(*arguments):
        result = subprocess.run(["nix", *offline, *arguments], cwd=tmp_path / "flake", capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


def test_the_shell_has_the_tools(nix):
    stand_in = ["--no-write-lock-file", "--override-input", "nixpkgs", f"path:{ROOT / 'tests/nixpkgs'}"]
    nix("flake", "check", "--no-build", *stand_in)
    described = json.loads(nix("eval", "--json", ".#devShells.x86_64-linux.default.described", *stand_in))
    packages = {each["name"]: each for each in described}
    assert {"bazel", "python", "micromamba", "ruff", "clang-tools", "actionlint"} <= set(packages)
    assert {"pip", "mypy"} <= set(packages["python"]["inside"])
    assert {"python", "micromamba"} <= set(packages["fhs"]["inside"])  # Bazel fetches with them.
    subprocess.run(["bash", "-n"], input=packages["bazel"]["text"], text=True, check=True)


def test_the_lock_is_that_of_the_flakes_input(nix):
    locked = json.loads(nix("flake", "metadata", "--json", "--no-update-lock-file"))["locks"]["nodes"]["nixpkgs"]
    assert "github:{owner}/{repo}/{ref}".format(**locked["original"]) in (ROOT / "flake.nix").read_text()
    assert re.fullmatch("[0-9a-f]{40}", locked["locked"]["rev"])
