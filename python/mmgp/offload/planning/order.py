"""Learns the order in which a model uses its layers, so that they can be prefetched."""

from collections.abc import Sequence
from typing import Generic, TypeVar

T = TypeVar("T")


class LayerOrder(Generic[T]):
    """Predicts each layer from the two before it, because a layer may be called from two places.

    Until it has seen otherwise, it assumes the order of definition, with the first layer following the last.
    """

    def __init__(self, defined: Sequence[T]) -> None:
        self.first_uses: dict[T, int] = {}
        self._after_one = dict(zip(defined, [*defined[1:], *defined[:1]], strict=True))
        self._after_two: dict[tuple[T | None, T | None], T] = {}
        self._latest: tuple[T | None, T | None] = (None, None)
        self._predicted: tuple[T | None, T | None] = self._latest
        self._lead = 0

    def record(self, layer: T) -> None:
        """Learns that this layer is used now."""
        last = self._latest[1]
        if last is not None:
            self._after_one[last] = self._after_two[self._latest] = layer
        self._latest = (last, layer)
        self._lead = max(self._lead - 1, 0)
        self.first_uses.setdefault(layer, len(self.first_uses))

    def rewind(self) -> None:
        """Restarts the predictions from the layer that was recorded last."""
        self._predicted, self._lead = self._latest, 0

    def predict(self) -> T | None:
        """Returns the layer after the last one predicted, or None once the predictions are a whole round ahead."""
        last = self._predicted[1]
        if last is None or self._lead >= len(self._after_one):
            return None
        layer = self._after_two.get(self._predicted, self._after_one[last])
        self._predicted = (last, layer)
        self._lead += 1
        return layer
