"""How the libraries are found or compiled, and what is left when that goes wrong.

A script stands in for the compiler. It takes a moment, and then copies what the real one has made.
"""

import dataclasses
import multiprocessing
import os
import shutil
import tempfile
import warnings
from pathlib import Path

import pytest
import torch

import mmgp
from isolation import in_child
from mmgp.native import cache, libraries, sources
from mmgp.native.libraries import NativeLibrary
from mmgp.native.pytorch import Torch
from tensors import filled, holds

USED = ["libram_alloc.so", "libvmm_alloc.so", "libvmm_backend.so"]
COMPILER = """#!/bin/sh
for target; do :; done
name="$(basename "$target")"
case "$name" in *.so) echo "$name" >> "$HERE/linked"; sleep 0.3; cp "$HERE/real/$name" "$target" ;; esac
"""


class Machine:
    """One on which nothing has been compiled yet."""

    def __init__(self, *more):
        core, installed = NativeLibrary("vmm_alloc").compile(), Torch.installed()
        names = ("oom_error", "ram_alloc", "vmm_backend", *more)
        real = [core, *(NativeLibrary(name, installed, core).compile() for name in names)]
        self.root = Path(os.environ["MMGP_RUNTIME_DIR"], "machine")
        for name in ("real", "tmp", "empty"):
            (self.root / name).mkdir(parents=True)
        for path in real:
            shutil.copy(path, self.root / "real")
        (self.root / "cxx").write_text(COMPILER)
        (self.root / "cxx").chmod(0o700)
        (self.root / "linked").touch()
        os.environ.update(HERE=str(self.root), CXX=str(self.root / "cxx"), XDG_CACHE_HOME=str(self.root / "cache"))
        os.environ["TMPDIR"] = tempfile.tempdir = str(self.root / "tmp")

    def take_linked(self):
        linked = sorted((self.root / "linked").read_text().split())
        (self.root / "linked").write_text("")
        return linked

    def lose_compiler(self):
        del os.environ["CXX"]
        os.environ["PATH"] = str(self.root / "empty")


def start():
    """A job's allocators, and its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mmgp.install()
    assert holds(filled(4, 1), 1)
    assert all(each.filename == __file__ for each in caught)
    return torch.cuda.get_allocator_backend(), mmgp.allocator.ram.active, [str(each.message) for each in caught]


def jobs(count=1):
    context = multiprocessing.get_context("fork")
    barrier, results = context.Barrier(count), context.SimpleQueue()
    ranks = [context.Process(target=lambda: (barrier.wait(), results.put(start()))) for _ in range(count)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0] * count
    return [results.get() for _ in ranks]


def job():
    return jobs()[0]


@in_child("simulated")
def test_eight_ranks_compile_once():
    machine = Machine()
    assert jobs(8) == [("mmgp", True, [])] * 8
    assert machine.take_linked() == USED


@pytest.mark.parametrize("temporary_folder_is_shared", [False, True])
@in_child("simulated")
def test_with_a_read_only_home_the_cache_goes_elsewhere(temporary_folder_is_shared):
    machine = Machine()
    del os.environ["XDG_CACHE_HOME"]
    os.environ["HOME"] = "/proc/self"  # Not even root can write there.
    usual = machine.root / f"tmp/mmgp-cache-{os.geteuid()}"
    if temporary_folder_is_shared:
        usual.mkdir()
        usual.chmod(0o777)
    backend, ram, (message,) = job()
    assert (backend, ram, machine.take_linked()) == ("mmgp", True, USED)
    assert message.count("cannot use its cache") == message.count("Set XDG_CACHE_HOME") == 1
    if temporary_folder_is_shared:
        assert not list(usual.iterdir())
    else:
        assert job() == ("mmgp", True, [])
        assert machine.take_linked() == []


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
@pytest.mark.parametrize("theirs", ["cache/mmgp", "cache"])
@in_child("simulated")
def test_a_cache_that_a_stranger_made_in_a_shared_folder_is_not_loaded(theirs):
    machine = Machine()
    job()
    machine.take_linked()
    (machine.root / theirs).parent.chmod(0o1777)
    os.chown(machine.root / theirs, 4711, 4711)
    backend, ram, (message,) = job()
    assert (backend, ram, machine.take_linked()) == ("mmgp", True, USED)
    assert "cannot use its cache" in message


@in_child("simulated")
def test_a_failure_for_a_vendors_build_is_kept_for_a_day():
    machine = Machine()
    NativeLibrary("vmm_alloc").compile()
    torch.__version__ = "{}.{}.0a0+vendor".format(*Torch.installed().release)
    (machine.root / "real/libvmm_backend.so").unlink()
    backend, ram, (message,) = job()
    assert (backend, ram, "Building vmm_backend for this PyTorch failed" in message) == ("pluggable", True, True)
    assert "libvmm_backend.so" in machine.take_linked()
    assert job()[:2] == ("pluggable", True)
    assert machine.take_linked() == []
    (verdict,) = machine.root.glob("cache/**/*.failed")
    os.utime(verdict, (0, verdict.stat().st_mtime - 25 * 3600))
    job()
    assert machine.take_linked() == ["libvmm_backend.so"]


@in_child("simulated")
def test_a_trial_does_not_wait_for_its_parent_when_every_interpreter_installs_mmgp():
    machine = Machine()
    sources.spec()["TORCH_RELEASES"] = {"2.6": {}}
    libraries._SECONDS_FOR_A_TRIAL = 120
    (machine.root / "empty/sitecustomize.py").write_text("import mmgp\nmmgp.install()\n")
    os.environ["PYTHONPATH"] += os.pathsep + str(machine.root / "empty")
    assert NativeLibrary("ram_alloc", Torch.installed()).compile().is_file()
    assert machine.take_linked() == ["libram_alloc.so"]


@in_child("simulated")
def test_a_cached_library_that_does_not_load_gives_way_to_another_copy():
    machine = Machine()
    at_home = cache.make("vmm_alloc", "any", lambda target: target.write_text("for another system"))
    at_home.with_suffix(".lock").unlink(missing_ok=True)
    at_home.with_suffix(".lock").mkdir()  # The cache cannot be written.
    with pytest.raises(RuntimeError, match="could not be loaded"):
        NativeLibrary("vmm_alloc").load()
    with pytest.warns(Warning, match="cannot use its cache"):
        elsewhere = NativeLibrary("vmm_alloc").compile(force=True)
    assert elsewhere.is_relative_to(machine.root / "tmp")
    assert NativeLibrary("vmm_alloc").load()._name == str(elsewhere)


@pytest.mark.parametrize("damage", ["cut short", "one byte", "no checksum", "a folder"])
@in_child("simulated")
def test_a_damaged_cache_is_made_anew(damage):
    machine = Machine()
    job()
    machine.take_linked()
    for path in list(machine.root.glob("cache/**/*.so")):
        data = path.read_bytes()
        if damage == "no checksum":
            path.with_suffix(".sha256").unlink()
        elif damage == "a folder":
            path.unlink()
            path.mkdir()
        else:
            path.write_bytes(data[:9000] + (b"" if damage == "cut short" else bytes([data[9000] ^ 1]) + data[9001:]))
    backend, ram, (message,) = job()
    assert (backend, ram, machine.take_linked()) == ("mmgp", True, USED)
    assert message.count("damaged") == 1
    assert job() == ("mmgp", True, [])


@pytest.mark.parametrize(("has_core", "fallback"), [(True, "pluggable"), (False, "native")])
@in_child("simulated")
def test_with_no_compiler_the_job_runs_after_one_message(has_core, fallback):
    machine = Machine()
    if has_core:
        NativeLibrary("vmm_alloc").compile()
    machine.lose_compiler()
    backend, ram, (message,) = job()
    assert (backend, ram) == (fallback, False)
    assert message.count("No C++ compiler was found. Install g++, or set CXX.") == 1
    assert "RAM allocator is skipped" in message


@pytest.mark.parametrize(
    ("name", "message"),
    [("no-such", "CXX names no-such"), ("false", "This command failed"), ('g++ "', "[$]CXX could not be parsed")],
)
@in_child("simulated")
def test_a_bad_compiler_is_named(name, message):
    Machine()
    os.environ["CXX"] = name
    with pytest.raises(RuntimeError, match=f"libvmm_alloc.so is missing and could not be compiled. {message}"):
        mmgp.allocator.install()


@pytest.mark.parametrize("is_sound", [True, False])
@in_child("simulated")
def test_for_a_newer_pytorch_what_is_compiled_is_tried_first(is_sound):
    machine = Machine()
    sources.spec()["TORCH_RELEASES"] = {"2.7": {}}
    if not is_sound:
        shutil.copy(machine.root / "real/liboom_error.so", machine.root / "real/libvmm_backend.so")
    first = job()
    assert "libvmm_backend.so" in machine.take_linked()
    assert job() == first
    assert machine.take_linked() == []
    if is_sound:
        assert first == ("mmgp", True, [])
    else:
        backend, ram, (message,) = first
        assert (backend, ram) == ("pluggable", True)
        assert f"vmm_backend is written for PyTorch's releases 2.7 to 2.7, not {torch.__version__}" in message
        (verdict,) = machine.root.glob("cache/**/*.failed")
        assert str(verdict) in message
        assert "was built for another PyTorch or mmgp" in verdict.read_text()


@pytest.mark.parametrize("is_sound", [True, False])
@in_child("simulated")
def test_for_a_newer_pytorch_the_pager_is_tried_first_and_spill_works_without_it(is_sound):
    machine = Machine("pager")
    sources.spec()["TORCH_RELEASES"] = {"2.7": {}}
    if not is_sound:
        shutil.copy(machine.root / "real/liboom_error.so", machine.root / "real/libpager.so")
    mmgp.install()
    assert machine.take_linked() == USED
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mmgp.install(spill=True)
    assert machine.take_linked() == ["libpager.so"]
    assert mmgp.allocator.describe().endswith("to RAM." if is_sound else "to RAM, in place.")
    assert ["cannot have its pager" in str(each.message) for each in caught] == ([] if is_sound else [True])


@pytest.mark.parametrize("fits", ["yes", "another ABI", "it does not load"])
@in_child("simulated")
def test_the_packages_libraries_are_used_only_where_they_fit(fits):
    machine = Machine()
    libraries.PREBUILT = machine.root / "prebuilt"
    folder = libraries.PREBUILT / (
        f"{Torch.installed().abi}-old-abi" if fits == "another ABI" else Torch.installed().abi
    )
    shutil.copytree(machine.root / "real", folder)
    shutil.move(folder / "libvmm_alloc.so", libraries.PREBUILT)
    if fits == "it does not load":
        for path in folder.iterdir():
            path.write_text("for another system")
    assert job() == ("mmgp", True, [])
    assert machine.take_linked() == ([] if fits == "yes" else ["libram_alloc.so", "libvmm_backend.so"])


@pytest.mark.parametrize("name", ["vmm_backend", "oom_error", "ram_alloc", "pager"])
@in_child("simulated")
def test_a_library_under_another_releases_name_is_refused(name):
    from mmgp.native import backend, oom_error, pager, ram_alloc, vmm_alloc

    machine = Machine("pager")
    other = dataclasses.replace(Torch.installed(), version="2.8.0")
    libraries.PREBUILT = machine.root / "prebuilt"
    shutil.copytree(machine.root / "real", libraries.PREBUILT / other.abi)
    loaders = {
        "vmm_backend": lambda torch: backend.Backend(torch, vmm_alloc.Library()),
        "oom_error": oom_error.load_oom_error,
        "pager": lambda torch: pager.PagerLibrary(torch, vmm_alloc.Library()),
        "ram_alloc": ram_alloc.load_ram_alloc,
    }
    with pytest.raises(RuntimeError, match="was built for another PyTorch"):
        loaders[name](other)


@pytest.mark.parametrize(
    ("version", "cxx11_abi", "expected"),
    [
        ("2.10.0", True, "torch2.10"),
        ("2.7.1+cu128", True, "torch2.7"),
        ("2.13.0+cpu", True, "torch2.13"),
        ("2.6.0+cu124", False, "torch2.6-old-abi"),
        ("2.12.0.dev20260301+cu130", True, None),
        ("2.8.0a0+5228986c39.nv25.06", True, None),
        ("2.8.0+rocm6.4", True, None),
    ],
)
def test_only_an_official_release_gets_prebuilt_libraries(version, cxx11_abi, expected):
    assert Torch(version, None, False, cxx11_abi, Path()).abi == expected
