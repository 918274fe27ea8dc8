"""Reads traces: text with one event a line, or one of PyTorch's snapshots. docs/commands.md gives the format."""

import codecs
import gzip
import heapq
import io
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mmgp.replay import snapshot
from mmgp.sizes import LARGEST

HEADER, VERSION = "mmgp-trace", 3

# For each version and kind of line, this gives the fields and how many of them are required.
_FIELDS = {1: {"a": (("id", "size", "stream"), 3), "f": (("id",), 1)}}
_FIELDS[2] = {
    "a": (("id", "size", "stream", "pool"), 3),
    "f": (("id",), 1),
    "r": (("id", "stream"), 2),
    "p": (("pool",), 1),
    "s": (("stream", "device"), 2),
}
_USE_FIELDS = {
    "o": ("number", "device", "operator", "kind", "skipped"),
    "u": ("id", "slot", "flags"),
    "x": ("id",),
    "e": ("number",),
    "t": ("number", "cpu", "gap", "busy", "idle"),
}
_FIELDS[3] = _FIELDS[2] | {kind: (names, len(names)) for kind, names in _USE_FIELDS.items()}
_LARGEST = {"size": LARGEST, "kind": 3, "flags": 7, "idle": 1} | dict.fromkeys(
    ("operator", "skipped", "slot"), 2**32 - 1
)
_LARGEST |= dict.fromkeys(("cpu", "gap", "busy"), 2**60)
_BUNDLED = Path(__file__).with_name("traces")
_GZIP_MAGIC = b"\x1f\x8b"
_LONGEST_LINE = 4096
_CHARACTERS_SHOWN = 60


class TraceError(ValueError):
    pass


class Event(NamedTuple):
    line: int
    id: int
    size: int | None = None  # The size is None for a free.
    stream: int = 0


class StreamUse(NamedTuple):
    """A call of `record_stream`."""

    line: int
    id: int
    stream: int


class PoolRelease(NamedTuple):
    line: int
    pool: int


class Use(NamedTuple):
    """One of the lines that tell of operators: its letter, and its numbers."""

    line: int
    kind: str
    numbers: tuple[int, ...]


Step = Event | StreamUse | PoolRelease


@dataclass
class Trace:
    events: list[Event] = field(default_factory=list)
    peak_live: int = 0  # This counts requested bytes, on the GPU that has the most.
    other_steps: list[StreamUse | PoolRelease] = field(default_factory=list)
    # This maps an allocation's line to its pool. The main pool is 0.
    pools: dict[int, int] = field(default_factory=dict)
    devices: dict[int, int] = field(default_factory=dict)  # This maps a stream to its device, which is 0 by default.
    uses: list[Use] = field(default_factory=list)

    def steps(self) -> Iterable[Step]:
        return heapq.merge(self.events, self.other_steps, key=lambda step: step.line)


def bundled_traces() -> dict[str, Path]:
    return _traces_in(_BUNDLED)


def bundled_traces_with_uses() -> dict[str, Path]:
    """Returns second recordings of some of the bundled jobs, which also tell when tensors are used."""
    return _traces_in(_BUNDLED / "with_uses")


def _traces_in(folder: Path) -> dict[str, Path]:
    return {path.name.split(".")[0]: path for path in sorted(folder.glob("*.trace.gz"))}


def read_trace(path: Path) -> Trace:
    """Reads a trace. Raises TraceError, with the line, for an impossible history, and OSError if there is no file."""
    trace, version = Trace(), 1
    allocations: dict[int, tuple[int, int]] = {}  # Each value is a device and a size.
    live: Counter[int] = Counter()  # This counts the live bytes on each device.
    for index, (number, line) in enumerate(_lines(path)):
        try:
            if index == 0 and line.split()[0] == HEADER:
                version = _version(line)
                continue
            kind, fields = _parse(line, version)
            if "id" in fields and (kind == "a") == (fields["id"] in allocations):
                raise ValueError(f"allocation {fields['id']} is {'already' if kind == 'a' else 'not'} live")
        except ValueError as error:
            raise TraceError(f"{path}, line {number}: {error}: {line.strip()[:_CHARACTERS_SHOWN]!r}") from None
        if kind == "a":
            trace.events.append(Event(number, fields["id"], fields["size"], fields["stream"]))
            if fields.get("pool"):
                trace.pools[number] = fields["pool"]
            device, size = allocations[fields["id"]] = trace.devices.get(fields["stream"], 0), fields["size"]
            live[device] += size
            trace.peak_live = max(trace.peak_live, live[device])
        elif kind == "f":
            trace.events.append(Event(number, fields["id"]))
            device, size = allocations.pop(fields["id"])
            live[device] -= size
        elif kind in _USE_FIELDS:
            trace.uses.append(Use(number, kind, tuple(fields.values())))
        elif kind == "s":
            trace.devices[fields["stream"]] = fields["device"]
        else:
            trace.other_steps.append(StreamUse(number, **fields) if kind == "r" else PoolRelease(number, **fields))
    return trace


def _version(line: str) -> int:
    known = {f"{HEADER} {version}": version for version in _FIELDS}
    if (header := " ".join(line.split())) not in known:
        raise ValueError(f"this mmgp reads traces up to version {VERSION}")
    return known[header]


def _parse(line: str, version: int) -> tuple[str, dict[str, int]]:
    kind, *words = line.split()
    if kind == "cut" and version > 1:
        raise ValueError("the recording could not keep up with the job. Remove this line to replay what came before")
    names, needed = _FIELDS[version].get(kind, ((), 1))
    if not needed <= len(words) <= len(names) or len(line) >= _LONGEST_LINE:
        if version > 2 and kind in _USE_FIELDS:
            raise ValueError(f"expected `{kind} {' '.join(names).upper()}`")
        others = ", `r ID STREAM`, `p POOL`, `s STREAM DEVICE`" if version > 1 else ""
        raise ValueError(f"expected `a ID BYTES STREAM`{others} or `f ID`")
    if not all(word.isascii() and word.isdigit() for word in words):
        raise ValueError("expected whole numbers from 0 up")
    fields = dict(zip(names, map(int, words), strict=False))
    for name, number in fields.items():
        if number > _LARGEST.get(name, number):
            raise ValueError(
                f"the {name} is too large" if name == "size" else f"{name.upper()} is at most {_LARGEST[name]}"
            )
    return kind, fields


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields the lines that are not blank. It detects gzip by the content, not the name, and can read a pipe."""
    number = 0
    with path.open("rb") as file:
        try:
            data = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            if data.peek(1).startswith(snapshot.MAGIC):
                yield from enumerate(_from_a_snapshot(path, data))
                return
            wide = data.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            with io.TextIOWrapper(data, "utf-16" if wide else "utf-8-sig", errors="replace") as text:
                for number, line in enumerate(iter(lambda: text.readline(_LONGEST_LINE), ""), 1):
                    if not line.isspace():
                        yield number, line
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise TraceError(f"{path}, line {number + 1}: the gzip data is damaged or cut short ({error})") from None


def _from_a_snapshot(path: Path, data: Any) -> list[str]:
    try:
        return [f"{HEADER} {VERSION}", *snapshot.lines_of(data)]
    except ValueError as error:
        raise TraceError(f"{path}: {error}") from None
