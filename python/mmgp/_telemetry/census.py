"""Decides when to take an inventory of the job's models, and keeps that from harming the job."""

import contextlib
import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

from mmgp._telemetry.inventory import Inventory
from mmgp._telemetry.names import NAMES
from mmgp._telemetry.recorder import RAM, VRAM
from mmgp._torch import callbacks
from mmgp.native import abi

# A census halts the job's threads. These durations are in seconds.
_BURST = 0.5
_IDLE_PER_BUSY = 2000
_LONGEST_HOLD, _GRACE = 5, 0.2


class _Allowance:
    """Lets a task take `_BURST` seconds at once, and in the long run one part in `_IDLE_PER_BUSY`."""

    def __init__(self) -> None:
        self._repaid_at = 0.0

    @property
    def is_left(self) -> bool:
        return self._repaid_at - time.monotonic() < _BURST * _IDLE_PER_BUSY

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._repaid_at = max(self._repaid_at, time.monotonic()) + (time.perf_counter() - start) * _IDLE_PER_BUSY


class Census:
    """A census refers to every model. While it runs, another thread's `del model` frees nothing.

    So a full garbage collection waits for it to end, and so does a request for which VRAM is short.
    """

    def __init__(self) -> None:
        self.version = 0  # This number rises with each census.
        self._inventory = Inventory()
        self._searching, self._claiming = _Allowance(), _Allowance()
        self._searched_at = self._claimed_at = (0, 0)  # These are what `_unexplained` gave afterwards.
        self._fruitless = 0
        self._rests_until = self._ended_at = 0.0
        self._native_hook = abi.PressureCallback(self._hold_request_back)
        self._is_hooked = self._has_guarded = False
        self._retried = threading.local()
        self._new_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.RLock()

    def take(self, searches: bool = True) -> None:
        """Takes a census that the job has asked for. Without a search, it knows no new model."""
        self._take(_Allowance() if searches else None, _Allowance())

    def take_if_affordable(self, least_age: float = 0, before: Callable[[], None] = lambda: None) -> bool:
        """Takes a census if allocations of that age have come or gone unexplained, and it has not cost too much."""
        with self._lock:
            if not self._claiming.is_left:
                return False
            unexplained = _unexplained(least_age)
            searches = self._searching.is_left and unexplained != self._searched_at
            if not searches and unexplained == self._claimed_at:
                return False
            before()
            is_fruitful = self._take(self._searching if searches else None, self._claiming)
            self._fruitless = 0 if is_fruitful else self._fruitless + 1
            self._claimed_at = _unexplained(least_age)
            if searches:
                self._searched_at = self._claimed_at
            return True

    def take_now_and_then(self) -> None:
        """The agent calls this at each sample. It waits longer after each census that has found nothing."""
        if time.monotonic() >= self._rests_until and self.take_beside_the_job(least_age=0.3):
            self._rests_until = time.monotonic() + min(2**self._fruitless - 1, 300) * 2

    def take_beside_the_job(self, least_age: float = 0) -> bool:
        """Works like `take_if_affordable`, for the agent's thread. That must call `stand_down` some time later."""
        return self.take_if_affordable(least_age, before=self._hook_in)

    def _hook_in(self) -> None:
        # A job that spills does not run out of VRAM, and a hook would slow its pager down.
        if VRAM.core is not None and not VRAM.spills:
            if not self._has_guarded:
                callbacks.guard_entry(self._hold_request_back)
                self._has_guarded = True
            VRAM.core.pressure.add_reclaim_hook(self._native_hook)
            self._is_hooked = True

    def stand_down(self, at_once: bool = False) -> None:
        """Stops holding requests back. One that was short during a census may ask for a moment after its end."""
        if self._is_hooked and VRAM.core is not None and (at_once or time.monotonic() > self._ended_at + _GRACE):
            VRAM.core.pressure.remove_reclaim_hook(self._native_hook)
            self._is_hooked = False

    def _take(self, searching: _Allowance | None, claiming: _Allowance) -> bool:
        """Returns whether anything has changed."""
        with self._lock:
            if "torch.nn" not in sys.modules or not (VRAM.ledger or RAM.ledger):
                return False
            names_version, unclaimed = NAMES.version, _unexplained(0)[0]
            gc.callbacks.append(self._hold_collection_back)
            try:
                if searching:
                    with searching.spending():
                        self._inventory.search()
                with claiming.spending():
                    self._inventory.claim_all()
            finally:
                gc.callbacks.remove(self._hold_collection_back)
            self.version, self._ended_at = self.version + 1, time.monotonic()
            return NAMES.version != names_version or _unexplained(0)[0] < unclaimed

    def _await_the_end(self) -> None:
        if self._lock.acquire(timeout=_LONGEST_HOLD):
            self._lock.release()

    def _hold_collection_back(self, stage: str, facts: dict[str, int]) -> None:
        if stage == "start" and facts["generation"] == 2:
            self._await_the_end()

    def _hold_request_back(self, size: int, device: int) -> int:
        """Has each thread try once more after each census."""
        should_retry = False
        with callbacks.contained("Waiting for a census"):
            self._await_the_end()
            should_retry = getattr(self._retried, "version", None) != self.version
            self._retried.version = self.version
        return int(should_retry)


def _unexplained(least_age: float) -> tuple[int, int]:
    """Returns the bytes that have no role, and the number of origins that have no model."""
    recorders = [(each.ledger, each.describer) for each in (VRAM, RAM)]
    return (
        sum(ledger.unclaimed(least_age) for ledger, _ in recorders if ledger),
        sum(describer.strangers for _, describer in recorders if describer),
    )


CENSUS = Census()
