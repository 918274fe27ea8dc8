"""Runs an eager warm-up in the memory of the graph that follows it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from mmgp._install.installation import INSTALLATION
from mmgp.allocator.graphs.arguments import PoolId, current_stream, pool_of

_threads: dict[int, int] = {}  # This maps each open warm-up's id to its thread.


@contextmanager
def graph_warmup(pool: PoolId) -> Iterator[None]:
    """This thread's allocations on the stream that is current now go to the pool.

    So a warm-up, and a capture into that pool inside the scope, use the same memory. Scopes nest.
    """
    named, core = pool_of(pool), INSTALLATION.core
    if core is None:
        yield
        return
    stream = current_stream()
    warmup = core.graphs.begin_warmup(named, stream)
    _threads[warmup] = threading.get_ident()
    try:
        yield
    finally:
        del _threads[warmup]
        core.graphs.end_warmup(stream.device, warmup)


def in_graph_warmup() -> bool:
    return threading.get_ident() in _threads.copy().values()


@contextmanager
def normal_allocations() -> Iterator[None]:
    """Suspends this thread's `graph_warmup`, for a cache that must survive the replays. A capture is not affected."""
    core = INSTALLATION.core
    if core is None:
        yield
        return
    before = core.graphs.suspend_warmups()
    try:
        yield
    finally:
        core.graphs.resume_warmups(before)
