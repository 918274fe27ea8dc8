"""Translates what `torch.cuda.memory._dump_snapshot` writes into the lines of a trace."""

import bisect
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from operator import index
from typing import Any

from mmgp.replay import limits
from mmgp.replay.syntax import END, HEADER, OUT_OF_MEMORY, VERSION
from mmgp.sizes import LARGEST

_Change = tuple[str, Any]  # This is the kind of a trace's line, and the snapshot's entry that it stands for.


def lines_of(snapshot: Any) -> list[str]:
    """Converts an unpickled snapshot to a trace's lines. Raises ValueError for anything but a snapshot."""
    try:
        _check_size(snapshot)
        if not any(snapshot["device_traces"]):
            raise ValueError(
                "the snapshot has no history. Call torch.cuda.memory._record_memory_history() before the job"
            )
        return [f"{HEADER} {VERSION}\n", *(f"{line}\n" for line in _translate(snapshot)), END]
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"this pickle is no memory snapshot of PyTorch's ({error!r})") from None


def _check_size(snapshot: Any) -> None:
    """Counts a list each time that it is referred to, because a small pickle can refer to one many times."""
    histories, segments = snapshot["device_traces"], snapshot["segments"]
    if len(histories) > limits.DEVICES:
        raise limits.LimitError(limits.DEVICES, "GPUs")
    entries = sum(map(len, histories)) + len(segments)
    if entries > limits.SNAPSHOT_ENTRIES or entries + sum(len(s["blocks"]) for s in segments) > limits.SNAPSHOT_ENTRIES:
        raise limits.LimitError(limits.SNAPSHOT_ENTRIES, "entries, segments and blocks")


def _translate(snapshot: Any) -> Iterator[str]:
    streams: dict[tuple[int, int], int] = defaultdict(count().__next__)
    pools: dict[tuple[int, int], int] = defaultdict(count(1).__next__, {(0, 0): 0})
    segments_on = defaultdict(list)
    for segment in sorted(snapshot["segments"], key=lambda each: index(each["address"])):
        segments_on[segment["device"]].append(segment)
    for device, entries in enumerate(snapshot["device_traces"]):
        segments = segments_on[device]
        changes = _changes(entries, segments)
        for stream in dict.fromkeys(entry["stream"] for kind, entry in changes if kind != OUT_OF_MEMORY):
            yield f"s {streams[device, stream]} {device}"
        for kind, entry in changes:
            if kind == "a":
                pool = entry.get("pool_id") or _pool_at(entry["addr"], segments)
                number = pools[index(pool[0]), index(pool[1])]
                yield f"a {index(entry['addr'])} {index(entry['size'])} {streams[device, entry['stream']]} {number}"
            elif kind == "f":
                yield f"f {index(entry['addr'])}"
            else:
                yield f"{OUT_OF_MEMORY} {min(index(entry['size']), LARGEST)} {device}"


def _changes(entries: Any, segments: Any) -> list[_Change]:
    """Lists the allocations, frees and failed requests. Blocks that predate the history are allocated first."""
    actions = {entry["action"] for entry in entries}
    free = "free_completed" if "free_completed" in actions else "free_requested"
    earlier: list[_Change] = []
    changes: list[_Change] = []
    live, seen = set[int](), set[int]()
    for entry in (each for each in entries if each["action"] in ("alloc", free, "oom")):
        if entry["action"] == "oom":
            changes.append((OUT_OF_MEMORY, entry))
            continue
        address, is_allocation = entry["addr"], entry["action"] == "alloc"
        if is_allocation and address in live:  # The previous block's free was not recorded.
            changes.append(("f", entry))
        elif not is_allocation and address not in live:
            if address in seen:
                continue
            earlier.append(("a", entry))
        changes.append(("a" if is_allocation else "f", entry))
        seen.add(address)
        (live.add if is_allocation else live.discard)(address)
    for segment in segments:
        address = segment["address"]
        for block in segment["blocks"]:
            address = index(block.get("address", address))
            if block["state"] == "active_allocated" and address not in seen:
                earlier.append(("a", {"addr": address, "size": block["requested_size"], "stream": segment["stream"]}))
            address += block["size"]
    return earlier + changes


def _pool_at(address: int, segments: Any) -> Any:
    place = bisect.bisect(segments, address, key=lambda each: each["address"]) - 1
    is_inside = place >= 0 and address < segments[place]["address"] + segments[place]["total_size"]
    return segments[place].get("segment_pool_id", (0, 0)) if is_inside else (0, 0)
