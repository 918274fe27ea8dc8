"""The facts that are written down in more than one place."""

import collections
import ctypes
import re

import mmgp
import mmgp_dashboard
from isolation import ROOT
from mmgp.native import compiler, ram_alloc
from mmgp.native.oom_error import load_oom_error
from mmgp.native.pager import PagerLibrary
from mmgp.native.pytorch import Torch
from mmgp.native.vmm_alloc import Library

COMPONENTS = ROOT / "components"
_UNLISTED = [COMPONENTS / folder for folder in ("base/testing", "base/torch", "vmm_alloc/testing")]
SOURCES = [
    path for path in COMPONENTS.rglob("*.cpp") if not path.stem.endswith("_test") and path.parent not in _UNLISTED
]


def test_the_spec_lists_every_source():
    spec = compiler.read_spec(COMPONENTS)
    listed = [COMPONENTS / folder / name for folder, names in spec["SOURCES"].items() for name in names]
    assert sorted(listed) == sorted(path for path in SOURCES if not path.stem.endswith("_windows"))
    assert {folder for library in spec["LIBRARIES"].values() for folder in library["folders"]} == set(spec["SOURCES"])


def test_no_class_is_spread_over_several_source_files():
    files = collections.defaultdict(set)
    for path in SOURCES:
        for name in re.findall(r"^(?:\w[^(=\n]*? )?([A-Z]\w*)::~?\w+\(", path.read_text(), re.MULTILINE):
            files[path.parent, name].add(re.sub("_(linux|windows)$", "", path.stem))
    assert files[COMPONENTS / "vmm_alloc/core/device", "Device"] == {"device"}
    assert {key: stems for key, stems in files.items() if len(stems) > 1} == {}


def test_each_changelog_starts_with_the_present_version():
    oom_error = load_oom_error(Torch.installed()).mmgp_oom_error_version
    oom_error.restype = ctypes.c_char_p
    native = [(COMPONENTS / "vmm_alloc", Library().version), (COMPONENTS / "oom_error", oom_error().decode())]
    native.append((COMPONENTS / "ram_alloc", ram_alloc.load_ram_alloc(Torch.installed()).mmgp_ram_version().decode()))
    native.append((COMPONENTS / "pager", PagerLibrary(Torch.installed(), Library()).version))
    for folder, version in [(ROOT, mmgp.__version__), (ROOT / "dashboard", mmgp_dashboard.__version__), *native]:
        assert re.findall(r"^## (\S+)", (folder / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == version
