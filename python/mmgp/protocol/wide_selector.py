"""Windows has only `select`, which fails beyond 512 sockets. Anyone can open so many to the server's port."""

import selectors
import time

_MOST_AT_ONCE = 500
_SECONDS_BETWEEN_ROUNDS = 0.02


class WideSelector(selectors.SelectSelector):
    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        """Waits like `select`.

        With too many sockets for one call it polls them in batches, and may return none early.
        """
        keys = list(self.get_map().values())
        if len(keys) <= _MOST_AT_ONCE:
            return super().select(timeout)
        ready = [each for at in range(0, len(keys), _MOST_AT_ONCE) for each in _ready(keys[at : at + _MOST_AT_ONCE])]
        if not ready:
            time.sleep(_SECONDS_BETWEEN_ROUNDS if timeout is None else min(max(timeout, 0), _SECONDS_BETWEEN_ROUNDS))
        return ready


def _ready(keys: list[selectors.SelectorKey]) -> list[tuple[selectors.SelectorKey, int]]:
    with selectors.SelectSelector() as part:
        for key in keys:
            part.register(key.fileobj, key.events, key.data)
        return part.select(0)
