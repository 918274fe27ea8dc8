"""What /metrics makes of an agent's messages about paging."""

from types import SimpleNamespace
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from mmgp import protocol
from mmgp.protocol.history import History
from mmgp_dashboard.metrics import Metrics
from mmgp_dashboard.process import Process

PAGING = {"paged_out": 5, "fixed": 3, "moved_out": 70, "moved_in": 65, "waited_us": 1_500_000}


def scrape(figures: dict[str, int], **status: Any) -> dict[str, Any]:
    process = Process("job")
    process.state = "running"
    sample = {"t": 1, **{f"gpu1.{name}": value for name, value in figures.items()}}
    for message in ({"type": "status", **status}, {"type": "samples", "samples": [sample]}):
        process.receive(protocol.encode(message))
    registry = CollectorRegistry()
    registry.register(Metrics(SimpleNamespace(processes={"job": process})))
    families = text_string_to_metric_families(generate_latest(registry).decode())
    return {family.name: family for family in families if family.samples}


def values(family: Any, *labels: str) -> dict[tuple[str, ...], float]:
    found = {tuple(each.labels[name] for name in labels): each.value for each in family.samples}
    assert len(found) == len(family.samples), "Prometheus rejects a repeated series"
    return found


def site(reason: str, line: str, nbytes: int, device: str = "gpu1") -> dict[str, Any]:
    return {"device": device, "reason": reason, "line": line, "bytes": nbytes}


def test_totals_are_counters_and_no_part_of_the_vram() -> None:
    found = scrape({"live": 9, **PAGING})
    assert values(found["mmgp_vram_bytes"], "part") == {("live",): 9}
    moved, waited = found["mmgp_paging_moved_bytes"], found["mmgp_paging_waited_seconds"]
    assert (moved.type, values(moved, "direction")) == ("counter", {("out",): 70, ("in",): 65})
    assert (waited.type, values(waited, "device")) == ("counter", {("1",): 1.5})
    for name, value in (("mmgp_paged_out_bytes", 5), ("mmgp_fixed_bytes", 3)):
        assert (found[name].type, values(found[name], "device")) == ("gauge", {("1",): value})


def test_an_agent_that_tells_nothing_of_paging_has_no_such_metrics() -> None:
    assert set(scrape({"live": 9})) == {"mmgp_process_info", "mmgp_vram_bytes"}


def test_a_sites_labels_are_escaped() -> None:
    reason, line = 'it "took"\nit', "C:\\né\\job.py:3"
    found = scrape(PAGING, fixed=[site(reason, line, 3)])
    assert values(found["mmgp_fixed_site_bytes"], "reason", "line") == {(reason, line): 3}


def test_sites_are_few_and_short_and_still_add_up() -> None:
    sites = [site("taken", f"job.py:{number}", number) for number in range(1, 101)]
    sites += [site("long", folder + "x" * 900, 1000) for folder in "ab"] + [site("taken", "job.py:1", 1, "gpu0")]
    found = values(scrape(PAGING, fixed=sites)["mmgp_fixed_site_bytes"], "device", "reason", "line")
    assert (len(found), sum(found.values())) == (22, sum(each["bytes"] for each in sites))
    assert (found["1", "long", "x" * 200], found["1", "taken", "job.py:100"]) == (2000, 100)
    assert (found["1", "other", ""], found["0", "taken", "job.py:1"]) == (sum(range(82)), 1)


def test_merged_samples_keep_a_totals_latest_value_even_if_paging_starts_late() -> None:
    history = History(4)
    for second in range(200):
        history.add({"t": second, **({"gpu0.moved_in": 10 * second} if second >= 50 else {})})
    merged = history.between(0, 200, 5)
    assert len(merged) < 10
    assert all(each.get("gpu0.moved_in") == (10 * each["t"] if each["t"] >= 50 else None) for each in merged)
