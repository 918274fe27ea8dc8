"""Paging on jobs beyond the five workloads, and beside the peers that need changed code."""

from typing import Any

from benchmarks import large_jobs, offload, workloads
from benchmarks.harness import Bench, print_table
from benchmarks.paging import Job, Run, ratios, results_are, run, run_in, warm_up
from mmgp.sizes import GIB

# A job, and its VRAM: in GiB if that is an integer, and otherwise as a share of its live peak.
JOBS: dict[str, tuple[Job, float]] = {
    "LoRA on a Llama of 3.7 GiB": (large_jobs.lora_step, 3),
    "a video model of 8.3 GiB": (large_jobs.video_step, 4),
    "Trainer": (large_jobs.trainer_step, 0.25),
    **{name: (job, 0.5) for name, job in large_jobs.UNTUNED.items()},
}
_LONGEST_REPEATED = 6  # A peer that takes more seconds than this runs only once.


def _measure_job(bench: Bench, job: Job, vram: float) -> dict[str, Any]:
    passes = 2 if job in large_jobs.UNTUNED.values() else 1
    if job is large_jobs.video_step:
        for future in [bench.workers[name].submit(offload.prepare) for name in ("default", "mmgp")]:
            future.result()
    else:
        warm_up(bench, [job])
    free = bench.run("default", run, job, passes)
    nbytes = vram * GIB if isinstance(vram, int) else vram * free["live"]
    return {"free": free, "vram": nbytes, "paged": run_in(bench, nbytes, job, passes, True)}


def _measure_peer(bench: Bench, workload: str, peer: Job) -> dict[str, Run]:
    """The peer has room to spare. Paging gets only what the peer's tensors took at their peak."""
    theirs = bench.run("default", run, peer, 1)
    if theirs["seconds"] and theirs["seconds"][0] < _LONGEST_REPEATED:
        theirs["seconds"] += bench.run("default", run, peer, 2)["seconds"][1:]
    return {"peer": theirs, "paged": run_in(bench, theirs["live"], workloads.ALL[workload], 2, True)}


def _seconds(found: Run) -> str:
    return f"fails: {found['error']}" if "error" in found else ", ".join(f"{each:.2f}" for each in found["seconds"])


def compare(bench: Bench) -> dict[str, Any]:
    jobs = {name: _measure_job(bench, *case) for name, case in JOBS.items()}
    print_table(
        "Other jobs under paging, over the default's time with room to spare",
        ["job", "peak, GiB", "VRAM, GiB", "time", "results"],
        [
            [
                name,
                f"{each['free']['live'] / GIB:.1f}",
                f"{each['vram'] / GIB:.1f}",
                ratios(each["paged"], each["free"]),
                results_are([each["paged"]], each["free"]),
            ]
            for name, each in jobs.items()
        ],
    )
    if not bench.warm.issuperset(("default", "mmgp")):
        warm_up(bench, [workloads.ALL[name] for name in {workload for workload, _ in large_jobs.PEERS.values()}])
    peers = {name: _measure_peer(bench, *case) for name, case in large_jobs.PEERS.items()}
    print_table(
        "Seconds of the first run and the second, in the VRAM that the peer's tensors take",
        ["peer", "VRAM, GiB", "peer", "paging"],
        [
            [name, f"{each['peer']['live'] / GIB:.1f}", _seconds(each["peer"]), _seconds(each["paged"])]
            for name, each in peers.items()
        ],
    )
    return {**jobs, **peers}
