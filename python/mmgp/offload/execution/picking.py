"""Decides when a mixture's experts move only as they are picked, and in which way."""

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from mmgp._torch.aliases import bytes_of
from mmgp.offload.gpu import Gpu
from mmgp.offload.planning.order import LayerOrder
from mmgp.offload.weights.groups import WeightGroup, bytes_in
from mmgp.offload.weights.model_weights import Mixture, ModelWeights
from mmgp.offload.weights.offloaded_tensor import kind_of

_USUAL_PICKS = 2
# With more tokens for each expert than this, few experts are left unpicked, and streaming overlaps with the products.
_MOST_TOKENS_AN_EXPERT = 32


class Way(enum.Enum):
    """How the experts get to the GPU in one call."""

    STREAM = enum.auto()  # All of them are prefetched, as any layer is.
    IN_PLACE = enum.auto()  # The GPU reads the pinned ones over the bus, so the CPU need not learn the picks.
    UPLOAD = enum.auto()  # The picked ones are uploaded. A kernel would read those with many tokens more than once.


class Picking:
    """Holds that state for one plan of a model.

    While it is on, no expert is prefetched. The module of one that is not read in place keeps its placeholders if it
    can, and otherwise gets its layer when it is called.
    """

    def __init__(self, weights: ModelWeights) -> None:
        self.way = Way.STREAM
        self.experts = frozenset(group for mixture in weights.mixtures.values() for group in mixture.layers)
        self.order = LayerOrder([each for each in weights.layers if each not in self.experts])
        self._take_placeholders = set(filter(_takes_placeholders, self.experts))
        self._gains: dict[Mixture, bool] = {}

    @property
    def is_on(self) -> bool:
        return self.way is not Way.STREAM

    def way_for(self, router: nn.Module, mixture: Mixture, args: Any, kwargs: Any, room: Callable[[], int]) -> Way:
        """Chooses by the number of picks that a call's tokens make, and by whether the experts can move alone.

        `room` tells how much VRAM the picked experts may take beside the prefetch buffer.
        """
        if mixture not in self._gains:
            can_be_cut = all(each in self._take_placeholders or _lies_in_place(each) for each in mixture.layers)
            self._gains[mixture] = can_be_cut or len(mixture.layers) >= mixture.experts
        states = next((each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)), None)
        if states is None or not self._gains[mixture]:
            return Way.STREAM
        tokens_an_expert = states.shape[:-1].numel() * _picks_of(router) / mixture.experts
        if tokens_an_expert <= 1:
            return Way.IN_PLACE
        is_one_product = _uses_grouped_products(router) and mixture.layers <= self._take_placeholders
        is_short = tokens_an_expert <= _MOST_TOKENS_AN_EXPERT
        return Way.UPLOAD if is_one_product and is_short and bytes_in(mixture.layers) <= room() else Way.STREAM

    def keeps_placeholders(self, group: WeightGroup) -> bool:
        is_read_in_place = self.way is Way.IN_PLACE and group in self.experts and _lies_in_place(group)
        return self.is_on and group in self._take_placeholders and not is_read_in_place

    def in_place(self, group: WeightGroup, gpu: Gpu) -> torch.Tensor | None:
        """Returns an expert's own pinned RAM as memory of the GPU, if it should be read there."""
        if self.way is not Way.IN_PLACE or not _lies_in_place(group):
            return None
        ram, start, _, _ = group.slices[0].location
        storage = gpu.in_place(ram)
        return None if storage is None else bytes_of(storage)[start : start + group.nbytes]


def _picks_of(router: nn.Module) -> int:
    """Returns how many experts each token picks."""
    holders = (router, *router.children())
    settings = (vars(each).get(name) for each in holders for name in ("top_k", "num_experts_per_tok"))
    return next((each for each in settings if isinstance(each, int)), _USUAL_PICKS)


def _uses_grouped_products(router: nn.Module) -> bool:
    """Returns whether transformers multiplies by all picked experts at once. A loop would wait for each upload."""
    return getattr(getattr(router.experts, "config", None), "_experts_implementation", None) == "grouped_mm"


def _lies_in_place(group: WeightGroup) -> bool:
    """Returns whether the group lies in our own pinned RAM just as it would on the GPU."""
    ram, start, is_pinned, is_original = group.slices[0].location
    is_one_run = all(each.location.ram is ram and each.location.start == start + each.offset for each in group.slices)
    return is_pinned and not is_original and is_one_run


def _takes_placeholders(group: WeightGroup) -> bool:
    """Returns whether the group's modules read it only through PyTorch's dispatcher. Other code may take addresses."""
    return all(
        type(slot.module).__module__.startswith(("torch.nn.", "transformers."))
        and kind_of(slot.table[slot.key]) is None
        for slot in group.slots
    )
