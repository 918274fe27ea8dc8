"""Runs an allocation trace through the real allocator, on a simulated GPU."""

from mmgp.replay.paging import Slowdown, estimate
from mmgp.replay.simulation import Outcome, simulate
from mmgp.replay.syntax import TraceError
from mmgp.replay.trace import Trace, bundled_traces, read_trace

__all__ = ["Outcome", "Slowdown", "Trace", "TraceError", "bundled_traces", "estimate", "read_trace", "simulate"]
