"""Runs clang-tidy on all C++. Its argument is Bazel's output base, which has doctest's and mingw's headers."""

import functools
import hashlib
import importlib.metadata
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mmgp.native.compiler import find_compiler, layer_of
from mmgp.native.pytorch import Torch

ROOT = Path(__file__).resolve().parent.parent
PASSED = ROOT / ".venvs/tidy-passed"
MINGW = "x86_64-w64-mingw32"


@functools.cache
def shared_inputs() -> bytes:
    """Returns what all checks depend on: our headers, the settings, and the versions of the tools and libraries."""
    files = [*ROOT.glob("components/**/*.h"), *ROOT.glob("tests/**/*.h"), *ROOT.glob("bazel/**/*.lock")]
    files += [ROOT / ".clang-tidy", ROOT / "MODULE.bazel"]
    versions = [importlib.metadata.version(name).encode() for name in ("clang-tidy", "torch")]
    return b"\0".join([*versions, *(file.read_bytes() for file in sorted(files))])


def tidy(sources: list[Path], flags: list[str]) -> bool:
    """Checks a layer's sources as one file, because the system's headers take most of the time.

    A check that has passed is not repeated until one of its inputs changes.
    """
    inputs = [shared_inputs(), repr(flags).encode(), *(source.read_bytes() for source in sources)]
    passed = PASSED / hashlib.sha256(b"\0".join(inputs)).hexdigest()
    if passed.exists():
        return True
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as unit:
        unit.writelines(f'#include "{source}"  // NOLINT(bugprone-suspicious-include)\n' for source in sources)
        unit.flush()
        command = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", unit.name, "--", *flags]
        result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout + result.stderr)
        return False
    PASSED.mkdir(parents=True, exist_ok=True)
    passed.touch()
    return True


def main() -> int:
    external = Path(sys.argv[1], "external")
    common = ["-Wthread-safety", f"-I{ROOT}", f"-isystem{next(external.glob('*doctest/env/include'))}"]
    linux = [*common, *find_compiler().copts("c++20", Torch.installed().inputs(["c10", "c10_cuda"]))]
    mingw = next(external.glob("*gcc_windows_x86_64/env"))
    library = next(mingw.glob("**/include/c++/**/cstdio")).parent
    headers = [library, library / MINGW, next(mingw.glob(f"{MINGW}/sysroot/**/windows.h")).parent]
    windows = [
        *common,
        "-std=c++17",
        f"--target={MINGW}",
        "-nostdlibinc",
        *(f"-idirafter{each}" for each in headers[2:]),
    ]
    windows += [f"-isystem{each}" for each in headers[:2]]
    groups: dict[tuple[Path, bool], list[Path]] = {}
    for source in sorted([*ROOT.glob("components/**/*.cpp"), *ROOT.glob("tests/**/*.cpp")]):
        # Test cases are named after their lines, so two files of them would clash.
        place = source if source.stem.endswith("_test") else layer_of(source)
        groups.setdefault((place, source.stem.endswith("_windows")), []).append(source)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return 0 if all(list(pool.map(lambda key: tidy(groups[key], windows if key[1] else linux), groups))) else 1


if __name__ == "__main__":
    sys.exit(main())
