"""Finds the process's models and optimizers, and tells the ledgers which allocations are theirs.

A stack alone cannot say so: `copy.deepcopy` runs in the original's modules, and loaders and optimizers run in none.

This runs beside the job's threads. It must never read a weight's `grad`: PyTorch releases the GIL while it destroys
one, and a read at that time would revive it.
"""

import gc
import itertools
import sys
import weakref
from collections import Counter
from typing import Any

from mmgp import wrappers
from mmgp._telemetry.names import NAMES, modules_of
from mmgp._telemetry.recorder import RAM, VRAM
from mmgp._torch import callbacks
from mmgp.native.ledger_abi import Ownership, Role

_Owner = tuple[Any, Any]  # It is a module and its model.
_NOBODY: _Owner = (None, None)
_NO_GPU = -1


class Inventory:
    def __init__(self) -> None:
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def search(self) -> None:
        """An address is not safe to dereference, so the garbage collector is asked for the objects."""
        bases = (("torch.nn", "Module"), ("torch.optim", "Optimizer"))
        modules, optimizers = (_family_of(getattr(sys.modules.get(home), name, None)) for home, name in bases)
        found = _instances_of(modules | optimizers)
        self._optimizers.update({id(each): each for each in found if id(type(each)) in optimizers})
        with callbacks.ignored():
            NAMES.name_by_class([each for each in found if id(type(each)) in modules])

    def claim_all(self) -> None:
        """The job's objects may fail in any way. What they hold then keeps the origin that its stack has given it."""
        owners: dict[int, _Owner] = {}
        needs: dict[int, tuple[int, dict[str, int]]] = {}
        training: dict[int, Counter[str]] = {}
        with sys.modules["torch"]._C.DisableTorchFunction():
            # Where weights are shared, a named model comes first, and then the first module.
            for model in sorted(NAMES.models(), key=lambda each: not each.is_named):
                root, by_device = model.root(), Counter[int]()
                for module in (each for _, each in modules_of(root) if NAMES.model_of(each) is model):
                    with callbacks.ignored():
                        by_device.update(_claim_weights((module, root), owners))
                for device in by_device.keys() - {_NO_GPU}:
                    figures = training.setdefault(device, Counter())
                    figures["weights_elsewhere"] += by_device[_NO_GPU]
                    with callbacks.ignored():
                        figures["logits_ratio"] = max(figures["logits_ratio"], _logits_ratio(root))
            for optimizer in list(self._optimizers.values()):
                with callbacks.ignored():
                    _claim_state(optimizer, owners, needs)
        for device, own in needs.values():
            training.setdefault(device, Counter()).update(own)
        VRAM.training = dict(training)


def _family_of(base: type | None) -> set[int]:
    family = [base] if base else []
    for member in family:
        family += type.__subclasses__(member)
    return set(map(id, family))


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


def _claim_weights(owner: _Owner, owners: dict[int, _Owner]) -> Counter[int]:
    """Returns the weights' bytes by GPU."""
    by_device: Counter[int] = Counter()
    for table in ("_parameters", "_buffers"):
        for weight in list(vars(owner[0]).get(table, {}).values()):
            if id(weight) not in owners and weight is not None:
                owners[id(weight)] = owner
                _claim(weight, Role.WEIGHT, owner)
                for leaf in wrappers.leaves(weight):
                    by_device[leaf.get_device() if leaf.is_cuda else _NO_GPU] += leaf.numel() * leaf.element_size()
    return by_device


def _logits_ratio(root: Any) -> int:
    for path, module in modules_of(root):
        if path.rpartition(".")[2] == "lm_head":
            weight = vars(module)["_parameters"]["weight"]
            return round(4 * int(weight.shape[0]) / int(weight.shape[1] * weight.element_size()))
    return 0


def _claim_state(optimizer: Any, owners: dict[int, _Owner], needs: dict[int, tuple[int, dict[str, int]]]) -> None:
    """Also notes each weight's GPU and its part of a `Situation`. A wrapper of an optimizer has no groups."""
    for group in list(vars(optimizer).get("param_groups", ())):
        for weight in list(group["params"]):
            for tensor in list(optimizer.state.get(weight, {}).values()):
                _claim(tensor, Role.OPTIMIZER_STATE, owners.get(id(weight), _NOBODY))
            if weight.is_cuda and weight.requires_grad:
                needs[id(weight)] = (weight.get_device(), _needs(optimizer, group, weight))


def _claim(tensor: Any, role: Role, owner: _Owner) -> None:
    if not isinstance(tensor, sys.modules["torch"].Tensor):
        return
    for leaf in wrappers.leaves(tensor):
        recorder = VRAM if leaf.is_cuda else RAM if leaf.is_cpu else None
        if recorder is None or recorder.ledger is None or not sys.modules["torch"]._C._has_storage(leaf):
            continue
        storage = leaf.untyped_storage()
        if storage.device.type == "meta" or not storage.nbytes():
            continue
        # A storage that many weights share is no one module's.
        is_own = owner is not _NOBODY and 2 * leaf.nbytes > storage.nbytes()
        modules = map(id, owner) if is_own else _NOBODY
        # To take its address would fix a storage in place, so the pager looks that up itself.
        address = 0 if leaf.is_cuda and VRAM.has_pager else storage.data_ptr()
        ownership = Ownership(storage._cdata, address, *modules, max(leaf.get_device(), 0), role)
        recorder.ledger.claim(recorder.core, ownership)


def _needs(optimizer: Any, group: dict[str, Any], weight: Any) -> dict[str, int]:
    parts = list(wrappers.leaves(weight))  # A sharded weight has only its own part here.
    nbytes = sum(each.nbytes for each in parts)
    if type(optimizer).__module__ not in ("torch.optim.adam", "torch.optim.adamw"):
        return {"trainable": nbytes}
    has_temporaries = not group.get("fused") and group.get("foreach") is not False
    return {
        "trainable": nbytes,
        "adam_parameters": sum(each.numel() for each in parts),
        "adam_state": nbytes * (3 if group.get("amsgrad") else 2),
        "adam_temporaries": nbytes * has_temporaries,
    }
