"""Learns which layer follows which."""

from collections.abc import Sequence
from typing import Generic, TypeVar

T = TypeVar("T")


class LayerOrder(Generic[T]):
    """It starts from the order of definition, as a circle. The last two layers decide, as one may serve two places."""

    def __init__(self, defined: Sequence[T]) -> None:
        self.first_uses: dict[T, int] = {}
        self._after_one = dict(zip(defined, [*defined[1:], *defined[:1]], strict=True))
        self._after_two: dict[tuple[T | None, T | None], T] = {}
        self._latest: tuple[T | None, T | None] = (None, None)
        self._predicted: tuple[T | None, T | None] = self._latest
        self._lead = 0

    def record(self, layer: T) -> None:
        last = self._latest[1]
        if last is not None:
            self._after_one[last] = self._after_two[self._latest] = layer
        self._latest = (last, layer)
        self._lead = max(self._lead - 1, 0)
        self.first_uses.setdefault(layer, len(self.first_uses))

    def rewind(self) -> None:
        """The next guess is of what follows the layer that was noted last."""
        self._predicted, self._lead = self._latest, 0

    def predict(self) -> T | None:
        """The layer after the last guess. None once the guesses are a whole round ahead."""
        last = self._predicted[1]
        if last is None or self._lead >= len(self._after_one):
            return None
        layer = self._after_two.get(self._predicted, self._after_one[last])
        self._predicted = (last, layer)
        self._lead += 1
        return layer
