"""Rules for the tests themselves."""

import ast
import re
from collections import Counter

from isolation import ROOT

FILES = sorted((ROOT / "tests").rglob("*.py"))
MODULES = Counter(path.stem for path in FILES if path.stem.startswith("test_"))


def imported_names(source: str) -> set[str]:
    """Strings are searched too, because many tests hand a script to another process."""
    found: set[str] = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            found.update(re.findall(r"\w+", ast.unparse(node)))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            found.update(re.findall(r"\b(?:import|from) (?:\w+[.,] ?)*(test_\w+)", node.value))
    return found


def test_nothing_imports_a_test_module() -> None:
    """What several tests share belongs in tests/support, or in a helper module beside them."""
    imports = {str(path): imported_names(path.read_text(encoding="utf-8")) & MODULES.keys() for path in FILES}
    assert {name: found for name, found in imports.items() if found} == {}


def test_each_form_of_import_is_seen() -> None:
    for form in ("import {}", "from {} import x", "from tests.host import {}", "run('import os, {}')"):
        assert "test_other" in imported_names(form.format("test_other"))


def test_no_two_test_modules_have_one_name() -> None:
    """The folders are not packages, so pytest and `in_child` import each module by its file's name alone."""
    assert [name for name, count in MODULES.items() if count > 1] == []
