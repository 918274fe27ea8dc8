"""The job that `mmgp demo` runs, in a process of its own, under the allocator that its argument names.

With the argument `paging`, it measures the paging curve instead.
"""

import json
import random
import sys
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import mmgp
from mmgp.cli import demo_paging

_STEPS = 24
_STEPS_UNDER_PAGING = 12


def train(steps: int) -> tuple[float, int]:
    """Returns the last loss, and the least free VRAM that the driver reported."""
    torch.manual_seed(0)
    lengths = random.Random(0)
    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config())
    model.loss_type = "ForCausalLM"  # This is the default, but transformers warns if it is not set.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    least_free = driver_free()
    for _ in range(steps):
        tokens = torch.randint(0, 1000, (2, lengths.randint(64, 700)), device="cuda")
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        least_free = min(least_free, driver_free())
    return loss.item(), least_free


def driver_free() -> int:
    return int(torch.cuda.cudart().cudaMemGetInfo(0)[0])  # type: ignore[no-untyped-call]


def main() -> None:
    if sys.argv[1] == "paging":
        print(json.dumps(list(demo_paging.measure(lambda: train(_STEPS_UNDER_PAGING)))))
        return
    if sys.argv[1] == "mmgp":
        mmgp.allocator.install()
    train(_STEPS)  # This run loads the kernels, whose VRAM belongs to no allocator.
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    free = driver_free() + torch.cuda.memory_reserved()
    start = time.perf_counter()
    loss, least_free = train(_STEPS)
    seconds = time.perf_counter() - start
    stats = torch.cuda.memory_stats()
    # cudaMallocAsync does not report requested bytes.
    live = stats["requested_bytes.all.peak"] or stats["allocated_bytes.all.peak"]
    print(json.dumps({"live": live, "taken": free - least_free, "seconds": seconds, "loss": loss}))


if __name__ == "__main__":
    main()
