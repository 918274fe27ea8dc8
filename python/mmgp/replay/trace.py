"""Reads traces: text with one event a line, `a ID BYTES STREAM` for an allocation and `f ID` for a free."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mmgp.sizes import LARGEST

_GZIP_MAGIC = b"\x1f\x8b"
_LONGEST_LINE = 4096
_CHARACTERS_SHOWN = 60


class TraceError(ValueError):
    pass


class Event(NamedTuple):
    line: int
    id: int
    size: int | None = None  # None for a free.
    stream: int = 0


@dataclass
class Trace:
    events: list[Event] = field(default_factory=list)
    peak_live: int = 0  # Requested bytes.


def bundled_traces() -> dict[str, Path]:
    return {path.name.split(".")[0]: path for path in sorted(Path(__file__).with_name("traces").glob("*.trace.gz"))}


def read_trace(path: Path) -> Trace:
    """Raises TraceError, with the line, for anything that is not a possible history; OSError if there is no file."""
    trace = Trace()
    sizes: dict[int, int] = {}
    live = 0
    for number, line in _lines(path):
        try:
            event = _parse(number, line)
            if (event.size is None) != (event.id in sizes):
                raise ValueError(f"allocation {event.id} is {'not' if event.size is None else 'already'} live")
        except ValueError as error:
            raise TraceError(f"{path}, line {number}: {error}: {line.strip()[:_CHARACTERS_SHOWN]!r}") from None
        if event.size is None:
            live -= sizes.pop(event.id)
        else:
            sizes[event.id] = event.size
            live += event.size
            trace.peak_live = max(trace.peak_live, live)
        trace.events.append(event)
    return trace


def _parse(number: int, line: str) -> Event:
    kind, *words = line.split()
    if (kind, len(words)) not in (("a", 3), ("f", 1)) or len(line) >= _LONGEST_LINE:
        raise ValueError("expected `a ID BYTES STREAM` or `f ID`")
    if not all(word.isascii() and word.isdigit() for word in words):
        raise ValueError("expected whole numbers from 0 up")
    event = Event(number, *map(int, words))
    if (event.size or 0) > LARGEST:
        raise ValueError("the size is too large")
    return event


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank. The content says whether a file is gzipped, not its name, and a pipe will do."""
    number = 0
    with path.open("rb") as file:
        try:
            data = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            wide = data.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            with io.TextIOWrapper(data, "utf-16" if wide else "utf-8-sig", errors="replace") as text:
                for number, line in enumerate(iter(lambda: text.readline(_LONGEST_LINE), ""), 1):
                    if not line.isspace():
                        yield number, line
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise TraceError(f"{path}, line {number + 1}: the gzip data is damaged or cut short ({error})") from None
