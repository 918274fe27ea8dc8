"""A parcel's bytes on the GPU, and the real tensors that its modules see there while they run."""

import contextlib
from typing import Any, cast

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from mmgp._torch.aliases import view_of
from mmgp.errors import RamShortError
from mmgp.offload.gpu import Gpu
from mmgp.offload.weights import inference_only
from mmgp.offload.weights.groups import Parcel, Span
from mmgp.offload.weights.placeholder import Placeholder, StandIn, attributes_of

_set_data = vars(torch._C.TensorBase)["data"].__set__


class Lent(StandIn):
    """An ordinary CUDA tensor, except that an edit through `.data` is noticed too."""

    was_assigned = False
    is_recast = False
    _mmgp_weight: Placeholder

    def requires_grad_(self, requires_grad: bool = True) -> torch.Tensor:
        self._mmgp_weight.requires_grad_(requires_grad)
        return super().requires_grad_(requires_grad) if self.is_leaf else self

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not self.is_recast:
            self.check_assignment(value)
        if (value.data_ptr(), value.stride()) != (self.data_ptr(), self.stride()):
            self.was_assigned = True
            with torch.inference_mode(False), torch.no_grad():
                source = value.clone() if isinstance(value, Placeholder) else value
                _set_data(self, view_of(source.untyped_storage(), source))


def save(gpu: Gpu, span: Span, memory: torch.Tensor) -> None:
    """Makes an edit part of the master copy."""
    span.parcel.edition += 1
    gpu.synchronize()  # Queued uploads must still get the old bytes.
    if span.home.is_borrowed and span.home.is_pinned:
        with contextlib.suppress(RamShortError):
            span.move_to(gpu.pin(span.nbytes, "edits"), 0)
    if span.home.is_borrowed:
        span.home = span.pageable_copy()
    span.host.copy_(memory)


class Copy:
    def __init__(self, gpu: Gpu, parcel: Parcel, memory: torch.Tensor, is_resident: bool) -> None:
        self.parcel = parcel
        self.is_resident = is_resident
        self.users = 0
        self._gpu = gpu
        self._memory = memory
        self._storage: torch.UntypedStorage | None = None
        self._former_storages: list[Any] = []
        self._lent: dict[tuple[int, bool, bool], tuple[Placeholder, Lent]] = {}
        self._shown: list[tuple[dict[str, Any], str, Placeholder, Lent]] = []
        with torch.inference_mode(False):
            self._edits = torch.empty(0, device="cpu")  # Every lent tensor, and every view of one, shares its version.
        self._saved_version = self._edits._version

    def storage(self) -> torch.UntypedStorage:
        """One of its own, even in a shared buffer, so that its end tells when the last view has gone."""
        if self._storage is None:
            start, whole = int(self._memory.storage_offset()), self._memory.untyped_storage()
            self._storage = whole if self.is_resident else whole[start : start + self.parcel.nbytes]
        return self._storage

    def bytes_of(self, span: Span) -> torch.Tensor:
        return self._memory[span.offset : span.offset + span.nbytes]

    def show(self) -> None:
        """A slot that has been given another tensor meanwhile is left alone."""
        self.users += 1
        if self.users == 1:
            records = torch.is_grad_enabled()
            for slot in self.parcel.slots:
                table = slot.table
                weight = table.get(slot.key)
                if type(weight) is Placeholder and weight.span.parcel is self.parcel:
                    key = (id(weight), weight.requires_grad, records)
                    if key not in self._lent:
                        self._lent[key] = (weight, self._lend(weight, records))
                        self._lent[key][1].is_recast = slot.is_recast
                    self._shown.append((table, slot.key, *self._lent[key]))
                    table[slot.key] = self._lent[key][1]

    def hide(self) -> None:
        if self.users > 1:
            self.users -= 1
        else:
            self.settle()

    def settle(self) -> None:
        """Puts the placeholders back, whoever uses it, and saves any edit. It can be repeated after an interruption."""
        version, assigned = self._edits._version, {}
        is_edited = version != self._saved_version
        for table, key, weight, lent in self._shown:
            if table.get(key) is lent:
                table[key] = weight
            if lent.was_assigned:
                self._lent.clear()
                if is_edited or not lent.is_recast:
                    assigned[id(weight)] = (weight, lent)
        if is_edited:
            for span in self.parcel.spans:
                save(self._gpu, span, self.bytes_of(span))
        for weight, lent in assigned.values():
            weight.data = lent.detach().to(weight.dtype)
        self._saved_version = version
        self._shown.clear()
        self.users = 0

    def has_escaped(self) -> bool:
        """Whether a view of it is alive outside, such as the rows of a position table that a module has returned."""
        if self._storage is not None:
            self._former_storages.append(StorageWeakRef(self._storage))  # type: ignore[no-untyped-call]
        self._storage = None
        self._lent.clear()
        self._former_storages = [each for each in self._former_storages if not each.expired()]
        return bool(self._former_storages)

    def _lend(self, weight: Placeholder, records: bool) -> Lent:
        with torch.inference_mode(False):
            lent: Any = torch.Tensor._make_subclass(Lent, self._edits)
            _set_data(lent, view_of(self.storage(), weight, weight.span.offset))
            if weight.requires_grad and records:
                lent = inference_only.without_gradient(lent).as_subclass(Lent)
            elif weight.requires_grad:  # Kernels are chosen by this flag, so it must be the weight's.
                lent.requires_grad = True
        vars(lent).update(attributes_of(weight), _is_param=isinstance(weight, torch.nn.Parameter), _mmgp_weight=weight)
        return cast(Lent, lent)
