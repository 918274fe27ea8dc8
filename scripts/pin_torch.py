"""Pins the wheels of each release in components/spec.bzl that lacks them, in bazel/torch/lock.bzl."""

import argparse
import hashlib
import json
import runpy
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
LOCK = ROOT / "bazel/torch/lock.bzl"
TAGS = {
    "linux_x86_64": ["manylinux_2_28_x86_64", "manylinux1_x86_64"],
    "linux_aarch64": ["manylinux_2_28_aarch64"],
    "msvc": ["win_amd64"],
}
TAKES_AN_OLD_STRING = b"_ZN3c106detail14torchCheckFailEPKcS2_jRKSs"


def read_table() -> dict[str, dict[str, str]]:
    """The spec and the lock are Starlark, and Python too."""
    return dict(runpy.run_path(str(ROOT / "components/spec.bzl"))["TORCH_RELEASES"])


def pin(row: dict[str, str], platform: str) -> dict[str, object]:
    version = row["version"]
    options = [f"--python-version={row['python']}", *(f"--platform={tag}" for tag in TAGS[platform])]
    if platform == "msvc":  # PyPI's have no CUDA.
        version += f"+{row['windows_cuda']}"
        options.append(f"--index-url=https://download.pytorch.org/whl/{row['windows_cuda']}")
    with tempfile.TemporaryDirectory() as folder:
        download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder]
        subprocess.run([sys.executable, "-m", "pip", *download, *options, f"torch==={version}"], check=True)
        (path,) = Path(folder).glob("*.whl")
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
        with zipfile.ZipFile(path) as wheel:
            return {
                "version": version,
                "sha256": digest.hexdigest(),
                "cuda": platform == "msvc" or "torch/lib/libc10_cuda.so" in wheel.namelist(),
                "cxx11_abi": platform == "msvc" or TAKES_AN_OLD_STRING not in wheel.read("torch/lib/libc10.so"),
                "pip_options": options,
            }


def write(lock: dict[str, Any]) -> None:
    def starlark(value: object) -> str:
        return json.dumps(value).replace(": true", ": True").replace(": false", ": False")

    lines = [
        '"""Written by scripts/pin_torch.py, which keeps the CUDA headers as they are. One set suits every release."""'
    ]
    lines += ["", f"CUDA_HEADERS = {starlark(lock['CUDA_HEADERS'])}", "", "WHEELS = {"]
    for release, wheels in lock["WHEELS"].items():
        lines += [
            f'    "{release}": {{',
            *(f'        "{name}": {starlark(wheels[name])},' for name in wheels),
            "    },",
        ]
    LOCK.write_text("\n".join([*lines, "}", ""]), encoding="utf-8", newline="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("platform", nargs="?", choices=TAGS, help="by default both of Linux")
    chosen = parser.parse_args().platform
    table, lock = read_table(), runpy.run_path(str(LOCK))
    lock["WHEELS"] = {
        release: {
            name: wheel
            for name, wheel in lock["WHEELS"].get(release, {}).items()
            if wheel["version"].partition("+")[0] == row["version"]
        }
        for release, row in table.items()
    }
    for release, row in table.items():
        for platform in [chosen] if chosen else ["linux_x86_64", "linux_aarch64"]:
            if platform not in lock["WHEELS"][release]:
                print(f"Pinning torch {row['version']} for {platform}", flush=True)
                lock["WHEELS"][release][platform] = pin(row, platform)
                write(lock)
    write(lock)


if __name__ == "__main__":
    main()
