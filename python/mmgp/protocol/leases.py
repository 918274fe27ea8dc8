"""Who keeps the dashboard's server alive: each holds a connection to its socket, and sends one byte on leaving."""

import os
from pathlib import Path
from typing import Any

SOCKET, URL = ".dashboard", ".url"
BYE, CRASH = b"b", b"c"  # A connection that ends with neither was killed.


def lock(place: Path, waits: bool = True) -> Any:
    """Returns the lock for joining, starting or ending a server. Without `waits`, it may raise TimeoutError."""
    from filelock import FileLock

    return FileLock(place / "dashboard.lock", timeout=-1 if waits else 0)


def seconds_after_a_crash() -> float:
    try:
        return max(float(os.environ.get("MMGP_DASHBOARD_STAY", "")), 0)
    except ValueError:
        return 600


def stay_notice(url: str) -> str:
    seconds = seconds_after_a_crash()
    length = f"{seconds / 60:g} minutes" if seconds >= 120 else f"{seconds:g} seconds"
    return f"mmgp: the job has crashed, so the dashboard stays for {length}, at {url}"
