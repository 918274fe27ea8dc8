"""The environment variables that turn mmgp on and set it up. An empty one counts as unset."""

import os
from collections.abc import Callable
from typing import TypeVar

INSTALL, SPILL, VRAM_LIMIT, HEADROOM = "MMGP_INSTALL", "MMGP_SPILL", "MMGP_VRAM_LIMIT", "MMGP_HEADROOM"
VOUCH = "MMGP_VOUCH"
POOLS, BINDING, FOREIGN_CAPTURES = "MMGP_POOLS", "MMGP_BINDING", "MMGP_FOREIGN_CAPTURES"

T = TypeVar("T")

_FLAGS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def read(name: str, parse: Callable[[str], T]) -> T | None:
    """Parses a variable, or returns None if it is unset. A ValueError from `parse` gets the variable's name."""
    text = os.environ.get(name, "").strip()
    try:
        return parse(text) if text else None
    except ValueError as error:
        raise ValueError(f"The environment variable {name} is wrong: {error}.") from None


def rank() -> int | None:
    """Returns the rank that a launcher such as torchrun has given this process, if any."""
    text = os.environ.get("RANK", "")
    return int(text) if text.isdecimal() else None


def parse_flag(text: str) -> bool:
    if text.lower() not in _FLAGS:
        raise ValueError(f"{text!r} is neither 1 nor 0")
    return _FLAGS[text.lower()]
