"""Measures the VRAM that a model's steps need beside its weights."""

from collections import deque

import torch

from mmgp import allocator
from mmgp.sizes import MIB

_STEPS_REMEMBERED = 8  # Inputs whose sizes alternate should not make layers come and go.
_GROWTH = 1.05
_MARGIN = 128 * MIB  # Kernels and libraries take VRAM too, and are loaded at their first use.


class ActivationEstimator:
    """Predicts the peak VRAM of the next step from the recent ones, so that weights can have the rest."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._peaks: deque[int] = deque([0], maxlen=_STEPS_REMEMBERED)
        self._baseline = 0
        self._margin = _MARGIN

    def begin_step(self) -> None:
        allocator.mark_reset(self._device)
        self._baseline = allocator.mark_peak(self._device)

    def note_evicted(self, nbytes: int) -> None:
        """Accounts for weights that were evicted during the step, whose VRAM the activations may then have used."""
        self._baseline -= nbytes

    def end_step(self) -> None:
        self._peaks.append(allocator.mark_peak(self._device) - self._baseline)

    def room_for_weights(self, spare: int) -> int:
        """Returns how much of the `spare` VRAM the next step is not expected to need."""
        return spare - int(max(self._peaks) * _GROWTH) - self._margin

    def increase_margin(self) -> None:
        self._margin *= 2
