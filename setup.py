"""Builds vmm_alloc with the system's compiler, and ships the sources of the libraries that depend on torch."""

import runpy
import shutil
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py


class BuildWithLibrary(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:  # A checkout compiles at first use, and so follows its sources.
            return
        native = Path(self.build_lib, "mmgp", "native")
        shutil.rmtree(native / "components", ignore_errors=True)
        unused = shutil.ignore_patterns("BUILD.bazel", "*_test.cpp", "testing")
        shutil.copytree("components", native / "components", ignore=unused)
        compiler = runpy.run_path("python/mmgp/native/compiler.py")
        compiler["compile_library"](native / "components", "vmm_alloc", native / "libvmm_alloc.so")


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(distclass=PlatformDistribution, cmdclass={"build_py": BuildWithLibrary, "bdist_wheel": AnyPythonWheel})
