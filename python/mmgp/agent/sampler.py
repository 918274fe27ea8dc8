"""The process's figures at one moment, with the peaks since the last one. It never starts CUDA."""

import sys
import time
from collections.abc import Iterator
from typing import Any

from mmgp._install.installation import INSTALLATION
from mmgp._reports import process
from mmgp._telemetry.recorder import RAM, STARTED, VRAM
from mmgp.allocator import events
from mmgp.native.ledger import Ledger
from mmgp.native.vmm_alloc import Core
from mmgp.protocol.history import Sample

_SECONDS_BETWEEN_ASKING_THE_DRIVER = 3


def _paging(core: Core, device: int) -> dict[str, int]:
    stats = core.paging.stats(device)
    moved = {"moved_out": stats.moved_out, "moved_in": stats.moved_in, "waited_us": round(stats.seconds_waited * 1e6)}
    return {"paged_out": stats.paged_out.current, "fixed": stats.fixed, **moved}


class Sampler:
    def __init__(self) -> None:
        self._cards: dict[int, tuple[float, dict[str, int]]] = {}
        self._earlier: dict[int, dict[str, Any]] = {}  # These are PyTorch's own statistics at the last sample.

    def sample(self) -> Sample:
        split = process.ram_split()
        ram = {name: split[name] for name in ("resident", "tensors", "cache", "spill", "rest")}
        ram["pinned"] = sum(split["pinned"].values())
        ram["peak"] = max(RAM.ledger.take_peaks(0)[0] if RAM.ledger else 0, split["tensors"])
        sample: Sample = {f"ram.{name}": value for name, value in ram.items()}
        gpus = self._sample_mmgp(VRAM.core, VRAM.ledger) if VRAM.core and VRAM.ledger else self._sample_pytorch()
        for device, figures in gpus:
            sample |= {f"gpu{device}.{name}": value for name, value in figures.items()}
        return {"t": round(time.perf_counter() - STARTED, 3), **sample}

    def _sample_mmgp(self, core: Core, ledger: Ledger) -> Iterator[tuple[int, dict[str, int]]]:
        for device in sorted({*ledger.devices(), *(each.moment.device for each in list(VRAM.failures))}):
            peak, peak_reserved = ledger.take_peaks(device)
            counters = core.stats.counters(device)
            allocated, reserved = counters.allocated_bytes.all.current, counters.reserved_bytes.all.current
            spilled = counters.spilled.current + counters.driver_spilled
            live = min(max(allocated - spilled - counters.asleep, 0), reserved)
            figures = {"live": live, "reserved": reserved, "spilled": spilled, "asleep": counters.asleep}
            peaks = {"peak": max(peak, allocated), "peak_reserved": max(peak_reserved, reserved)}
            paging = _paging(core, device) if INSTALLATION.pager.library else {}
            yield device, {**figures, **peaks, **paging, **self._card(device, reserved, core)}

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
            yield device, {**figures, **self._card(device, figures["reserved"], None)}

    def _card(self, device: int, reserved: int, core: Core | None) -> dict[str, int]:
        """Returns the GPU's size, the limit, and the VRAM that other processes and this one's CUDA context hold."""
        asked, figures = self._cards.get(device, (-1e9, {}))
        if time.monotonic() - asked >= _SECONDS_BETWEEN_ASKING_THE_DRIVER:
            free = None if VRAM.is_simulated else INSTALLATION.free_by_nvml(device)
            if core is None:
                total = limit = sys.modules["torch"].cuda.get_device_properties(device).total_memory
            else:
                memory = core.memory(device)
                total, limit = memory.total, min(memory.limit, memory.total)
                free = memory.room if free is None and limit == total else free
                reserved = core.stats.counters(device).reserved_bytes.all.current
            figures = {"total": total, "limit": limit, "others": 0 if free is None else max(total - free - reserved, 0)}
            self._cards[device] = (time.monotonic(), figures)
        return figures
