"""One process for each allocator, kept for the whole run, so that their turns can be interleaved."""

import gc
import multiprocessing
import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import mmgp
from benchmarks.card import Card
from mmgp._install.installation import INSTALLATION
from mmgp._install.settings import Spill

T = TypeVar("T")

_SETTINGS = {
    "default": "",
    "expandable": "expandable_segments:True",
    "cudaMallocAsync": "backend:cudaMallocAsync",
    "mmgp": "",
}
ALLOCATORS = tuple(_SETTINGS)


class Bench:
    def __init__(self, rounds: int) -> None:
        self.rounds = rounds
        self.card = Card()
        self.spills: Spill = False
        self.warm: set[str] = set()  # These allocators' workers have loaded the workloads' kernels.
        os.environ["PYTHONHASHSEED"] = "0"  # Every worker lays out its dictionaries alike.
        spawn = multiprocessing.get_context("spawn")
        self.workers = {name: ProcessPoolExecutor(1, spawn, _set_up, (name,)) for name in ALLOCATORS}

    def __enter__(self) -> "Bench":
        return self

    def __exit__(self, *error: object) -> None:
        for worker in self.workers.values():
            worker.shutdown(cancel_futures=True)

    def run(self, allocator: str, job: Callable[..., T], *arguments: Any) -> T:
        return self.workers[allocator].submit(job, *arguments).result()

    def run_in_all(self, job: Callable[..., T], *arguments: Any) -> list[T]:
        """Runs the job in all workers at once, so it must not be one that is timed."""
        futures = [worker.submit(job, *arguments) for worker in self.workers.values()]
        return [future.result() for future in futures]

    def set_spill(self, spill: Spill) -> None:
        self.spills = spill
        self.run("mmgp", _set_spill, spill)

    def describe(self) -> str:
        return self.run_in_all(_describe)[0]


def in_turns(names: Sequence[T], round_number: int) -> Sequence[T]:
    """Alternates the order, so that a drift in the machine's speed favours nobody."""
    return names if round_number % 2 == 0 else names[::-1]


def give_all_back() -> None:
    import torch

    gc.collect()
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def gpu_seconds(work: Callable[[], object]) -> float:
    """From an idle GPU until it is idle again."""
    import torch

    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def resident_ram() -> int:
    return mmgp.allocator.ram_debug.counters()["resident"]


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    rule = ["---", *["---:"] * (len(header) - 1)]
    print(f"\n{title}\n\n" + "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows]), flush=True)


def choose_settings(name: str) -> None:
    """PyTorch reads its settings as it is imported, so this module must not import it at the top."""
    os.environ.pop("PYTORCH_ALLOC_CONF", None)
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = _SETTINGS[name]


def _set_up(name: str) -> None:
    choose_settings(name)
    if name == "mmgp":
        mmgp.allocator.install()
    import torch

    torch.zeros(1, device="cuda")
    expected = name if name in ("mmgp", "cudaMallocAsync") else "native"
    if torch.cuda.get_allocator_backend() != expected:
        raise RuntimeError(f"the worker for {name} got the allocator {torch.cuda.get_allocator_backend()}")
    give_all_back()


def _set_spill(spill: Spill) -> None:
    INSTALLATION.set_spill(spill)


def _describe() -> str:
    import pynvml
    import torch

    pynvml.nvmlInit()
    return f"{torch.cuda.get_device_name()}, driver {pynvml.nvmlSystemGetDriverVersion()}, torch {torch.__version__}"
