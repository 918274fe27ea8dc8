"""What offloading knows of one model."""

import functools
from dataclasses import dataclass

from torch import nn

from mmgp.offload.planning import plan
from mmgp.offload.weights.groups import WeightGroup


@dataclass(eq=False)
class ModelWeights:
    tiny: list[WeightGroup]  # Not worth a copy of their own, so they stay on the GPU with the model.
    layers: list[WeightGroup]  # In the order of definition.
    sizes: list[plan.Layer]  # Of `layers`.
    layers_of: dict[nn.Module, list[WeightGroup]]  # The layers of each module's own weights.

    @property
    def groups(self) -> list[WeightGroup]:
        return [*self.tiny, *self.layers]

    @functools.cached_property
    def _layer_set(self) -> frozenset[WeightGroup]:
        return frozenset(self.layers)

    def break_cycles(self) -> None:
        """A parcel and its spans refer to one another, and must not keep RAM alive until the next collection."""
        for group in self.groups:
            group.slots, group.slices = [], ()

    def __contains__(self, group: WeightGroup) -> bool:
        return group in self._layer_set
