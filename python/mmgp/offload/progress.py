"""A progress bar, for work that turns out to be long."""

from typing import Any

SECONDS_BEFORE_A_BAR = 1.0


def progress(what: str, nbytes: int, is_verbose: bool = True) -> Any:
    """A context manager with `update(nbytes)`."""
    from tqdm.auto import tqdm

    units = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
    return tqdm(desc=what, total=nbytes, disable=not is_verbose, delay=SECONDS_BEFORE_A_BAR, leave=False, **units)
