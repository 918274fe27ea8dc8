"""Who keeps the dashboard's server alive: each holds a connection to its socket, and sends one byte on leaving."""

import math
import os
from pathlib import Path
from typing import Any

SOCKET, URL = ".dashboard", ".url"
BYE, CRASH = b"b", b"c"  # A connection that ends with neither was killed.
_USUAL_STAY, _LONGEST_STAY = 600, 365 * 86_400  # These are in seconds.


def lock(place: Path, waits: bool = True) -> Any:
    """Returns the lock for joining, starting or ending a server. Without `waits`, it may raise TimeoutError."""
    from filelock import FileLock

    return FileLock(place / "dashboard.lock", timeout=-1 if waits else 0)


def seconds_after_a_crash() -> float:
    try:
        seconds = float(os.environ.get("MMGP_DASHBOARD_STAY", ""))
    except ValueError:
        return _USUAL_STAY
    return _USUAL_STAY if math.isnan(seconds) else min(max(seconds, 0), _LONGEST_STAY)


def stay_notice(url: str) -> str:
    seconds = seconds_after_a_crash()
    unit, scale = next(each for each in (("days", 86_400), ("minutes", 60), ("seconds", 0)) if seconds >= 2 * each[1])
    return f"mmgp: the process has failed, so the dashboard stays for {seconds / (scale or 1):g} {unit}, at {url}"
