"""Events as JSON and as Markdown."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mmgp.sizes import GIB

_SIZES = ("ram_private", "ram_resident", "vram_allocated", "vram_reserved")
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~#!$]|(?<=\w):(?=//)|(?<=www)\.")
_LONGEST_TEXT = 2000


def as_json(entries: Iterable[Mapping[str, Any]], t0: float) -> list[dict[str, Any]]:
    """Converts events for JSON. `time_s` counts from `t0`, `size` becomes `gb`, and other sizes become `NAME_gb`."""
    rows = []
    for entry in entries:
        row: dict[str, Any] = {"time_s": round(entry["t"] - t0, 4)}
        for name, value in entry.items():
            if name in (*_SIZES, "size") and isinstance(value, int):
                row["gb" if name == "size" else f"{name}_gb"] = round(value / GIB, 6)
            elif name != "t":
                row.setdefault(name, _plain(value))
        rows.append(row)
    return rows


def timeline_json(entries: Sequence[Mapping[str, Any]], top: int = 150) -> str:
    """Renders the result of `as_json` as a Markdown table of at most `top` rows.

    Consecutive unpins by one owner share a row.
    """
    rows: list[dict[str, Any]] = []
    for entry in entries:
        last = rows[-1] if rows else {}
        if entry["kind"] == last.get("kind") == "unpin" and entry.get("owner") == last.get("owner"):
            sums = {name: last.get(name, 0) + entry.get(name, 0) for name in ("blocks", "gb")}
            rows[-1] = {**entry, **sums, "time_s": last["time_s"]}
        else:
            rows.append(dict(entry))
    cells = [
        [f"{row['time_s']:.3f}", row["kind"], _text_of(row), *(_gib(row.get(f"{name}_gb")) for name in _SIZES)]
        for row in rows[: max(top, 0)]
    ]
    header = ["Time (s)", "Kind", "Event", "Private RAM", "Resident RAM", "VRAM allocated", "VRAM reserved"]
    left_out = len(rows) - len(cells)
    return table(header, cells) + (
        f"\n\n{left_out} more {'row is' if left_out == 1 else 'rows are'} left out." * bool(left_out)
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *([escape(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def escape(value: object) -> str:
    """Returns the value as one line that neither Markdown nor a terminal will interpret."""
    text = "".join(each if each.isprintable() else " " for each in str(value))
    return _MARKUP.sub(lambda found: found[0] if _is_inert(text, found.start()) else "\\" + found[0], text)


def clean(text: str) -> str:
    """Shortens the text and makes it valid UTF-8, which a file's name need not be."""
    return text[:_LONGEST_TEXT].encode(errors="replace").decode()


def _is_inert(text: str, index: int) -> bool:
    """Returns whether Markdown ignores this character, as it does an underscore inside a word."""
    return text[index] == "_" and 0 < index < len(text) - 1 and text[index - 1].isalnum() and text[index + 1].isalnum()


def _text_of(row: Mapping[str, Any]) -> object:
    if row["kind"] == "unpin" and row.keys() >= {"owner", "blocks", "gb"}:
        return f"{row['owner']}: {row['blocks']} blocks, {row['gb']:.2f} GiB"
    return row["text"]


def _gib(value: float | None) -> str:
    return "" if value is None else f"{value:.2f} GiB"


def _plain(value: object, depth: int = 2) -> Any:
    """Converts any value that a caller has recorded into one that JSON can hold."""
    if value is None or isinstance(value, bool | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if depth and isinstance(value, list | tuple):
        return [_plain(each, depth - 1) for each in value[:100]]
    if isinstance(value, str | float):
        return clean(str(value))
    return f"<{type(value).__name__}>"
