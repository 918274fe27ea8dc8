"""The real workloads under paging, in a GPU that is too small for them."""

import contextlib
import gc
import signal
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import mmgp
from benchmarks import workloads
from benchmarks.harness import Bench, give_all_back, in_turns, print_table
from mmgp._install.installation import INSTALLATION
from mmgp._install.settings import Spill
from mmgp.replay import estimate, read_trace
from mmgp.replay.recording import Recording
from mmgp.sizes import GIB

SHARES = (1.0, 0.9, 0.75, 0.5, 0.35)
SHARES_IN_PLACE = (0.9, 0.75, 0.5)
IN_PLACE_IS_STOPPED_AT = 1.2  # This is a multiple of paging's first run.
COUNTS = ("moved_out", "moved_in", "waited_us", "mappings_made", "driver_calls", "recoveries")
ROUNDS_WITH_ROOM = {"llama_generate": 5, "wan_video": 2}

# A job returns its checksum, or else the time of one of its steps and its checksum.
Job = Callable[[], float | tuple[float, float]]
Run = dict[str, Any]


def run(job: Job, passes: int, spill: Spill = False, most_seconds: float = 0) -> Run:
    """Runs in a worker. The first pass starts with no cache, no pinned RAM, and nothing learned about the machine."""
    warnings.filterwarnings("ignore", "GPU . is full")
    INSTALLATION.set_spill(spill)
    result: Run = {"seconds": [], "checksums": [], "counts": []}
    # torchao's optimizer keeps its models alive.
    left_behind = torch.cuda.memory_stats()["requested_bytes.all.current"]
    try:
        for _ in range(passes):
            gc.collect()
            before = mmgp.allocator.stats()
            start = time.perf_counter()
            with _stopped_after(most_seconds):
                outcome = job()
            torch.cuda.synchronize()
            seconds, checksum = outcome if isinstance(outcome, tuple) else (time.perf_counter() - start, outcome)
            result["seconds"].append(seconds)
            result["checksums"].append(checksum)
            after = mmgp.allocator.stats()
            result["counts"].append({name: after[name] - before[name] for name in COUNTS})
    except TimeoutError:
        result["stopped"] = most_seconds
    except RuntimeError as error:  # Libraries raise many kinds of error when VRAM is short.
        result["error"] = str(error)[:200]
    result["live"] = torch.cuda.memory_stats()["requested_bytes.all.peak"] - left_behind
    result["ram"] = mmgp.allocator.stats()["peak_spill_reserved"]
    gc.collect()
    give_all_back()
    INSTALLATION.set_spill(False)
    return result


@contextlib.contextmanager
def _stopped_after(seconds: float) -> Iterator[None]:
    def stop(*unused: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def run_in(bench: Bench, vram: float, *arguments: Any) -> Run:
    with bench.card.shrinkable():
        bench.card.shrink_to(int(vram))
        return bench.run("mmgp", run, *arguments)


def warm_up(bench: Bench, jobs: list[Job]) -> None:
    """Loads the kernels and makes cuDNN's plans, in the two workers at once."""
    for future in [bench.workers[name].submit(run, job, 1) for job in jobs for name in ("default", "mmgp")]:
        future.result()


def ratios(found: Run, free: Run) -> str:
    """Each pass's time over that of the same pass with room to spare."""
    if "error" in found:
        return f"fails: {found['error']}"
    if "stopped" in found:
        return f"over {found['stopped'] / free['seconds'][0]:.2f}"
    return ", ".join(f"{ours / theirs:.2f}" for ours, theirs in zip(found["seconds"], free["seconds"], strict=False))


def results_are(runs: list[Run], free: Run) -> str:
    ours, theirs = [value for each in runs for value in each["checksums"]], free["checksums"]
    if len({*ours, *theirs}) == 1:
        return "identical"
    if len(theirs) == 1:
        return f"{max(abs(value / theirs[0] - 1) for value in ours):.0e} from the default's one run"
    spreads = (max(abs(value / theirs[0] - 1) for value in values) for values in (theirs, ours))
    return "the default's vary by {:.0e}, mmgp's by {:.0e}".format(*spreads)


def _record(job: Job, path: Path) -> None:
    assert INSTALLATION.core is not None
    INSTALLATION.record_uses(True)
    recording = Recording(INSTALLATION.core, path)
    job()
    torch.cuda.synchronize()
    recording.close()
    INSTALLATION.record_uses(False)
    give_all_back()


def _simulate(path: Path, live: int) -> dict[float, float]:
    trace = read_trace(path)
    return {share: estimate(trace, int(share * live)).slowdown for share in SHARES}


def _measure(bench: Bench, name: str) -> dict[str, Any]:
    job = workloads.ALL[name]
    free = bench.run("default", run, job, 2)
    paged, in_place = {}, {}
    for share in SHARES:
        paged[share] = run_in(bench, share * free["live"], job, 2, True)
        if share in SHARES_IN_PLACE and paged[share]["seconds"]:
            most = IN_PLACE_IS_STOPPED_AT * paged[share]["seconds"][0]
            in_place[share] = run_in(bench, share * free["live"], job, 1, "in_place", most)
        print(f"{name} at {share}: {ratios(paged[share], free)}", flush=True)
    return {"free": free, "paged": paged, "in place": in_place}


def _with_room(bench: Bench, name: str) -> float:
    seconds: dict[str, list[float]] = {"default": [], "mmgp": []}
    for turn in range(ROUNDS_WITH_ROOM[name]):
        for who in in_turns(list(seconds), turn):
            seconds[who] += bench.run(who, run, workloads.ALL[name], 1, who == "mmgp")["seconds"]
    return statistics.median(seconds["mmgp"]) / statistics.median(seconds["default"])


def compare(bench: Bench) -> dict[str, Any]:
    warm_up(bench, list(workloads.ALL.values()))
    bench.warm.update(("default", "mmgp"))
    results, simulations = {}, {}
    # The simulation needs no GPU, so it runs on one core meanwhile.
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as simulator:
        for name, job in workloads.ALL.items():
            results[name] = _measure(bench, name)
            bench.run("mmgp", _record, job, Path(folder, name))
            simulations[name] = simulator.submit(_simulate, Path(folder, name), results[name]["free"]["live"])
        with_room = {name: _with_room(bench, name) for name in ROUNDS_WITH_ROOM}
    for name, simulation in simulations.items():
        results[name]["simulated"] = simulation.result()

    def table(title: str, shares: tuple[float, ...], cell: Callable[[Run, float], str]) -> None:
        rows = [[name, *(cell(each, share) for share in shares)] for name, each in results.items()]
        print_table(title, ["workload", *map(str, shares)], rows)

    def ram(each: Run, share: float) -> str:
        return f"{each['paged'][share]['ram'] / GIB:.1f} of {2 * (1 - share) * each['free']['live'] / GIB + 2:.1f}"

    table(
        "Paging: the first run's time and the second's", SHARES, lambda each, s: ratios(each["paged"][s], each["free"])
    )
    table("In place: the first run", SHARES_IN_PLACE, lambda each, s: ratios(each["in place"][s], each["free"]))
    table("The second run, simulated", SHARES, lambda each, share: f"{each['simulated'][share]:.2f}")
    table("GiB of RAM held, of twice the shortfall plus 2", SHARES, ram)
    for name, each in results.items():
        print(f"{name}: {each['free']['seconds'][1]:.2f} s; {results_are(list(each['paged'].values()), each['free'])}")
    print("With paging on and room to spare:", ", ".join(f"{name} {each:.3f}" for name, each in with_room.items()))
    return {**results, "with room": with_room}
