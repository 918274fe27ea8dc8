"""Builds snapshots as PyTorch writes them, and runs `mmgp replay` on a file's content."""

import contextlib
import io
import json
import pickle
from pathlib import Path
from typing import Any, NamedTuple

from mmgp.cli import main
from mmgp.sizes import MIB

Entry = dict[str, Any]
FRAMES = [{"name": f"layer{depth}", "filename": "model.py", "line": 300 + depth} for depth in range(20)]


class Result(NamedTuple):
    status: int
    output: str
    error: str

    @property
    def answer(self) -> dict[str, Any]:
        return json.loads(self.output)


def replay(folder: Path, content: str | bytes, *options: str) -> Result:
    (path := folder / "input").write_bytes(content if isinstance(content, bytes) else content.encode())
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()) as error:
        status = main(["replay", str(path), *options])
    return Result(status, output.getvalue(), error.getvalue())


def alloc(number: int, mib: int) -> Entry:
    return {"action": "alloc", "addr": number << 40, "size": mib * MIB, "stream": 0, "frames": [*FRAMES]}


def free(number: int, mib: int) -> Entry:
    return {**alloc(number, mib), "action": "free_completed"}


def oom(mib: int) -> Entry:
    return {"action": "oom", "device_free": 0, "size": mib * MIB, "stream": 0, "frames": [*FRAMES]}


def segment(mib: int) -> Entry:
    """Returns a segment in a pool, with one block that is older than the history."""
    block = {"address": 99 << 40, "size": mib * MIB, "requested_size": mib * MIB, "state": "active_allocated"}
    place = {"device": 0, "address": 99 << 40, "total_size": mib * MIB}
    return {**place, "stream": 0, "segment_pool_id": (0, 1), "blocks": [block]}


def snapshot(*histories: list[Entry], protocol: int = 4, **others: object) -> bytes:
    return pickle.dumps({"segments": [], "device_traces": list(histories), **others}, protocol)
