"""The running processes' latest figures, for Prometheus."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from mmgp_dashboard.hub import Hub


class Metrics(Collector):
    def __init__(self, hub: Hub) -> None:
        self._hub = hub

    def collect(self) -> Iterator[GaugeMetricFamily]:
        who = ["process", "rank"]
        info = GaugeMetricFamily(
            "mmgp_process_info", "A running process.", labels=[*who, "pid", "command", "allocator"]
        )
        vram = GaugeMetricFamily("mmgp_vram_bytes", "A GPU's memory.", labels=[*who, "device", "part"])
        ram = GaugeMetricFamily("mmgp_ram_bytes", "The process's RAM.", labels=[*who, "part"])
        held = GaugeMetricFamily("mmgp_model_bytes", "What a model's calls hold.", labels=[*who, "device", "model"])
        failed = GaugeMetricFamily("mmgp_last_out_of_memory_timestamp_seconds", "Its latest failure.", labels=who)
        for process in self._hub.processes.values():
            summary = process.summary()
            labels = [summary.id, "" if summary.rank is None else str(summary.rank)]
            if summary.failed_at is not None:
                failed.add_metric(labels, summary.started + summary.failed_at)
            if summary.state != "running":
                continue
            info.add_metric([*labels, str(summary.pid), summary.command, summary.allocator], 1)
            for name, value in summary.latest.items():
                device, _, part = name.partition(".")
                if device == "ram":
                    ram.add_metric([*labels, part], value)
                elif part:
                    vram.add_metric([*labels, device.removeprefix("gpu"), part], value)
            by_model: Counter[tuple[str, str]] = Counter()
            for view in (each for each in process.views if each.when == "now"):
                for group in view.groups:
                    by_model[view.device.removeprefix("gpu"), group.model] += group.bytes
            for key, nbytes in by_model.items():
                held.add_metric([*labels, *key], nbytes)
        yield from (info, vram, ram, held, failed)
