"""Describes a hooked method to the scheduler."""

from typing import NamedTuple

from torch import nn

from mmgp.offload.execution.model import OffloadedModel


class HookPoint(NamedTuple):
    module: nn.Module
    models: list[OffloadedModel]  # The module is part of each of these models.
    is_step: bool  # This is false for a method that runs many steps, such as `generate`.
