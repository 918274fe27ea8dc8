"""The running processes' latest figures, for Prometheus."""

import math
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from mmgp._analysis.breakdown import UNKNOWN
from mmgp_dashboard import models, views
from mmgp_dashboard.hub import Hub
from mmgp_dashboard.process import Process

_WHO = ["process", "rank"]
_MOST_SITES = 20  # Each process lists this many for a GPU, and sums up the smaller ones.
_LONGEST_LABEL, _LONGEST_COMMAND = 200, 300
_OTHER_SITES = ("other", "")


class Metrics(Collector):
    def __init__(self, hub: Hub) -> None:
        self._hub = hub

    def collect(self) -> Iterator[Metric]:
        info = GaugeMetricFamily(
            "mmgp_process_info", "A running process.", labels=[*_WHO, "pid", "command", "allocator"]
        )
        vram = GaugeMetricFamily("mmgp_vram_bytes", "A GPU's memory.", labels=[*_WHO, "device", "part"])
        ram = GaugeMetricFamily("mmgp_ram_bytes", "The process's RAM.", labels=[*_WHO, "part"])
        held = GaugeMetricFamily("mmgp_model_bytes", "What a model holds.", labels=[*_WHO, "device", "model"])
        failed = GaugeMetricFamily("mmgp_last_out_of_memory_timestamp_seconds", "Its latest failure.", labels=_WHO)
        paging = _Paging()
        for process in self._hub.processes.values():
            summary = process.summary()
            labels = [summary.id, "" if summary.rank is None else str(summary.rank)]
            if summary.failed_at is not None:
                failed.add_metric(labels, summary.started + summary.failed_at)
            if summary.state != "running":
                continue
            info.add_metric([*labels, str(summary.pid), summary.command[:_LONGEST_COMMAND], summary.allocator], 1)
            for name, value in summary.latest.items():
                device, _, part = name.partition(".")
                on_gpu = [*labels, device.removeprefix("gpu")]
                if device == "ram":
                    ram.add_metric([*labels, part], value)
                elif part and not paging.add_figure(on_gpu, part, value):
                    vram.add_metric([*on_gpu, part], value)
            paging.add_sites(labels, process.status.fixed)
            for device in process.holdings.archives:
                for model, nbytes in _by_model(process, device).items():
                    held.add_metric([*labels, device.removeprefix("gpu"), model], nbytes)
        yield from (info, vram, ram, held, failed, *paging.families())


def _by_model(process: Process, device: str) -> Counter[str]:
    moment, origins = views.state_at(process, device, math.inf), process.holdings.origins_on(device)
    held: Counter[str] = Counter()
    for group in moment.groups() if moment else ():
        held[origins.get(group.origin, UNKNOWN).model] += group.bytes
    return held


class _Paging:
    """The metrics of paging and offload, for one scrape."""

    def __init__(self) -> None:
        gpu = [*_WHO, "device"]
        self._paged_out = GaugeMetricFamily("mmgp_paged_out_bytes", "Live tensors that are paged out.", labels=gpu)
        self._fixed = GaugeMetricFamily("mmgp_fixed_bytes", "Live tensors that cannot be paged.", labels=gpu)
        self._sites = GaugeMetricFamily(
            "mmgp_fixed_site_bytes", "What cannot be paged, by its cause.", labels=[*gpu, "reason", "line"]
        )
        self._moved = CounterMetricFamily(
            "mmgp_paging_moved_bytes", "What paging has moved out of VRAM, or in.", labels=[*gpu, "direction"]
        )
        self._waited = CounterMetricFamily(
            "mmgp_paging_waited_seconds", "How long the GPU has waited for paging.", labels=gpu
        )
        self._uploaded = CounterMetricFamily("mmgp_offload_uploaded_bytes", "What offload has uploaded.", labels=gpu)
        self._uploads_awaited = CounterMetricFamily(
            "mmgp_offload_waited_seconds", "How long the GPU has waited for offload, while watched.", labels=gpu
        )

    def families(self) -> list[Metric]:
        return [
            self._paged_out,
            self._fixed,
            self._sites,
            self._moved,
            self._waited,
            self._uploaded,
            self._uploads_awaited,
        ]

    def add_figure(self, labels: list[str], name: str, value: float) -> bool:
        """Adds one of a GPU's sampled figures. Returns False if it is not one of these."""
        match name:
            case "paged_out":
                self._paged_out.add_metric(labels, value)
            case "fixed":
                self._fixed.add_metric(labels, value)
            case "moved_out" | "moved_in":
                self._moved.add_metric([*labels, name.removeprefix("moved_")], value)
            case "waited_us":
                self._waited.add_metric(labels, value / 1e6)
            case "uploaded":
                self._uploaded.add_metric(labels, value)
            case "upload_waited_us":
                self._uploads_awaited.add_metric(labels, value / 1e6)
            case _:
                return False
        return True

    def add_sites(self, labels: list[str], sites: list[models.Site]) -> None:
        by_device: dict[str, Counter[tuple[str, str]]] = {}
        for site in sorted(sites, key=lambda each: -each.bytes):
            listed = by_device.setdefault(site.device.removeprefix("gpu"), Counter())
            key = site.reason[:_LONGEST_LABEL], site.line[-_LONGEST_LABEL:]
            listed[key if key in listed or len(listed) < _MOST_SITES else _OTHER_SITES] += site.bytes
        for device, listed in by_device.items():
            for key, nbytes in listed.items():
                self._sites.add_metric([*labels, device, *key], nbytes)
