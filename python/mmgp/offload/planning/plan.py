"""Computes from sizes and budgets which layers stay on the GPU and which are pinned."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mmgp.sizes import GIB

_GOLDEN = (5**0.5 - 1) / 2
_LAYERS_IN_FLIGHT = 3  # One layer computes, one is uploaded, and one covers the work between two layers.
_EXPERTS_IN_FLIGHT = 2  # One layer can hold all experts of a block, beside which the work between layers is short.
_LARGEST_DEFAULT_WINDOW = GIB


@dataclass(frozen=True)
class Layer:
    """Describes the large weights of one module, which are uploaded together."""

    nbytes: int
    block: int | None = None  # This numbers the repeated block that the layer is in, if it is in one.
    ancestor_bytes: int = 0  # The modules that call the layer keep this many bytes in use while it runs.
    is_expert: bool = False
    compiled_bytes: int = 0  # The layer is in a compiled block, whose layers take this much and are all needed at once.


@dataclass(frozen=True)
class Placement:
    """The layers that stay on the GPU, by index, and the buffer through which all others pass."""

    resident: frozenset[int]
    buffer_size: int


def cap_on_weights(usable: int, largest_share: float, working: int) -> int:
    """Returns the most VRAM that weights may take: a share of `usable` that also leaves `working` bytes free."""
    return max(min(int(usable * largest_share), usable - working), 0)


def min_buffer_size(layers: Iterable[Layer]) -> int:
    """Returns the size of the smallest prefetch buffer with which the layers can run."""
    # Beside a compiled block, up to one layer's bytes are lost where the buffer wraps around.
    return max((layer.nbytes + max(layer.ancestor_bytes, layer.compiled_bytes) for layer in layers), default=0)


def wanted_buffer_size(layers: Sequence[Layer], window: int | None) -> int:
    """Returns a size that holds the running block and `window` more, or by default enough to keep the bus busy."""
    blocks: Counter[int] = Counter()
    for layer in layers:
        if layer.block is not None:
            blocks[layer.block] += layer.nbytes
    repeated = [layer for layer in layers if layer.block is not None] or layers
    largest = max((layer.nbytes for layer in repeated), default=0)
    block = max(blocks.values(), default=largest)
    if window is None:
        in_flight = (_EXPERTS_IN_FLIGHT if layer.is_expert else _LAYERS_IN_FLIGHT for layer in repeated)
        wanted = max((count * layer.nbytes for count, layer in zip(in_flight, repeated, strict=True)), default=0)
        # The next compiled block must arrive whole while one runs, and each can leave a gap of up to a layer.
        compiled = max((layer.compiled_bytes + largest for layer in layers if layer.compiled_bytes), default=0)
        wanted = max(wanted, min(block, _LARGEST_DEFAULT_WINDOW), 2 * compiled)
    else:
        wanted = (window + 1) * block if window else 0
    return min(max(wanted, min_buffer_size(layers)), sum(layer.nbytes for layer in layers))


def place(layers: Sequence[Layer], budget: int, window: int | None) -> Placement:
    """Returns a placement within the budget, or the smallest one that can run if the budget is less than that."""
    everything = range(len(layers))
    if _bytes(layers, everything) <= max(budget, min_buffer_size(layers)):
        return Placement(frozenset(everything), 0)
    # An output head can be far larger than any block's layer. If it is resident, the buffer need not hold it.
    resident = {index for index in everything if layers[index].block is None}
    streamed = [layer for layer in layers if layer.block is not None]
    if _bytes(layers, resident) + wanted_buffer_size(streamed, window) > budget:
        resident, streamed = set(), list(layers)
    left = budget - _bytes(layers, resident)
    buffer_size = max(min(wanted_buffer_size(streamed, window), left), min_buffer_size(streamed))
    resident.update(fill(layers, (index for index in ranking(layers) if index not in resident), left - buffer_size))
    return Placement(frozenset(resident), buffer_size)


def ranking(layers: Sequence[Layer]) -> list[int]:
    """Returns the layers' indices in the order in which they become resident.

    Every prefix of it is spread evenly over the model, so that uploads overlap with computation throughout a step.
    Experts come last, because a token needs only a few of them.
    """
    return sorted(range(len(layers)), key=lambda index: (layers[index].is_expert, index * _GOLDEN % 1))


def fill(layers: Sequence[Layer], candidates: Iterable[int], room: int) -> list[int]:
    """Goes through the candidates in order, and returns each one that still fits in `room` bytes."""
    taken = []
    for index in candidates:
        if layers[index].nbytes <= room:
            room -= layers[index].nbytes
            taken.append(index)
    return taken


def to_pin(models: Sequence[Sequence[Layer]], room: int, only_blocks: bool) -> list[list[int]]:
    """Returns each model's layers to pin. Earlier models go first, and within a model the repeated blocks do."""
    chosen = []
    for layers in models:
        blocks = [index for index, layer in enumerate(layers) if layer.block is not None]
        others = [index for index, layer in enumerate(layers) if layer.block is None and not only_blocks]
        chosen.append(sorted(fill(layers, blocks + others, room)))
        room -= _bytes(layers, chosen[-1])
    return chosen


def runs(sizes: Sequence[int], limit: int) -> list[range]:
    """Cuts a sequence of sizes into runs that add up to at most `limit`. A larger size gets a run of its own."""
    starts, total = [], 0
    for index, size in enumerate(sizes):
        if index == 0 or total + size > limit:
            starts.append(index)
            total = 0
        total += size
    return [range(start, end) for start, end in zip(starts, [*starts[1:], len(sizes)], strict=False)]


def _bytes(layers: Sequence[Layer], indices: Iterable[int]) -> int:
    return sum(layers[index].nbytes for index in indices)
