"""Reads what `torch.cuda.memory._dump_snapshot` writes, as the lines of a trace."""

import bisect
import pickle
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from typing import IO, Any, NoReturn

MAGIC = b"\x80"


class _DataOnly(pickle.Unpickler):
    """An unpickler that refuses every global name. A pickle needs one to run code, and a snapshot needs none."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise ValueError(f"it refers to {module}.{name}, and a snapshot holds only plain data. Nothing was run")


def lines_of(file: IO[bytes]) -> list[str]:
    """Converts a snapshot to a trace's lines. Raises ValueError for anything but a snapshot."""
    try:
        snapshot = _DataOnly(file).load()
    except (
        pickle.UnpicklingError,
        EOFError,
        MemoryError,
        OverflowError,
        LookupError,
        TypeError,
        AttributeError,
    ) as error:
        raise ValueError(f"the pickle is damaged or cut short ({error!r})") from None
    try:
        if not any(snapshot["device_traces"]):
            raise ValueError(
                "the snapshot has no history. Call torch.cuda.memory._record_memory_history() before the job"
            )
        return list(_translate(snapshot))
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"this pickle is no memory snapshot of PyTorch's ({error!r})") from None


def _translate(snapshot: Any) -> Iterator[str]:
    streams: dict[tuple[int, int], int] = defaultdict(count().__next__)
    pools: dict[tuple[int, ...], int] = defaultdict(count(1).__next__, {(0, 0): 0})
    for device, entries in enumerate(snapshot["device_traces"]):
        segments = sorted(
            (each for each in snapshot["segments"] if each["device"] == device), key=lambda each: each["address"]
        )
        changes = _changes(entries, segments)
        for stream in dict.fromkeys(entry["stream"] for _, entry in changes):
            yield f"s {streams[device, stream]} {device}"
        for is_allocation, entry in changes:
            if is_allocation:
                pool = pools[tuple(entry.get("pool_id") or _pool_at(entry["addr"], segments))]
                yield f"a {entry['addr']:d} {entry['size']:d} {streams[device, entry['stream']]} {pool}"
            else:
                yield f"f {entry['addr']:d}"


def _changes(entries: Any, segments: Any) -> list[tuple[bool, Any]]:
    """Lists the allocations and frees. Blocks that predate the recorded history are allocated first."""
    actions = {entry["action"] for entry in entries}
    free = "free_completed" if "free_completed" in actions else "free_requested"
    earlier, changes, live, seen = [], [], set[int](), set[int]()
    for entry in (each for each in entries if each["action"] in ("alloc", free)):
        address, is_allocation = entry["addr"], entry["action"] == "alloc"
        if is_allocation and address in live:  # The previous block's free was not recorded.
            changes.append((False, entry))
        elif not is_allocation and address not in live:
            if address in seen:
                continue
            earlier.append((True, entry))
        changes.append((is_allocation, entry))
        seen.add(address)
        (live.add if is_allocation else live.discard)(address)
    for segment in segments:
        address = segment["address"]
        for block in segment["blocks"]:
            address = block.get("address", address)
            if block["state"] == "active_allocated" and address not in seen:
                earlier.append((True, {"addr": address, "size": block["requested_size"], "stream": segment["stream"]}))
            address += block["size"]
    return earlier + changes


def _pool_at(address: int, segments: Any) -> Any:
    index = bisect.bisect(segments, address, key=lambda each: each["address"]) - 1
    is_inside = index >= 0 and address < segments[index]["address"] + segments[index]["total_size"]
    return segments[index].get("segment_pool_id", (0, 0)) if is_inside else (0, 0)
