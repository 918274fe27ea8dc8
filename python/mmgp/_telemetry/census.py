"""Finds the process's models and optimizers, and tells the ledgers which allocations are theirs.

A stack alone cannot say so: `copy.deepcopy` runs in the original's modules, and loaders and optimizers run in none.
"""

import contextlib
import gc
import itertools
import os
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

from mmgp._telemetry.names import NAMES, modules_of
from mmgp._telemetry.recorder import RAM, VRAM
from mmgp.native.ledger_abi import Ownership, Role

# A census halts the job's threads. These durations are in seconds.
_BURST = 0.5
_LONGEST_HOLD = 2
_IDLE_PER_BUSY = 2000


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
    def __init__(self) -> None:
        self.version = 0  # This number rises whenever a census has changed an origin.
        self._optimizers: list[weakref.ref[Any]] = []
        self._searching, self._claiming = _Allowance(), _Allowance()
        self._searched_at = self._claimed_at = (0, 0)  # These are what `_unexplained` gave afterwards.
        self._fruitless = 0
        self._rests_until = 0.0
        self._new_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.RLock()

    def take(self, searches: bool = True) -> None:
        """Takes a census that the job has asked for. Without a search, it knows no new model."""
        self._take(_Allowance() if searches else None, _Allowance())

    def _take(self, searching: _Allowance | None, claiming: _Allowance) -> bool:
        """Returns whether anything has changed."""
        with self._lock:
            if "torch.nn" not in sys.modules or not (VRAM.ledger or RAM.ledger):
                return False
            before = (NAMES.version, _unexplained(0)[0])
            gc.callbacks.append(self._hold_collection_back)
            try:
                if searching:
                    with searching.spending():
                        self._search()
                with claiming.spending():
                    self._claim_all()
            finally:
                gc.callbacks.remove(self._hold_collection_back)
            is_fruitful = NAMES.version != before[0] or _unexplained(0)[0] < before[1]
            self.version += 1
            return is_fruitful

    def take_if_affordable(self, least_age: float = 0) -> bool:
        """Takes a census if allocations of that age have come or gone unexplained, and it has not cost too much."""
        with self._lock:
            if not self._claiming.is_left:
                return False
            unexplained = _unexplained(least_age)
            searches = self._searching.is_left and unexplained != self._searched_at
            if not searches and unexplained == self._claimed_at:
                return False
            is_fruitful = self._take(self._searching if searches else None, self._claiming)
            self._fruitless = 0 if is_fruitful else self._fruitless + 1
            self._claimed_at = _unexplained(least_age)
            if searches:
                self._searched_at = self._claimed_at
            return True

    def take_now_and_then(self) -> None:
        """The agent calls this at each sample. It waits longer after each census that has found nothing."""
        if time.monotonic() >= self._rests_until and self.take_if_affordable(least_age=0.3):
            self._rests_until = time.monotonic() + min(2**self._fruitless - 1, 300) * 2

    def _hold_collection_back(self, stage: str, facts: dict[str, int]) -> None:
        """A census refers to every model, so `del model; gc.collect()` in another thread would not free one."""
        if stage == "start" and facts["generation"] == 2 and self._lock.acquire(timeout=_LONGEST_HOLD):
            self._lock.release()

    def _search(self) -> None:
        """An address is not safe to dereference, so the garbage collector is asked for the objects."""
        bases = [
            getattr(sys.modules.get(home), name, None)
            for home, name in (("torch.nn", "Module"), ("torch.optim", "Optimizer"))
        ]
        modules, optimizers = ({id(each) for each in _family_of(base)} for base in bases)
        found = _instances_of(modules | optimizers)
        NAMES.name_by_class(each for each in found if id(type(each)) in modules)
        self._optimizers = [weakref.ref(each) for each in found if id(type(each)) in optimizers]

    def _claim_all(self) -> None:
        torch = sys.modules["torch"]
        owners: dict[int, tuple[Any, Any]] = {}  # For each weight, these are its module and its model.
        training: dict[int, Counter[str]] = {}
        with torch._C.DisableTorchFunction():
            # Where weights are shared, a named model comes first, and then the first module.
            for model in sorted(NAMES.models(), key=lambda each: not each.is_named):
                root = model.root()
                for _, module in modules_of(root):
                    for weight in _weights_of(module) if NAMES.model_of(module) is model else ():
                        if id(weight) not in owners:
                            owners[id(weight)] = (module, root)
                            _claim(weight, Role.WEIGHT, module, root)
                            _claim(weight.grad if weight.is_leaf else None, Role.GRADIENT, module, root)
            for optimizer in filter(None, (each() for each in self._optimizers)):
                for group in list(vars(optimizer).get("param_groups", ())):
                    for weight in list(group.get("params", ())):
                        state = vars(optimizer).get("state", {}).get(weight, {})
                        for tensor in list(state.values()) if isinstance(state, dict) else ():
                            _claim(tensor, Role.OPTIMIZER_STATE, *owners.get(id(weight), (None, None)))
                        if weight.is_cuda and weight.requires_grad:
                            training.setdefault(weight.get_device(), Counter()).update(_needs(optimizer, group, weight))
        VRAM.training = dict(training)


def _unexplained(least_age: float) -> tuple[int, int]:
    """Returns the bytes that have no role, and the number of origins that have no model."""
    recorders = [(each.ledger, each.describer) for each in (VRAM, RAM)]
    return (
        sum(ledger.unclaimed(least_age) for ledger, _ in recorders if ledger),
        sum(describer.strangers for _, describer in recorders if describer),
    )


def _family_of(base: type | None) -> list[type]:
    family = [base] if base else []
    for member in family:
        family += type.__subclasses__(member)
    return family


def _instances_of(classes: set[int]) -> list[Any]:
    """Returns the objects whose classes have these IDs.

    The list of all objects is made, read and emptied within one call into C. A thread that ran meanwhile could not
    free its tensors, and would fail if it was building a tuple.
    """
    holder: list[list[Any]] = []
    make = map(holder.append, itertools.starmap(gc.get_objects, [()]))
    are_wanted = map(classes.__contains__, map(id, map(type, itertools.chain.from_iterable(holder))))
    read = itertools.compress(itertools.chain.from_iterable(holder), are_wanted)
    return list(itertools.chain(filter(None, make), read, filter(None, map(list.clear, holder))))


def _weights_of(module: Any) -> list[Any]:
    tables = (vars(module).get(name, {}) for name in ("_parameters", "_buffers"))
    return [each for table in tables for each in list(table.values()) if isinstance(each, sys.modules["torch"].Tensor)]


def _claim(tensor: Any, role: Role, module: Any, root: Any) -> None:
    if not isinstance(tensor, sys.modules["torch"].Tensor):
        return
    # A sparse or an uninitialized tensor has no storage to ask for.
    with contextlib.suppress(RuntimeError, ValueError, AttributeError):
        if hasattr(type(tensor), "__tensor_flatten__"):  # Quantized and sharded tensors only wrap others.
            for name in tensor.__tensor_flatten__()[0]:
                _claim(getattr(tensor, name), role, module, root)
            return
        recorder = VRAM if tensor.is_cuda else RAM if tensor.is_cpu else None
        if recorder is None or recorder.ledger is None:
            return
        storage = tensor.untyped_storage()
        if storage.device.type == "meta" or not storage.nbytes():
            return
        # A storage that many weights share is no one module's.
        modules = (
            (id(module), id(root)) if module is not None and 2 * tensor.nbytes > storage.nbytes() else (None, None)
        )
        # To take its address would fix a storage in place, so the pager looks that up itself.
        address = 0 if tensor.is_cuda and VRAM.has_pager else storage.data_ptr()
        ownership = Ownership(storage._cdata, address, *modules, max(tensor.get_device(), 0), role)
        recorder.ledger.claim(recorder.core, ownership)


def _needs(optimizer: Any, group: dict[str, Any], weight: Any) -> dict[str, int]:
    nbytes = weight.numel() * weight.element_size()
    if type(optimizer).__module__ not in ("torch.optim.adam", "torch.optim.adamw"):
        return {"trainable": nbytes}
    has_temporaries = not group.get("fused") and group.get("foreach") is not False
    return {
        "trainable": nbytes,
        "adam_parameters": weight.numel(),
        "adam_state": nbytes * (3 if group.get("amsgrad") else 2),
        "adam_temporaries": nbytes * has_temporaries,
    }


CENSUS = Census()
