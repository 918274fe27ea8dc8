"""Has the C++ compiler check Python's declarations of the native functions, structures and enums."""

import ast
import ctypes
import enum
import re
import subprocess
from collections.abc import Iterator, Sequence
from ctypes import POINTER, c_double, c_int32, c_int64, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import pytest

from isolation import ROOT
from mmgp.native import abi, backend, compiler, ledger_abi, oom_error, pager, paging_abi, ram_alloc

COMPONENTS = ROOT / "components"
PACKAGE = Path(abi.__file__).parents[1]
HEADERS = (
    "vmm_alloc/api/vmm_alloc.h",
    "vmm_alloc/api/plugin.h",
    "vmm_alloc/api/ledger.h",
    "vmm_alloc/api/paging.h",
    "pager/pager.h",
    "ram_alloc/torch/ram_alloc.h",
    "oom_error/oom_error.h",
)
FUNCTIONS = {
    **abi.VERSION_FUNCTIONS,
    **abi.FUNCTIONS,
    **ledger_abi.FUNCTIONS,
    **backend.FUNCTIONS,
    **oom_error.FUNCTIONS,
    **pager.FUNCTIONS,
    **paging_abi.FUNCTIONS,
    **ram_alloc.FUNCTIONS,
}
ENUM_PREFIXES = {
    abi.Result: "MMGP_",
    abi.Spill: "MMGP_SPILL_",
    abi.Notice: "MMGP_NOTICE_",
    abi.Likeness: "MMGP_",
    ledger_abi.Role: "MMGP_ROLE_",
    ledger_abi.When: "MMGP_WHEN_",
    pager.Method: "MMGP_",
    paging_abi.Claim: "MMGP_CLAIM_",
    paging_abi.Paging: "MMGP_PAGING_",
    ram_alloc.RamCause: "MMGP_RAM_",
}
SCALARS = {
    None: "void",
    c_void_p: "void*",
    ctypes.py_object: "void*",
    ctypes.c_char_p: "char*",
    c_double: "double",
    c_int32: "int32_t",
    c_int64: "int64_t",
    ctypes.c_uint32: "uint32_t",
    c_uint64: "uint64_t",
}


def declared(base: type) -> list[Any]:
    return [each for each in base.__subclasses__() if each.__module__.startswith("mmgp.native.")]


def c_type(kind: Any) -> str:
    """Spells a ctypes type in C++. A class such as RamStats is mmgp_ram_stats there."""
    if kind in SCALARS:
        return SCALARS[kind]
    if issubclass(kind, ctypes._Pointer):
        return f"{c_type(kind._type_)}*"
    if issubclass(kind, ctypes._CFuncPtr):
        return f"std::add_pointer_t<{function_type([kind._restype_, *kind._argtypes_])}>"
    return "mmgp" + re.sub("[A-Z]", lambda match: "_" + match[0].lower(), kind.__name__)


def function_type(signature: Sequence[Any]) -> str:
    result, *parameters = map(c_type, signature)
    return f"{result}({', '.join(parameters)})"


def function_check(name: str, signature: Sequence[Any]) -> str:
    return f'static_assert(SameAbi<decltype({name}), {function_type(signature)}>::value, "{name} differs");'


def structure_checks(structure: Any) -> Iterator[str]:
    name = c_type(structure)
    yield f'static_assert(sizeof({name}) == {ctypes.sizeof(structure)}, "{name} differs");'
    for field, kind in structure._fields_:
        same_place = f"offsetof({name}, {field}) == {getattr(structure, field).offset}"
        same_type = f"same_abi<decltype({name}::{field}), {c_type(kind)}>()"
        yield f'static_assert({same_place} && {same_type}, "{name} differs");'


def enum_checks(kind: Any, prefix: str) -> Iterator[str]:
    for member in kind:
        yield f'static_assert({prefix}{member.name} == {member.value}, "{c_type(kind)} differs");'
    # The compiler rejects this switch if C has a member that Python lacks.
    cases = "".join(f"case {prefix}{member.name}: " for member in kind)
    yield f"void cover({c_type(kind)} value) {{ switch (value) {{ {cases}break; }} }}"


def backend_declarations() -> list[str]:
    """The backend's entry points have no header, and their source needs PyTorch's, so their first lines are copied."""
    text = "".join(path.read_text() for path in (COMPONENTS / "vmm_alloc/torch").rglob("*.cpp"))
    found = re.findall(r"^MMGP_API ([^(]*\bmmgp_backend_\w+\([^)]*\))", text, re.MULTILINE)
    return ["namespace c10 { struct StorageImpl; }", *(f"{each};" for each in found)]


def compiler_errors(checks: Sequence[str]) -> str:
    includes = [*(COMPONENTS / name for name in HEADERS), Path(__file__).with_name("same_abi.h")]
    program = "\n".join([*(f'#include "{path}"' for path in includes), *backend_declarations(), *checks])
    options = ["-std=c++17", "-fsyntax-only", "-Werror=switch", f"-I{ROOT}", "-xc++", "-"]
    result = subprocess.run(
        [*compiler.find_compiler().command, *options], input=program, capture_output=True, text=True
    )
    return f"status {result.returncode}: {result.stderr}" if result.returncode else ""


def test_the_signatures_match() -> None:
    assert compiler_errors([function_check(*each) for each in FUNCTIONS.items()]) == ""


def test_the_structures_match() -> None:
    structures = declared(ctypes.Structure)
    assert {abi.Counters, pager.Interpreter, paging_abi.Record, ram_alloc.RamStats} <= set(structures)
    assert compiler_errors([check for each in structures for check in structure_checks(each)]) == ""


def test_the_enums_and_the_abi_numbers_match() -> None:
    assert set(declared(enum.IntEnum)) == set(ENUM_PREFIXES)
    numbers = {"MMGP_VMM_ABI": abi.NUMBER, "MMGP_RAM_ABI": ram_alloc.ABI, "MMGP_OOM_ERROR_ABI": oom_error.ABI}
    numbers |= {"MMGP_PAGER_ABI": pager.ABI, "MMGP_CLAIM_OF_THE_MODULE": pager.CLAIM_OF_THE_MODULE}
    checks = [check for each in ENUM_PREFIXES.items() for check in enum_checks(*each)]
    assert compiler_errors([*checks, *(f"static_assert({name} == {value});" for name, value in numbers.items())]) == ""


@pytest.mark.parametrize(
    ("name", "signature"),
    [
        pytest.param("mmgp_set_limit", (abi.Result, c_void_p, c_uint64), id="missing parameter"),
        pytest.param("mmgp_set_limit", (abi.Result, c_void_p, c_double, c_uint64), id="swapped parameters"),
        pytest.param("mmgp_set_headroom", (abi.Result, c_void_p, c_int64), id="sign"),
        pytest.param("mmgp_set_headroom", (c_int32, c_void_p, c_uint64), id="unchecked result"),
        pytest.param("mmgp_get_ram_total", (abi.Result, c_void_p, POINTER(c_int32)), id="pointer's target"),
        pytest.param("mmgp_add_reclaim_hook", (abi.Result, c_void_p, abi.Listener), id="callback"),
        pytest.param("mmgp_ram_release", (c_int32,), id="result of ram_alloc"),
        pytest.param("mmgp_backend_adopt", (None, c_uint64), id="parameter of the backend"),
        pytest.param("mmgp_pager_set_mode", (ctypes.c_char_p, paging_abi.Claim), id="enum of the pager"),
    ],
)
def test_a_wrong_signature_is_caught(name: str, signature: Sequence[Any]) -> None:
    assert f"{name} differs" in compiler_errors([function_check(name, signature)])


def test_a_wrong_enum_or_field_is_caught() -> None:
    def errors(**members: int) -> str:
        return compiler_errors(list(enum_checks(enum.IntEnum("Likeness", members), "MMGP_")))

    class Pool(ctypes.Structure):
        _fields_ = (("first", c_uint64), ("second", c_double))

    assert "mmgp_likeness differs" in errors(APART=0, OVERLAPPING=2, SAME=1)
    assert "MMGP_SAME" in errors(APART=0, OVERLAPPING=1)
    assert "mmgp_pool differs" in compiler_errors(list(structure_checks(Pool)))


def test_only_the_native_package_calls_c_and_it_declares_every_call() -> None:
    """ctypes would accept an undeclared function, or surplus arguments, without a word."""
    called = set()
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Call) and (name := getattr(node.func, "attr", "")).startswith("mmgp_"):
                assert path.parent == PACKAGE / "native", f"{path} calls {name}"
                assert name in FUNCTIONS, f"{name} has no signature"
                if not any(isinstance(each, ast.Starred) for each in node.args):
                    assert len(node.args) == len(FUNCTIONS[name]) - 1, f"{path}:{node.lineno} calls {name} wrongly"
                called.add(name)
    assert called == set(FUNCTIONS)
