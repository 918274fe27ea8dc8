"""Those who are told of a failed request. They stand apart from the notices, which need torch."""

from collections.abc import Callable

# Each of these is called with the device and the size of a request that has failed, before the error is raised.
OOM_LISTENERS: list[Callable[[int, int], None]] = []
