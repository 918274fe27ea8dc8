"""Warnings about the set-up. One cause can affect several parts, so the warnings of one call are merged."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_gathered: ContextVar[list[str] | None] = ContextVar("gathered", default=None)


def tell(text: str) -> None:
    if (texts := _gathered.get()) is None:
        warnings.warn(text, RuntimeWarning, stacklevel=2)
    else:
        texts.append(text)


@contextmanager
def gathered() -> Iterator[None]:
    """Merges warnings into one without repeats, issued as the outermost scope ends, at its function's caller."""
    if _gathered.get() is not None:
        yield
        return
    texts: list[str] = []
    token = _gathered.set(texts)
    try:
        yield
    finally:
        _gathered.reset(token)
        if sentences := [sentence for text in texts for sentence in re.split(r"(?<=\.) (?=[A-Z])", text)]:
            warnings.warn(" ".join(dict.fromkeys(sentences)), RuntimeWarning, stacklevel=4)


@contextmanager
def held(texts: list[str]) -> Iterator[None]:
    """Adds the warnings' texts to the list instead of issuing them."""
    token = _gathered.set(texts)
    try:
        yield
    finally:
        _gathered.reset(token)
