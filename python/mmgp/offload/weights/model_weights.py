"""Lists the weight groups of one model."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from mmgp.offload.planning import plan
from mmgp.offload.weights.groups import WeightGroup


class Mixture(NamedTuple):
    """The experts among which one module routes its tokens."""

    experts: int
    layers: frozenset[WeightGroup]


@dataclass(eq=False)
class ModelWeights:
    # These are too small to stream, so they are on the GPU whenever the model is.
    tiny: list[WeightGroup] = field(default_factory=list)
    layers: list[WeightGroup] = field(default_factory=list)  # These are in the order in which the model defines them.
    sizes: list[plan.Layer] = field(default_factory=list)  # This describes each of `layers` to the planner.
    # These layers hold each module's own weights.
    layers_of: dict[nn.Module, list[WeightGroup]] = field(default_factory=dict)
    mixtures: dict[nn.Module, Mixture] = field(default_factory=dict)

    @property
    def groups(self) -> list[WeightGroup]:
        return [*self.tiny, *self.layers]

    @functools.cached_property
    def _layer_set(self) -> frozenset[WeightGroup]:
        return frozenset(self.layers)

    def layers_under(self, module: nn.Module) -> list[WeightGroup]:
        """Returns the layers of the module and of all of its submodules."""
        return list(dict.fromkeys(group for each in module.modules() for group in self.layers_of.get(each, ())))

    def __contains__(self, group: WeightGroup) -> bool:
        """Returns whether the group is one of the layers. The tiny groups do not count."""
        return group in self._layer_set
