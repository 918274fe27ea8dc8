"""One rank under torchrun: DDP and both kinds of FSDP, over NCCL, train as the bare model does."""

import os

import torch
from torch import distributed, nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from mmgp import allocator


def shard(model):
    for layer in model.layers:
        fully_shard(layer)
    return fully_shard(model)


def losses(wrap):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(512, 8, dropout=0, batch_first=True)
    model = wrap(nn.TransformerEncoder(layer, 3).cuda())
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.001), []
    for step in range(8):
        loss = (model(torch.randn(8, 64 + 16 * step, 512, device="cuda"))[..., 0] - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.append(loss.item())
    assert allocator.owns_tensor(loss)
    return seen


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
distributed.init_process_group("nccl", device_id=torch.device("cuda", torch.cuda.current_device()))
expected = losses(lambda model: model)
for wrapper in (nn.parallel.DistributedDataParallel, FullyShardedDataParallel, shard):
    torch.testing.assert_close(losses(wrapper), expected, rtol=1e-3, atol=1e-5)
distributed.destroy_process_group()
print("trained")
