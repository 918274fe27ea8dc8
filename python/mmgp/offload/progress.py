"""Shows a progress bar for work that turns out to take long."""

from typing import Any

SECONDS_BEFORE_A_BAR = 1.0


def progress(what: str, nbytes: int, is_verbose: bool = True) -> Any:
    """Returns a context manager whose `update(nbytes)` advances the bar."""
    from tqdm.auto import tqdm

    units = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
    return tqdm(desc=what, total=nbytes, disable=not is_verbose, delay=SECONDS_BEFORE_A_BAR, leave=False, **units)
