"""Puts the native libraries and their sources into the package, and mmgp.pth beside it.

scripts/release.py passes Bazel's libraries in MMGP_PREBUILT. Otherwise vmm_alloc is compiled here, with the system's
compiler, and those that depend on torch are compiled at first use.
"""

import importlib
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py


def compile_core(components: Path, folder: Path) -> None:
    sys.path.append(os.path.abspath("python/mmgp/native"))  # Importing mmgp itself would need its dependencies.
    compiler = importlib.import_module("compiler")
    try:
        compiler.compile_library(components, "vmm_alloc", folder / compiler.file_name("vmm_alloc"))
    except compiler.NoCompilerError as error:
        print(f"warning: mmgp is installed without its allocator, until it can compile that. {error}", file=sys.stderr)


class BuildWithLibraries(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel is packed from the folder that `install` names, and takes nothing from the build's.
        install: Any = self.get_finalized_command("install")
        top = install.install_lib if self.editable_mode else self.build_lib
        shutil.copyfile("python/mmgp.pth", Path(top, "mmgp.pth"))
        if self.editable_mode:  # A checkout compiles at first use, and so follows its sources.
            return
        native = Path(self.build_lib, "mmgp", "native").absolute()
        for name in ("components", "prebuilt"):
            shutil.rmtree(native / name, ignore_errors=True)
        unused = shutil.ignore_patterns("BUILD.bazel", "rules.bzl", "*_test.cpp", "testing")
        shutil.copytree("components", native / "components", ignore=unused)
        if prebuilt := os.environ.get("MMGP_PREBUILT"):
            shutil.copytree(prebuilt, native / "prebuilt")
        else:
            compile_core(native / "components", native / "prebuilt")


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(distclass=PlatformDistribution, cmdclass={"build_py": BuildWithLibraries, "bdist_wheel": AnyPythonWheel})
