"""Runs clang-tidy on all C++. Its argument is Bazel's output base, which has doctest's and mingw's headers."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mmgp.native.compiler import find_compiler, layer_of
from mmgp.native.pytorch import Torch

ROOT = Path(__file__).resolve().parent.parent
MINGW = "x86_64-w64-mingw32"


def tidy(sources: list[Path], flags: list[str]) -> bool:
    """Checks a layer's sources as one file, because the system's headers take most of the time."""
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as unit:
        unit.writelines(f'#include "{source}"  // NOLINT(bugprone-suspicious-include)\n' for source in sources)
        unit.flush()
        command = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", unit.name, "--", *flags]
        result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout + result.stderr)
    return result.returncode == 0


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
