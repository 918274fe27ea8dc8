"""Builds the sdist, and from it a wheel for each platform with Bazel's libraries inside."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from elftools.elf.elffile import ELFFile

ROOT = Path(__file__).resolve().parent.parent
# Bazel's configuration, and the options of its wheel. MSVC's has every library, so it has a build number.
PLATFORMS = {
    "linux_x86_64": ["--plat-name=manylinux_2_28_x86_64"],
    "linux_aarch64": ["--plat-name=manylinux_2_28_aarch64"],
    "windows_x86_64": ["--plat-name=win_amd64"],
    "msvc": ["--plat-name=win_amd64", "--build-number=1"],
}
# The newest symbols that manylinux_2_28 allows.
MANYLINUX = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)}


def run(*command: str | Path, cwd: Path = ROOT, **variables: str) -> str:
    environment = {**os.environ, **variables}
    return subprocess.run(command, cwd=cwd, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def check_symbols(library: Path) -> None:
    with library.open("rb") as file:
        needs = ELFFile(file).get_section_by_name(".gnu.version_r")
        for name in (version.name for _, versions in needs.iter_versions() for version in versions):
            family, _, numbers = name.partition("_")
            if not re.fullmatch(r"[\d.]+", numbers) or tuple(map(int, numbers.split("."))) > MANYLINUX.get(family, ()):
                sys.exit(f"{library} needs {name}, which the wheel's tag does not allow.")


def build_libraries(platform: str, torch: str | None, folder: Path) -> None:
    target = f"for_torch{torch}" if torch else "for_every_torch"
    options = ["--noshow_progress", f"--config={platform}", "--define=one_unit=1", f"//components:{target}"]
    bazel = shutil.which("bazel") or sys.exit("Bazel is not on the PATH.")  # On Windows it may be a batch file.
    run(bazel, "build", *options)
    root = Path(run(bazel, "info", "execution_root").strip())
    for line in run(bazel, "cquery", "--output=files", *options).splitlines():
        copy = folder / line.partition(f"/{target}/")[2]
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(root / line, copy)
        if copy.suffix == ".so":
            check_symbols(copy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--platform", action="append", choices=PLATFORMS, help="by default, all that this system builds"
    )
    parser.add_argument("--torch", help="one release, such as 2.14; by default all")
    parser.add_argument("--out", type=Path, default=ROOT / "dist")
    arguments = parser.parse_args()
    platforms = arguments.platform or [name for name in PLATFORMS if (name == "msvc") == (sys.platform == "win32")]
    arguments.out.mkdir(parents=True, exist_ok=True)
    if (ROOT / ".git").exists():  # Then the wheels of two checkouts are identical too.
        os.environ.setdefault("SOURCE_DATE_EPOCH", run("git", "log", "-1", "--format=%ct").strip())
    with tempfile.TemporaryDirectory() as scratch:
        made = Path(scratch, "made")
        run(sys.executable, "-m", "build", "--no-isolation", "--sdist", "--outdir", made)
        (sdist,) = made.iterdir()
        for platform in platforms:
            folder = Path(scratch, platform)
            build_libraries(platform, arguments.torch, folder / "prebuilt")
            shutil.unpack_archive(sdist, folder / "source")
            (source,) = (folder / "source").iterdir()
            options = [f"--config-setting=--build-option={each}" for each in PLATFORMS[platform]]
            wheel = ["-m", "build", "--no-isolation", "--wheel", "--outdir", str(made), *options]
            run(sys.executable, *wheel, cwd=source, MMGP_PREBUILT=str(folder / "prebuilt"))
        for file in sorted(made.iterdir()):
            print(shutil.copy(file, arguments.out))


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"{error.stdout}This command failed: {' '.join(map(str, error.cmd))}")
