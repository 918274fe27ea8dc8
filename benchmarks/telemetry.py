"""What the timeline, an open dashboard and the debug mode cost a job."""

import contextlib
import json
import statistics
import threading
import time
import urllib.request
from collections.abc import Iterator
from typing import Any

import torch

import mmgp
from benchmarks import workloads
from benchmarks.harness import Bench, in_turns, print_table
from mmgp._install.installation import INSTALLATION
from mmgp._telemetry.recorder import VRAM
from mmgp.agent.service import Agent
from mmgp.allocator import debug, events
from mmgp.sizes import MIB

PAIRS_A_ROUND, JOBS_A_TURN = 2, 5
DEPTH = 40
CALLS = 50_000

_agents: list[Agent] = []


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


def generate() -> tuple[float, float]:
    """The job's seconds, and those that the agent's thread has computed meanwhile."""
    clocks = [time.pthread_getcpuclockid(each._thread.ident or 0) for each in _agents]
    busy, start = sum(map(time.clock_gettime, clocks)), time.perf_counter()
    workloads.llama_generate()
    return time.perf_counter() - start, sum(map(time.clock_gettime, clocks)) - busy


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


def compare(bench: Bench) -> dict[str, Any]:
    jobs: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
    calls: dict[bool, list[float]] = {False: [], True: []}
    bench.run("mmgp", generate)
    with mmgp.dashboard.launch(0, open_browser=False) as dashboard:
        for pair in range(PAIRS_A_ROUND * bench.rounds):
            for is_on in in_turns((False, True), pair):
                calls[is_on].append(bench.run("mmgp", allocate, is_on))
                process = bench.run("mmgp", set_watched, is_on)
                with reading(dashboard.url, process) if is_on else contextlib.nullcontext():
                    jobs[is_on] += [bench.run("mmgp", generate) for _ in range(JOBS_A_TURN)]
    bench.run("mmgp", set_watched, False)
    seconds = {is_on: [each for each, _ in runs] for is_on, runs in jobs.items()}
    print_table(
        "The median, and the range",
        ["", "bare allocator", "watched"],
        [
            [
                name,
                *(
                    f"{statistics.median(row[on]):.3f} ({min(row[on]):.3f} to {max(row[on]):.3f})"
                    for on in (False, True)
                ),
            ]
            for name, row in (("llama_generate, s", seconds), ("an allocation and its free, µs", calls))
        ],
    )
    print(f"The agent computed for {sum(busy for _, busy in jobs[True]) / sum(seconds[True]):.2%} of the time.")
    return {"llama_generate": jobs, "calls": calls}
