"""Lists the weight groups of one model."""

import functools
from dataclasses import dataclass

from torch import nn

from mmgp.offload.planning import plan
from mmgp.offload.weights.groups import WeightGroup


@dataclass(eq=False)
class ModelWeights:
    tiny: list[WeightGroup]  # These are too small to stream, so they are on the GPU whenever the model is.
    layers: list[WeightGroup]  # These are in the order in which the model defines them.
    sizes: list[plan.Layer]  # This describes each of `layers` to the planner.
    layers_of: dict[nn.Module, list[WeightGroup]]  # These layers hold each module's own weights.

    @property
    def groups(self) -> list[WeightGroup]:
        return [*self.tiny, *self.layers]

    @functools.cached_property
    def _layer_set(self) -> frozenset[WeightGroup]:
        return frozenset(self.layers)

    def break_cycles(self) -> None:
        """Unlinks the groups from their slices, so that their RAM is freed without a garbage collection."""
        for group in self.groups:
            group.slots, group.slices = [], ()

    def __contains__(self, group: WeightGroup) -> bool:
        """Returns whether the group is one of the layers. The tiny groups do not count."""
        return group in self._layer_set
