"""What offloading knows of one model."""

import functools
from dataclasses import dataclass

from torch import nn

from mmgp.offload.planning import plan
from mmgp.offload.weights.groups import Parcel


@dataclass(eq=False)
class Weights:
    tiny: list[Parcel]  # Not worth a copy of their own, so they stay on the GPU with the model.
    layers: list[Parcel]  # In the order of definition.
    sizes: list[plan.Layer]  # Of `layers`.
    needs: dict[nn.Module, list[Parcel]]  # The layers of each module's own weights.

    @property
    def parcels(self) -> list[Parcel]:
        return [*self.tiny, *self.layers]

    @functools.cached_property
    def ranking(self) -> list[int]:
        return plan.ranking(self.sizes)

    @functools.cached_property
    def _layer_set(self) -> frozenset[Parcel]:
        return frozenset(self.layers)

    def forget_modules(self) -> None:
        """A parcel and its spans refer to one another, and must not keep RAM alive until the next collection."""
        for parcel in self.parcels:
            parcel.slots, parcel.spans = [], ()

    def __contains__(self, parcel: Parcel) -> bool:
        return parcel in self._layer_set
