"""What the timeline, an open dashboard and the debug mode cost a job."""

import contextlib
import json
import statistics
import threading
import time
import urllib.request
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import mmgp
from benchmarks import workloads
from benchmarks.harness import Bench, gpu_seconds, in_turns, print_table
from mmgp._install.installation import INSTALLATION
from mmgp._telemetry.recorder import VRAM
from mmgp.agent.service import _BETWEEN_SAMPLES, Agent
from mmgp.allocator import debug, events
from mmgp.sizes import MIB

# A shared host's speed drifts by more than watching costs, so the turns are short. Each outlasts the agent's period.
RUNS_A_TURN = {"llama_generate": 2, "resnet_train": 3}
PAIRS_A_ROUND = 6
DEPTH = 40
CALLS = 50_000

_agents: list[Agent] = []


class Turn(NamedTuple):
    """Each figure is the mean of the turn's runs."""

    seconds: float
    agent_seconds: float  # The agent's thread has computed for this long meanwhile.
    allocations: float
    recorded: float


def set_watched(is_watched: bool) -> str:
    """Unwatched is the bare allocator. Returns the process's id in the dashboard."""
    core = INSTALLATION.core
    assert core is not None
    while _agents:
        _agents.pop().close()
        events.stop()
    core.telemetry.set_ledger(None)
    VRAM.core = None
    if not is_watched:
        return ""
    VRAM.watch(core)
    events.start()
    _agents.append(Agent())
    return _agents[0].name


def _counts() -> tuple[float, float, float]:
    """Returns the figures of a `Turn` but its seconds, as totals so far."""
    busy = sum(time.clock_gettime(time.pthread_getcpuclockid(each._thread.ident or 0)) for each in _agents)
    changes = VRAM.ledger.take_activity(0).changes if VRAM.ledger else 0  # A recorded allocation makes two.
    return busy, torch.cuda.memory_stats()["allocation.all.allocated"], changes / 2


def take_turn(name: str) -> Turn:
    runs, before = RUNS_A_TURN[name], _counts()
    seconds = gpu_seconds(lambda: [workloads.ALL[name]() for _ in range(runs)])
    rises = [now - then for now, then in zip(_counts(), before, strict=True)]
    return Turn(*(each / runs for each in (seconds, *rises)))


def allocate(is_debugging: bool) -> float:
    """Microseconds for an allocation and its free, under DEPTH modules."""

    class Nest(torch.nn.Module):
        def forward(self, depth: int) -> float:
            if depth:
                return self.forward(depth - 1)
            start = time.perf_counter()
            for _ in range(CALLS):
                torch.empty(16 * MIB, dtype=torch.uint8, device=device)
            return (time.perf_counter() - start) / CALLS * 1e6

    device = torch.device("cuda", 0)
    set_watched(False)
    if is_debugging:
        debug.start()
    try:
        return Nest().forward(DEPTH)
    finally:
        debug.stop()


@contextlib.contextmanager
def reading(url: str, process: str) -> Iterator[None]:
    """Asks the server what an open page asks."""
    base, token = url.split("/?token=")
    is_over = threading.Event()

    def get(path: str) -> Any:
        request = urllib.request.Request(f"{base}/api/{path}", headers={"Authorization": f"Bearer {token}"})
        with urllib.request.urlopen(request) as response:
            return json.load(response)

    def follow() -> None:
        version, charted = -1, 0.0
        while not is_over.wait(0.1):
            overview = get(f"overview?after={version}")
            if overview["version"] != version:
                is_chart_due = time.monotonic() - charted >= 1
                get(f"processes/{process}/scene?span=600&points={500 * is_chart_due}")
                version, charted = overview["version"], time.monotonic() if is_chart_due else charted

    while process not in [each["id"] for each in get("processes")]:
        time.sleep(0.05)
    thread = threading.Thread(target=follow)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def _take_turns(bench: Bench, url: str, name: str) -> dict[bool, list[Turn]]:
    """A new agent samples at once. So that turns get their share of samples, they begin at all points of its period."""
    turns: dict[bool, list[Turn]] = {False: [], True: []}
    bench.run("mmgp", take_turn, name)
    for pair in range(PAIRS_A_ROUND * bench.rounds):
        for is_on in in_turns((False, True), pair):
            process = bench.run("mmgp", set_watched, is_on)
            with reading(url, process) if is_on else contextlib.nullcontext():
                time.sleep((pair % PAIRS_A_ROUND + 0.5) / PAIRS_A_ROUND * _BETWEEN_SAMPLES)
                turns[is_on].append(bench.run("mmgp", take_turn, name))
    bench.run("mmgp", set_watched, False)
    return turns


def _row(name: str, bare: list[float], watched: list[float]) -> list[str]:
    """Each watched turn is also compared with the bare one of its pair."""
    cells = (f"{statistics.median(each):.3f} ({min(each):.3f} to {max(each):.3f})" for each in (bare, watched))
    low, _, high = statistics.quantiles(ours / theirs - 1 for ours, theirs in zip(watched, bare, strict=True))
    cost = statistics.median(watched) / statistics.median(bare) - 1
    return [f"{name}, {len(bare)} turns each", *cells, f"{cost:.1%} ({low:.1%} to {high:.1%})"]


def compare(bench: Bench) -> dict[str, Any]:
    with mmgp.dashboard.launch(0, open_browser=False) as dashboard:
        jobs = {name: _take_turns(bench, dashboard.url, name) for name in RUNS_A_TURN}
    calls: dict[bool, list[float]] = {False: [], True: []}
    for pair in range(2 * bench.rounds):
        for is_on in in_turns((False, True), pair):
            calls[is_on].append(bench.run("mmgp", allocate, is_on))
    bench.run("mmgp", set_watched, False)
    rows = [_row(f"{name}, s", *([each.seconds for each in job[on]] for on in job)) for name, job in jobs.items()]
    print_table(
        "The median and the range, and the medians' difference with the middle half of the pairs'",
        ["", "bare allocator", "watched", "cost"],
        [*rows, _row("an allocation and its free, µs", *calls.values())],
    )
    for name, job in jobs.items():
        usual = Turn(*map(statistics.median, zip(*job[True], strict=True)))
        longest = sorted(each.agent_seconds * RUNS_A_TURN[name] for each in job[True])[-3:]
        print(
            f"{name}: the agent computed for {usual.agent_seconds / usual.seconds:.2%} of a usual turn, "
            f"and in its busiest for {', '.join(f'{each:.3f}' for each in longest)} s. "
            f"The ledger recorded {usual.recorded:,.0f} of a run's {usual.allocations:,.0f} allocations."
        )
    return {**jobs, "calls": calls}
