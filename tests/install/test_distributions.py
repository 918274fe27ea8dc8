"""Each way to install, in a new environment away from the checkout. MMGP_DIST is what scripts/release.py has made."""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

import mmgp
from isolation import ROOT, environment_for
from mmgp.native import compiler

DASHBOARD = """
import mmgp, urllib.request as web
with mmgp.dashboard.serve(0) as dashboard:
    print(web.build_opener(web.ProxyHandler({}), web.HTTPCookieProcessor()).open(dashboard.url).read().decode())
"""
JOB = """
import mmgp, torch
mmgp.install()
tensor = torch.arange(1 << 20).cuda().cpu()
print(torch.cuda.get_allocator_backend(), mmgp.allocator.ram.stats()["live"] > 0, int(tensor[-1]))
"""


def released(pattern):
    if "MMGP_DIST" not in os.environ:
        pytest.skip("MMGP_DIST is not set")
    found = sorted(Path(os.environ["MMGP_DIST"]).absolute().glob(f"mmgp-{mmgp.__version__}{pattern}"))
    assert found
    return found


class Environment:
    def __init__(self, folder, has_compiler):
        venv.create(folder / "venv", with_pip=True, symlinks=True)
        self.folder, self.bin = folder, folder / "venv/bin"
        self.variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "CXX")}
        self.variables |= {"PATH": str(self.bin), "XDG_CACHE_HOME": str(folder / "cache")}
        if has_compiler:  # Unoptimised, it takes half as long.
            unoptimised = ["sh", "-c", 'exec "$@" -O0', "sh", *compiler.find_compiler().command]
            self.variables |= {"PATH": f"{self.bin}:{os.environ['PATH']}", "CXX": shlex.join(unoptimised)}

    def run(self, program, *arguments):
        command = [self.bin / program, *map(str, arguments)]
        result = subprocess.run(
            command, env=self.variables, cwd=self.folder, capture_output=True, text=True, timeout=900
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def install(self, requirement):
        self.run("pip", "install", "--no-compile", requirement)

    def check_demo_and_dashboard(self):
        assert "simulated" in self.run("mmgp", "demo")
        assert "Memory over time" in self.run("python", "-c", DASHBOARD)
        assert not list(self.folder.glob("cache/mmgp/*"))

    def add_pytorch_and_a_gpu(self):
        """It is gigabytes, so it is lent by the tests' own environment."""
        (site,) = self.folder.glob("venv/lib/*/site-packages")
        (site / "lent.pth").write_text(sysconfig.get_path("purelib"))
        self.variables["LD_PRELOAD"] = environment_for("simulated")["LD_PRELOAD"]

    def check_job(self):
        assert self.run("python", "-W", "error::RuntimeWarning", "-c", JOB) == "mmgp True 1048575\n"
        self.variables["MMGP_INSTALL"] = "1"
        assert self.run("python", "-c", "import torch; print(torch.cuda.get_allocator_backend())") == "mmgp\n"
        del self.variables["MMGP_INSTALL"]


def test_the_wheel_needs_no_compiler(tmp_path):
    new = Environment(tmp_path, has_compiler=False)
    new.install(f"{released('-py3-none-manylinux*_x86_64.whl')[0]}[dashboard]")
    new.check_demo_and_dashboard()
    new.add_pytorch_and_a_gpu()
    new.check_job()
    report = new.run("mmgp", "doctor")
    assert "No C++ compiler" in report
    prebuilt = re.findall(r"^(\w+) .*/venv/.*/prebuilt/", report, re.MULTILINE)
    assert prebuilt == ["vmm_alloc", "Binding", "pager", "ram_alloc", "oom_error"]


def test_the_sdist_compiles_the_rest_for_the_installed_pytorch(tmp_path):
    new = Environment(tmp_path, has_compiler=True)
    new.install(f"{released('.tar.gz')[0]}[dashboard]")
    new.check_demo_and_dashboard()
    new.add_pytorch_and_a_gpu()
    built = re.findall(r"(\w+)\.so: needs glibc 2\.\d+", new.run("python", "-m", "mmgp.allocator.build"))
    assert built == ["libvmm_alloc", "liboom_error", "libram_alloc", "libvmm_backend", "libpager"]
    new.check_job()


def test_the_sdist_installs_with_no_compiler_and_says_so_at_its_use(tmp_path):
    new = Environment(tmp_path, has_compiler=False)
    new.install(released(".tar.gz")[0])
    assert re.search(r"vmm_alloc +PROBLEM: .*Install g\+\+", new.run("mmgp", "doctor"))


needs_a_checkout = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no git checkout")


def copy_of_the_checkout(tmp_path):
    repository = tmp_path / "repository"  # It has the changes that are not committed yet.
    listed = subprocess.check_output(["git", "ls-files", "--cached", "--others", "--exclude-standard", "-z"], cwd=ROOT)
    for name in os.fsdecode(listed).split("\0"):
        if (ROOT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init", "--quiet"], ["add", "."], [*author, "commit", "--quiet", "--message=All"]):
        subprocess.run(["git", *command], cwd=repository, check=True)
    return repository


@needs_a_checkout
def test_an_editable_install_has_the_switch(tmp_path):
    new = Environment(tmp_path, has_compiler=False)
    new.run("pip", "install", "--no-deps", "--editable", copy_of_the_checkout(tmp_path))
    loaded = ["python", "-c", "import sys; print([name for name in sys.modules if name.startswith('mmgp')])"]
    assert new.run(*loaded) == "[]\n"
    new.variables["MMGP_INSTALL"] = "1"
    assert new.run(*loaded) == "['mmgp_switch']\n"


@needs_a_checkout
def test_a_git_url_installs(tmp_path):
    repository = copy_of_the_checkout(tmp_path)
    new = Environment(tmp_path, has_compiler=True)
    new.install(f"mmgp[dashboard] @ git+file://localhost{repository}")  # An older pip wants a host.
    shutil.rmtree(repository)
    new.check_demo_and_dashboard()


def test_vmm_alloc_needs_only_glibc_2_17_and_the_others_only_what_pytorch_has(tmp_path):
    need_aten = ("libpager.so", "libvmm_backend.so")
    for wheel in released("-py3-none-manylinux*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder := tmp_path / wheel.stem)
        assert f"Tag: {wheel.stem.split('-', 2)[2]}\n" in next(folder.glob("*.dist-info/WHEEL")).read_text()
        libraries = list(folder.glob("mmgp/native/prebuilt/**/*.so"))
        assert {"libvmm_alloc.so", "liboom_error.so", "libram_alloc.so"} <= {path.name for path in libraries}
        with_backend, with_pager = (
            {path.parent for path in libraries if path.name == name} for name in ("libvmm_backend.so", "libpager.so")
        )
        assert with_pager == with_backend
        for path in libraries:
            facts = subprocess.check_output(
                ["readelf", "--wide", "--file-header", "--dynamic", "--dyn-syms", path], text=True
            )
            assert ("AArch64" if "aarch64" in wheel.name else "X86-64") in facts
            assert not re.search(r"RPATH|RUNPATH| UND _*cu", facts)
            assert max(int(minor) for minor in re.findall(r"@GLIBC_2\.(\d+)", facts)) <= 17
            needed = set(re.findall(r"Shared library: \[(?:lib)?([^.\]]+)", facts))
            others = needed - {"c", "m", "dl", "pthread", "gcc_s", "ld-linux-x86-64", "ld-linux-aarch64"}
            allowed = {"stdc++", "c10", "c10_cuda", "vmm_alloc", *["torch_cpu"] * (path.name in need_aten)}
            assert others <= (set() if path.name == "libvmm_alloc.so" else allowed)
