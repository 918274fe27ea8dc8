"""Marks on a model that say where its parts should live."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

_MARK = "_mmgp_map_in_ram"


def map_in_ram(*modules: "nn.Module") -> None:
    """Asks for these modules' parameters to be read in place from RAM. `mmgp.mapped.map_parameters` carries it out."""
    from torch import nn

    for module in modules:
        if not isinstance(module, nn.Module):
            raise TypeError(f"map_in_ram takes modules, not {type(module).__name__}")
    for module in modules:
        setattr(module, _MARK, True)


def is_marked(module: "nn.Module") -> bool:
    return _MARK in vars(module)
