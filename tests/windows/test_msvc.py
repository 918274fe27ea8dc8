"""Finding MSVC and calling it, with batch files in its place."""

import pytest

from mmgp.native import compiler, sources
from mmgp.native.compiler import msvc

# It notes its arguments, and makes the file that /Fe names.
TOOL = """@echo off
echo %~n0 %STUDIO_MARK% %* >> "%~dp0calls-%RANDOM%%RANDOM%.txt"
:next
set "word=%~1"
if "%word:~0,3%"=="/Fe" echo linked> "%word:~3%"
shift
if not "%~1"=="" goto next
"""


@pytest.fixture
def studio(tmp_path, monkeypatch):
    root = tmp_path / "Visual Studio"
    tools = root / "VC/Auxiliary/Build"
    tools.mkdir(parents=True)
    (tmp_path / "vswhere.bat").write_text(f"@echo {root}\n")
    (tools / "vcvars64.bat").write_text(f'@echo Welcome\n@set "PATH={tools};%PATH%"\n@set STUDIO_MARK=x64\n')
    for name in ("cl", "lib"):
        (tools / f"{name}.bat").write_text(TOOL)
    monkeypatch.setattr(msvc, "_VSWHERE", str(tmp_path / "vswhere.bat"))
    monkeypatch.setattr(compiler, "_MOST_JOBS", 1)
    for name in ("CXX", "VSCMD_ARG_TGT_ARCH"):
        monkeypatch.delenv(name, raising=False)
    return tools


def test_the_backend_is_compiled_in_visual_studios_environment(studio, tmp_path):
    inputs = compiler.Inputs(links=[tmp_path / "vmm_alloc.dll", tmp_path / "c10.dll"])
    compiler.compile_library(sources.components(), "vmm_backend", tmp_path / "vmm_backend.dll", inputs)
    assert (tmp_path / "vmm_backend.dll").read_text().strip() == "linked"
    calls = [line for path in studio.glob("calls-*") for line in path.read_text().splitlines()]
    assert {tuple(line.split()[:2]) for line in calls} == {("cl", "x64"), ("lib", "x64")}
    assert any("/std:c++20" in line and "/EHc-" in line and "/MD" in line for line in calls)
    assert any("/LD" in line and "vmm_alloc.lib" in line and "c10.lib" in line for line in calls)


def test_the_import_library_names_only_what_vmm_alloc_exports(studio, tmp_path, core):
    compiler.find_compiler().linkable(core.library.path, sources.components(), tmp_path)
    _, _, *names = (tmp_path / "vmm_alloc.def").read_text().splitlines()
    assert {"mmgp_allocate", "mmgp_set_waiver", "mmgp_set_autograd_probe", "mmgp_begin_operator"} <= set(names)
    assert all(hasattr(core.library.functions, name) for name in names)


def test_without_it_the_message_says_what_to_install(studio, monkeypatch):
    (studio / "vcvars64.bat").unlink()
    monkeypatch.setenv("PATH", str(studio.parent))
    with pytest.raises(compiler.NoCompilerError, match="Build Tools"):
        compiler.find_compiler()
