"""Where the process's RAM is."""

from typing import Any

from mmgp._install import ram
from mmgp._install.host_memory import HOST_MEMORY
from mmgp._telemetry import events

_SPILL = "spill"
# The driver allocates these owners' pages, so they are not part of the process's resident size.
_MADE_BY_THE_DRIVER = (_SPILL, "regions")


def ram_split() -> dict[str, Any]:
    """Splits the process's RAM by use, in bytes. Tensors too small for the RAM allocator count under `rest`."""
    process, tensors = events.process_ram(), ram.stats()
    pinned = {owner: nbytes for owner, (_, nbytes) in HOST_MEMORY.pinned_by_owner().items()}
    outside = sum(pinned.get(owner, 0) for owner in _MADE_BY_THE_DRIVER)
    known = tensors["live"] + tensors["cached"] + sum(pinned.values()) - outside
    return {
        "resident": process["ram_resident"],
        "private": process["ram_private"],
        "tensors": tensors["live"],
        "cache": tensors["cached"],
        "spill": pinned.pop(_SPILL, 0) + pinned.pop("paging", 0),
        "pinned": pinned,
        "outside": outside,
        "rest": max(process["ram_resident"] - known, 0),
    }


def alive_after_release(t0: float) -> list[dict[str, Any]]:
    """Lists the models that are still alive after a release, each with its latest release."""
    alive = {}
    for release in events.releases:
        for name, entry in release["models"].items():
            if (model := entry["ref"]()) is not None:
                facts = {"id": name, "class": entry["class"], "files": list(entry["files"])}
                alive[id(model)] = {**facts, "released_s": round(release["t"] - t0, 4)}
    return list(alive.values())
