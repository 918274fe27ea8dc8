"""The lines of a trace, in each version of the format. docs/commands.md describes them."""

import math
import operator

from mmgp.replay import limits
from mmgp.sizes import LARGEST

HEADER, VERSION = "mmgp-trace", 4
END, OUT_OF_MEMORY = "end", "oom"
FIRST_VERSION_WITH_AN_END = 4

Line = tuple[int, str, tuple[int, ...]]  # These are the line's number, its first word and its other words.

USE_FIELDS = {
    "o": ("number", "device", "operator", "kind", "skipped"),
    "u": ("id", "slot", "flags"),
    "x": ("id",),
    "e": ("number",),
    "t": ("number", "cpu", "gap", "busy", "idle"),
}
_LARGEST = {"bytes": LARGEST, "kind": 3, "flags": 7, "idle": 1}
_LARGEST |= dict.fromkeys(("operator", "skipped", "slot"), 2**32 - 1) | dict.fromkeys(("cpu", "gap", "busy"), 2**60)


class TraceError(ValueError):
    """A file is not a trace or a snapshot that can be replayed."""


class _Form:
    """The fields of one kind of line, of which the last few may be optional."""

    def __init__(self, *names: str, optional: int = 0) -> None:
        self.names = names
        self.counts = range(len(names) - optional, len(names) + 1)
        self.largest = [_LARGEST.get(name, math.inf) for name in names]


_FORMS = {1: {"a": _Form("id", "bytes", "stream"), "f": _Form("id")}}
_FORMS[2] = {
    "a": _Form("id", "bytes", "stream", "pool", optional=1),
    "f": _Form("id"),
    "r": _Form("id", "stream"),
    "p": _Form("pool"),
    "s": _Form("stream", "device"),
}
_FORMS[3] = _FORMS[2] | {kind: _Form(*names) for kind, names in USE_FIELDS.items()}
_FORMS[4] = _FORMS[3] | {OUT_OF_MEMORY: _Form("bytes", "device"), END: _Form()}


def version_in(header: str) -> int:
    known = {f"{HEADER} {version}": version for version in _FORMS}
    if (words := " ".join(header.split())) not in known:
        raise ValueError(f"this mmgp reads traces up to version {VERSION}")
    return known[words]


def parse(text: str, version: int) -> tuple[str, tuple[int, ...]]:
    """Returns the kind of a line that is not blank, and its numbers. Raises ValueError if it is malformed."""
    kind, *words = text.split()
    form = _FORMS[version].get(kind)
    if len(text) >= limits.LINE_LENGTH:
        raise ValueError(f"a line must be shorter than {limits.LINE_LENGTH:,} characters")
    if form is None or len(words) not in form.counts:
        raise ValueError(_complaint(kind, version))
    digits = "".join(words)
    if words and not (digits.isascii() and digits.isdigit()):
        raise ValueError("expected whole numbers from 0 up")
    numbers = tuple(map(int, words))
    if any(map(operator.gt, numbers, form.largest)):
        name = next(
            name for name, number, most in zip(form.names, numbers, form.largest, strict=False) if number > most
        )
        raise ValueError("the size is too large" if name == "bytes" else f"{name.upper()} is at most {_LARGEST[name]}")
    return kind, numbers


def _complaint(kind: str, version: int) -> str:
    if kind == "cut" and version > 1:
        return "the recording could not keep up with the job. Remove this line to replay what came before"
    if kind in _FORMS[version] and kind not in _FORMS[2]:
        return f"expected `{' '.join([kind, *map(str.upper, _FORMS[version][kind].names)])}`"
    others = ", `r ID STREAM`, `p POOL`, `s STREAM DEVICE`" if version > 1 else ""
    return f"expected `a ID BYTES STREAM`{others} or `f ID`"
