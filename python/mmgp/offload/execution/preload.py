"""Measures the VRAM that a model's steps need beside its weights."""

from collections import deque

import torch

from mmgp import allocator
from mmgp.sizes import MIB

_STEPS_REMEMBERED = 8  # Sizes that alternate should not make layers come and go.
_GROWTH = 1.05
_SLACK = 128 * MIB  # For what is not a tensor: kernels and libraries are loaded at their first use.


class Preload:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._needs: deque[int] = deque([0], maxlen=_STEPS_REMEMBERED)
        self._floor = 0
        self._slack = _SLACK

    def begin_step(self) -> None:
        allocator.mark_reset(self._device)
        self._floor = allocator.mark_peak(self._device)

    def note_shed(self, nbytes: int) -> None:
        self._floor -= nbytes

    def end_step(self) -> None:
        self._needs.append(allocator.mark_peak(self._device) - self._floor)

    def left_of(self, spare: int) -> int:
        return spare - int(max(self._needs) * _GROWTH) - self._slack

    def aim_lower(self) -> None:
        self._slack *= 2
