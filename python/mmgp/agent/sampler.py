"""The process's figures at one moment, with the peaks since the last one. It never starts CUDA."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from mmgp._install.installation import INSTALLATION
from mmgp._reports import process
from mmgp._telemetry.recorder import VRAM
from mmgp._telemetry.uploads import UPLOADS
from mmgp.allocator import events
from mmgp.native.ledger_abi import Activity
from mmgp.native.vmm_alloc import Core
from mmgp.protocol.history import Sample

_SECONDS_BETWEEN_ASKING_THE_DRIVER = 3


def _uploads(device: int) -> dict[str, int]:
    counted = UPLOADS.by_device.get(device)
    return {"uploaded": counted.nbytes, "upload_waited_us": round(counted.seconds_waited * 1e6)} if counted else {}


def _paging(core: Core, device: int) -> dict[str, int]:
    """Returns nothing for a job that has never paged. A recording has a pager too."""
    stats = core.paging.stats(device) if INSTALLATION.pager.library else None
    if stats is None or not (INSTALLATION.pages or stats.moved_out):
        return {}
    moved = {"moved_out": stats.moved_out, "moved_in": stats.moved_in, "waited_us": round(stats.seconds_waited * 1e6)}
    return {"paged_out": stats.paged_out.current, "fixed": stats.fixed, **moved}


class Sampler:
    def __init__(self) -> None:
        self._earlier: dict[int, dict[str, Any]] = {}  # These are PyTorch's own statistics at the last sample.
        self.pinned: dict[str, int] = {}  # These are the bytes of pinned RAM at the last sample, by owner.

    def sample(self, gpus: Mapping[int, Activity], cpu: Activity | None) -> Sample:
        """Takes the ledgers' figures for each GPU and for the CPU's tensors, and returns a sample with no time."""
        split = process.ram_split()
        ram = {name: split[name] for name in ("resident", "outside", "tensors", "cache", "spill", "rest")}
        self.pinned = split["pinned"]
        ram["pinned"] = sum(self.pinned.values())
        ram["peak"] = max(cpu.peak_allocated if cpu else 0, split["tensors"])
        sample: Sample = {f"ram.{name}": value for name, value in ram.items()}
        for device, figures in self._sample_mmgp(VRAM.core, gpus) if VRAM.core else self._sample_pytorch():
            figures |= VRAM.cards.get(device, _SECONDS_BETWEEN_ASKING_THE_DRIVER)._asdict() | _uploads(device)
            sample |= {f"gpu{device}.{name}": value for name, value in figures.items()}
        return sample

    def _sample_mmgp(self, core: Core, gpus: Mapping[int, Activity]) -> Iterator[tuple[int, dict[str, int]]]:
        for device, activity in gpus.items():
            counters = core.stats.counters(device)
            allocated, reserved = counters.allocated_bytes.all.current, counters.reserved_bytes.all.current
            spilled = counters.spilled.current + counters.driver_spilled
            live = min(max(allocated - spilled - counters.asleep, 0), reserved)
            figures = {"live": live, "reserved": reserved, "spilled": spilled, "asleep": counters.asleep}
            peaks = {
                "peak": max(activity.peak_allocated, allocated),
                "peak_reserved": max(activity.peak_reserved, reserved),
            }
            yield device, {**figures, **peaks, **_paging(core, device)}

    def _sample_pytorch(self) -> Iterator[tuple[int, dict[str, int]]]:
        """Samples PyTorch's allocator.

        Only the user may reset its peaks, so a peak is seen only if it is a new high.
        """
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        if INSTALLATION.core is not None or not hasattr(cuda, "memory_stats") or not cuda or not cuda.is_initialized():
            return
        for device in range(cuda.device_count()):
            stats = cuda.memory_stats_as_nested_dict(device)
            if not stats or not (stats["reserved_bytes"]["all"]["peak"] or device in self._earlier):
                continue
            earlier, self._earlier[device] = self._earlier.get(device, stats), stats
            figures = {}
            for now, peak, key in (
                ("live", "peak", "allocated_bytes"),
                ("reserved", "peak_reserved", "reserved_bytes"),
            ):
                stat = stats[key]["all"]
                figures[now] = stat["current"]
                figures[peak] = stat["peak"] if stat["peak"] != earlier[key]["all"]["peak"] else stat["current"]
            if stats["num_ooms"] > earlier["num_ooms"]:
                events.record("oom", f"PyTorch's allocator ran out of memory on GPU {device}", device=device)
            yield device, figures
