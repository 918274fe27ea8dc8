"""`python -m benchmarks.cpu_jobs JOB [mmgp]` runs one job on the CPU, and prints its figures as JSON."""

import gc
import json
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from mmgp.allocator import ram
from mmgp.sizes import KIB, MIB

Figures = dict[str, float]


def _status(key: str) -> int:
    lines = Path("/proc/self/status").read_text(encoding="ascii").splitlines()
    return next(int(line.split()[1]) * KIB for line in lines if line.startswith(key))


def _measure(work: Callable[[], list[torch.Tensor]]) -> Figures:
    """The sizes are in MiB above the start. `work` returns the tensors that stay."""
    gc.collect()
    ram.release()
    ram.reset_peak()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, live_before, start = _status("VmRSS"), ram.stats()["live"], time.perf_counter()
    kept = work()
    seconds = time.perf_counter() - start
    base = before + sum(each.nbytes for each in kept)
    idle = _status("VmRSS") - base
    ram.release()
    return {
        "seconds": seconds,
        "peak": (_status("VmHWM") - before) / MIB,
        "idle": idle / MIB,
        "held": (_status("VmRSS") - base) / MIB,
        "live": (ram.stats()["peak"] - live_before) / MIB,
        "cap": ram.stats()["cache_cap"] / MIB,
    }


def video() -> Figures:
    """Post-processes six clips of 720p frames. Small notes on each frame outlive them."""

    def work() -> list[torch.Tensor]:
        sizes, notes = random.Random(0), []
        for _ in range(6):
            frames = []
            for _ in range(sizes.randint(40, 80)):
                frames.append(torch.full((3, 720, 1280), 0.5).mul(2).clamp(0, 1))
                notes.append(torch.zeros(sizes.randint(2000, 30000)))
            clip = (torch.stack(frames) * 255).round().to(torch.uint8)
            del frames, clip
        return notes

    return _measure(work)


@torch.inference_mode()
def inference() -> Figures:
    """ResNet-50 with random weights, on batches of several sizes. The logits stay."""
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig()).eval()
    model(torch.randn(1, 3, 224, 224))
    return _measure(lambda: [model(torch.randn(size, 3, 224, 224)).logits for size in (16, 4, 24, 8, 16)])


def _least_seconds(works: dict[str, Callable[[], object]], calls: int, turns: int) -> Figures:
    least = dict.fromkeys(works, float("inf"))
    for _ in range(turns):
        for name, work in works.items():
            start = time.perf_counter()
            for _ in range(calls):
                work()
            least[name] = min(least[name], (time.perf_counter() - start) / calls)
    return least


def loops() -> Figures:
    """The seconds of one call, by the minimum of several turns."""
    large, out, small = torch.ones(64 * MIB), torch.ones(64 * MIB), torch.ones(64)
    on_large = _least_seconds({"new": lambda: large + 1, "out": lambda: torch.add(large, 1, out=out)}, 4, 4)
    return on_large | _least_seconds({"small": lambda: small + small, "empty": lambda: torch.empty(64)}, 2000, 100)


if __name__ == "__main__":
    if sys.argv[2:] == ["mmgp"]:
        ram.install()
    print(json.dumps({"video": video, "inference": inference, "loops": loops}[sys.argv[1]]()))
