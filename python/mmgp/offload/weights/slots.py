"""Lists the places in which a module keeps its own tensors."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from mmgp.offload.weights.formats import format_of


def registered(module: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields the dict and the key of each parameter and buffer."""
    tables: tuple[dict[str, Any], ...] = (module._parameters, module._buffers)
    return ((table, key) for table in tables for key in list(table) if table[key] is not None)


def companions(module: nn.Module) -> Iterator[tuple[object, str]]:
    """Yields the object and the attribute of each tensor that a quantized weight keeps elsewhere."""
    for table, key in registered(module):
        if weight_format := format_of(table[key]):
            for holder, name in weight_format.companions(module, table[key]):
                if vars(holder).get(name) is not None:
                    yield holder, name


def every(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Returns the dict and the key of each tensor of both kinds."""
    return [*registered(module), *((vars(holder), name) for holder, name in companions(module))]
