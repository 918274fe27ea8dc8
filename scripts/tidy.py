"""Runs clang-tidy on all C++. Its argument is Bazel's output base, which has the test framework's header."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mmgp.native.pytorch import Torch

ROOT = Path(__file__).resolve().parent.parent


def tidy(sources: list[Path], flags: list[str]) -> bool:
    """Checks a folder's sources as one file, because the system's headers take most of the time."""
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as unit:
        unit.writelines(f'#include "{source}"  // NOLINT(bugprone-suspicious-include)\n' for source in sources)
        unit.flush()
        command = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", unit.name, "--", *flags]
        result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout + result.stderr)
    return result.returncode == 0


def main() -> int:
    doctest = next(Path(sys.argv[1], "external").glob("*doctest/env/include"))
    flags = ["-std=c++20", f"-I{ROOT}", f"-isystem{doctest}", *Torch.installed().copts()]
    groups: dict[Path, list[Path]] = {}
    for source in sorted([*ROOT.glob("components/**/*.cpp"), *ROOT.glob("tests/**/*.cpp")]):
        if source.stem.endswith("_windows"):
            continue
        # Test cases are named after their lines, so two files of them would clash.
        groups.setdefault(source if source.stem.endswith("_test") else source.parent, []).append(source)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return 0 if all(list(pool.map(lambda sources: tidy(sources, flags), groups.values()))) else 1


if __name__ == "__main__":
    sys.exit(main())
