"""Applies one model's options to the VRAM that is free, and decides which of its layers stay on the GPU."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mmgp.offload.options import ModelOptions
from mmgp.offload.planning import plan
from mmgp.sizes import Size


class Vram(NamedTuple):
    """The state of the GPU's memory at one moment, in bytes."""

    spare: int  # New tensors can have this much.
    total: int
    held_by_others: int  # The weights of the other offloaded models take this much.


class Planner:
    """Places the layers of one model. It names each layer by its index in `layers`.

    `tiny_bytes` is the size of the model's tiny weights, which are on the GPU whenever the model is.
    """

    def __init__(self, layers: Sequence[plan.Layer], tiny_bytes: int, options: ModelOptions) -> None:
        self.model_bytes = tiny_bytes + sum(layer.nbytes for layer in layers)
        self._layers = layers
        self._tiny_bytes = tiny_bytes
        self._options = options

    def cap(self, vram: Vram, held: int = 0) -> int:
        """Returns how many more bytes of weights the model may put on the GPU, where it already has `held` bytes.

        The result is negative if the offloaded models together are over the cap on weights.
        """
        held += vram.held_by_others
        usable = min(vram.spare + held, vram.total)
        return plan.cap_on_weights(usable, self._options.largest_share, self._options.working.of(vram.total)) - held

    def is_forced_to_stream(self, vram: Vram) -> bool:
        """Returns whether the model has an unlimited budget, but is too large to come to the GPU whole."""
        return self._options.budget == Size() and self.model_bytes > self.cap(vram)

    def place(self, vram: Vram) -> plan.Placement:
        """Chooses the resident layers and the size of the prefetch buffer, for a model that is not on the GPU."""
        budget, window = self._options.budget, self._options.window
        if budget is None or (self._options.preloads and self.is_forced_to_stream(vram)):
            # Only the buffer is planned. The preload adds layers once it has measured the activations.
            wanted = self._tiny_bytes + plan.wanted_buffer_size(self._layers, window)
        else:
            wanted = self.model_bytes if budget == Size() else budget.of(vram.total)
        return plan.place(self._layers, min(wanted, self.cap(vram)) - self._tiny_bytes, window)

    def preload_candidates(self, is_eligible: Callable[[int], bool]) -> list[int]:
        """Returns the eligible layers in the order in which they should be preloaded."""
        return [index for index in self._ranking if is_eligible(index)]

    def choose_preload(self, candidates: Sequence[int], vram: Vram, held: int, room: int) -> list[int]:
        """Returns the candidates that fit both in `room` and under the cap, beside the model's `held` bytes."""
        return plan.fill(self._layers, candidates, min(room, self.cap(vram, held)))

    @functools.cached_property
    def _ranking(self) -> list[int]:
        return plan.ranking(self._layers)
