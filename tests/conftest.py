import os
import shutil
import tempfile

import pytest


@pytest.fixture(autouse=True)
def runtime_folder(monkeypatch):
    """Keeps each test's agents and dashboards apart from all others. A socket's path must be short."""
    folder = tempfile.mkdtemp(prefix="mmgp-test-", dir="/tmp" if os.name == "posix" else None)
    monkeypatch.setenv("MMGP_RUNTIME_DIR", folder)
    monkeypatch.setenv("MMGP_DASHBOARD_STAY", "0")
    yield folder
    shutil.rmtree(folder, ignore_errors=True)
