"""One rank under torchrun: what DDP and FSDP ask of an allocator, over Gloo and with no kernel."""

import os

import torch
from torch import distributed

from mmgp import allocator

WORDS = 1 << 20

rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
distributed.init_process_group("gloo")
whole = [torch.empty(WORDS, device="cuda") for _ in range(2)]
for step in range(4):
    bucket = torch.full((WORDS + step,), float(rank + step)).cuda()
    distributed.all_reduce(bucket)
    assert bool((bucket.cpu() == 2 * step + 1).all())

    distributed.all_gather(whole, torch.full((WORDS,), float(rank + step)).cuda())
    assert [each.cpu().unique().tolist() for each in whole] == [[step], [step + 1]]
    for size in (0, 4 * WORDS):
        for each in whole:
            each.untyped_storage().resize_(size)
assert [allocator.stats(device)["allocated"] > 0 for device in range(2)] == [rank == 0, rank == 1]
distributed.destroy_process_group()
print(f"rank {rank} done")
