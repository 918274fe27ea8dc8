import gc
import os
import shutil
import signal
import tempfile

import pytest

# A shell starts a background job with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """Keeps the imported libraries' objects out of the tests' many garbage collections."""
    gc.freeze()


@pytest.fixture(autouse=True)
def runtime_folder(monkeypatch):
    """Keeps each test's agents and dashboards apart from all others. A socket's path must be short."""
    folder = tempfile.mkdtemp(prefix="mmgp-test-", dir="/tmp" if os.name == "posix" else None)
    monkeypatch.setenv("MMGP_RUNTIME_DIR", folder)
    monkeypatch.setenv("MMGP_DASHBOARD_STAY", "0")
    yield folder
    shutil.rmtree(folder, ignore_errors=True)
