"""Lists the places in which a module keeps its own tensors."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from mmgp.offload.weights.formats import format_of


def registered(module: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields the dict and the key of each parameter and buffer."""
    tables: tuple[dict[str, Any], ...] = (module._parameters, module._buffers)
    return ((table, key) for table in tables for key in list(table) if table[key] is not None)


def every(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Returns those, and the dict and the key of each tensor that a quantized weight keeps outside itself."""
    places = list(registered(module))
    for table, key in list(places):
        if weight_format := format_of(table[key]):
            companions = weight_format.companions(module, table[key])
            places += [(vars(holder), name) for holder, name in companions if vars(holder).get(name) is not None]
    return places
