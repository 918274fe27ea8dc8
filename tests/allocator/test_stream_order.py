"""A program that is right under PyTorch's default allocator is right under mmgp."""

import pytest
import torch

import mmgp
from isolation import in_child


@pytest.mark.filterwarnings("ignore:GPU 0 is full")
@pytest.mark.parametrize("settings", [{}, {"vram_limit": "300MiB"}, {"vram_limit": "200MiB", "spill": True}])
@in_child("gpu", both_bindings=True)
def test_a_stream_may_wait_for_a_reader_after_the_free(settings):
    """FSDP2 frees its gradients this way, and a prefetching data loader is the third stream."""
    mmgp.install(**settings)
    producer, loader = torch.cuda.Stream(), torch.cuda.Stream()
    for step in range(8):
        producer.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(producer):
            gradient = torch.ones(64 << 20, device="cuda")
        torch.cuda.current_stream().wait_stream(producer)
        torch.cuda._sleep(200_000_000)
        lowest = gradient.min()
        del gradient
        producer.synchronize()
        with torch.cuda.stream(loader):
            batch = torch.zeros(64 << 20, device="cuda")
        assert lowest.item() == 1
        del batch
        torch.cuda.synchronize()
        if step % 2:
            torch.cuda.empty_cache()
