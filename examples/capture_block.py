"""Captures a transformer block in a CUDA graph that needs less memory than running it eagerly. It needs a GPU."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

import mmgp
from mmgp import allocator


class Block(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.feed_forward = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))

    def forward(self, inputs: list[Tensor]) -> Tensor:
        """Takes its input out of the list, so that no caller's variable keeps it alive."""
        x = inputs.pop()
        x = self.attend(self.norm(x)).add_(x)  # The input dies here, before the feed-forward's peak.
        output: Tensor = self.feed_forward(self.norm(x))
        return output.add_(x)

    def attend(self, x: Tensor) -> Tensor:
        parts = [each(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in (self.query, self.key, self.value)]
        del x
        attended = functional.scaled_dot_product_attention(parts[0], parts[1], parts[2])
        del parts
        mixed: Tensor = self.mix(attended.transpose(1, 2).flatten(2))
        return mixed


def capture(
    block: Callable[[list[Tensor]], Tensor], x: Tensor, lend: bool = True
) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """Returns a graph that reads `x`, and its output. With `lend`, this and every replay overwrite `x`.

    The current stream is not the default one, and the block has run on it, so that libraries have their workspaces.
    """

    def run() -> Tensor:
        view, token = allocator.lifetime_view(x) if lend else (x, None)
        inputs = [view]
        del view
        output = block(inputs)
        allocator.end_lifetime(token)
        return output

    pool, graph = torch.cuda.graph_pool_handle(), torch.cuda.CUDAGraph()
    with allocator.graph_warmup(pool):
        run()
        with torch.cuda.graph(graph, pool=pool, stream=torch.cuda.current_stream()):
            return graph, run()


@torch.no_grad()
def main() -> None:
    mmgp.install()
    block = Block(width=2048, heads=16, hidden=8192).to("cuda", torch.bfloat16)
    sample = torch.randn(1, 16384, 2048, dtype=torch.bfloat16, device="cuda")
    stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        x = sample.clone()
        expected = block([x]).cpu()
        print(f"eager: {torch.cuda.max_memory_reserved() >> 20} MiB")
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

        graph, output = capture(block, x)
        x.copy_(sample)
        graph.replay()
        print(f"warm-up and capture: {torch.cuda.max_memory_reserved() >> 20} MiB")
        print(f"same result: {torch.equal(output.cpu(), expected)}")


if __name__ == "__main__":
    main()
