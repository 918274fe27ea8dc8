"""Holds a weight group's bytes on the GPU, and the real tensors that its modules see while they run."""

import contextlib
import sys
from typing import Any, cast

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from mmgp._torch.aliases import view_of
from mmgp.errors import RamShortError
from mmgp.offload.gpu import Gpu
from mmgp.offload.weights import inference_only
from mmgp.offload.weights.groups import HostSlice, WeightGroup
from mmgp.offload.weights.offloaded_tensor import OffloadedTensor, attributes_of, dress, set_data
from mmgp.offload.weights.placeholder import Placeholder


class DeviceWeight(OffloadedTensor):
    """The tensor that a running module sees. It is an ordinary CUDA tensor that also notices edits of `.data`."""

    was_assigned = False
    is_recast = False
    _mmgp_weight: Placeholder
    _mmgp_plain: torch.Tensor | None = None

    def requires_grad_(self, requires_grad: bool = True) -> torch.Tensor:
        self._mmgp_weight.requires_grad_(requires_grad)
        return super().requires_grad_(requires_grad) if self.is_leaf else self

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.check_assignment(value, self._mmgp_weight.host_slice.group.owner)
        if _layout(value) != _layout(self):
            self.was_assigned, self._mmgp_plain = True, None
            with torch.inference_mode(False), torch.no_grad():
                source = value.clone() if isinstance(value, Placeholder) else value
                set_data(self, view_of(source.untyped_storage(), source))

    def plain(self, records_grad: bool) -> torch.Tensor:
        """Returns an alias of the class that the weight had before offloading, for a compiler. It has no gradient."""
        if self._mmgp_plain is not None:
            return self._mmgp_plain
        weight = self._mmgp_weight
        kind = torch.nn.Parameter if isinstance(weight, torch.nn.Parameter) else torch.Tensor
        with torch.inference_mode(False):
            alias: torch.Tensor = torch.Tensor._make_subclass(kind, self, weight.requires_grad and not records_grad)
        vars(alias).update(attributes_of(self))
        self._mmgp_plain = dress(alias, weight._mmgp_kind)
        return self._mmgp_plain


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def write_back(gpu: Gpu, host_slice: HostSlice, memory: torch.Tensor) -> None:
    """Copies a slice's edited bytes from the GPU to the master copy, without changing the model's original storage."""
    host_slice.group.version += 1
    gpu.synchronize()  # Queued uploads must still get the old bytes.
    if host_slice.location.is_original and host_slice.location.is_pinned:
        with contextlib.suppress(RamShortError):
            host_slice.move_to(gpu.pin(host_slice.nbytes, "edits"), 0)
    if host_slice.location.is_original:
        host_slice.location = host_slice.pageable_copy()
    host_slice.tensor.copy_(memory)


class DeviceCopy:
    """One weight group on the GPU. A resident copy has memory of its own and stays between uses."""

    def __init__(self, gpu: Gpu, group: WeightGroup, memory: torch.Tensor, is_resident: bool) -> None:
        self.group = group
        self.is_resident = is_resident
        self.users = 0
        self._gpu = gpu
        self._memory = memory
        self._storage: torch.UntypedStorage | None = None
        self._former_storages: list[Any] = []
        self._device_weights: dict[tuple[int, bool, bool], tuple[Placeholder, DeviceWeight]] = {}
        # A streamed copy's tensors serve again for as long as `_state` and `_source` give these.
        self._first_state: list[int] | None = None
        self._first_source: list[int] = []
        self._swapped: list[tuple[dict[str, Any], str, Placeholder, DeviceWeight]] = []
        with torch.inference_mode(False):
            # Every device weight, and every view of one, shares this tensor's version, so any edit shows in it.
            self._version_counter = torch.empty(0, device="cpu")
        self._saved_version = self._version_counter._version

    def storage(self) -> torch.UntypedStorage:
        """Returns a storage object for this copy alone, even in the prefetch buffer. It lives as long as any view."""
        if self._storage is None:
            start, whole = int(self._memory.storage_offset()), self._memory.untyped_storage()
            self._storage = whole if self.is_resident else whole[start : start + self.group.nbytes]
        return self._storage

    def bytes_of(self, host_slice: HostSlice) -> torch.Tensor:
        return self._memory[host_slice.offset : host_slice.offset + host_slice.nbytes]

    def swap_in(self) -> None:
        """Replaces the group's placeholders with device weights until the matching `swap_out`. Calls can nest.

        A slot that has been given another tensor since offloading is left alone.
        """
        self.users += 1
        if self.users > 1:
            return
        if not self.is_resident and self._first_source != self._source():
            self._drop_tensors()
        records_grad, is_unshared, places = torch.is_grad_enabled(), self._storage is None, []
        for slot in self.group.slots:
            table = slot.table
            weight = table.get(slot.key)
            if isinstance(weight, Placeholder) and weight.host_slice.group is self.group:
                key = (id(weight), weight.requires_grad, records_grad)
                if key not in self._device_weights:
                    self._device_weights[key] = (weight, self._make_weight(weight, records_grad))
                    self._device_weights[key][1].is_recast = slot.is_recast
                places.append((table, slot.key, key))
        if is_unshared and not self.is_resident and not records_grad:
            self._first_state, self._first_source = self._state(), self._source()
        for table, name, key in places:
            self._swapped.append((table, name, *self._device_weights[key]))
            table[name] = self._device_weights[key][1]

    def swap_out(self) -> None:
        if self.users > 1:
            self.users -= 1
        else:
            self.flush()

    def flush(self) -> None:
        """Puts the placeholders back, even if users remain, and saves any edit.

        It can be repeated after an interruption.
        """
        version, assigned = self._version_counter._version, {}
        is_edited = version != self._saved_version
        for table, key, weight, device_weight in self._swapped:
            if (found := table.get(key)) is device_weight or (found is device_weight._mmgp_plain and found is not None):
                table[key] = weight
            if device_weight.was_assigned:
                self._device_weights.clear()
                self._first_state = None
                if is_edited or not device_weight.is_recast:
                    assigned[id(weight)] = (weight, device_weight)
        if is_edited:
            for host_slice in self.group.slices:
                write_back(self._gpu, host_slice, self.bytes_of(host_slice))
        for weight, device_weight in assigned.values():
            weight.data = device_weight.detach().to(weight.dtype if device_weight.is_recast else device_weight.dtype)
        self._saved_version = version
        self._swapped.clear()
        self.users = 0

    def has_live_views(self) -> bool:
        """Returns whether a view is still alive elsewhere, such as rows of a position table that a module returned.

        The copy must be swapped out. It keeps its tensors if they and their reference counts are as they were made, and
        otherwise drops them to see whether their storage lives on.
        """
        if self._first_state is None or self._first_state != self._state():
            self._drop_tensors()
        if self._former_storages:
            self._former_storages = [each for each in self._former_storages if not each.expired()]
        return bool(self._former_storages)

    def move_to(self, memory: torch.Tensor) -> None:
        """Reuses a copy without live views for a new upload of its group, which is quicker than making its tensors."""
        if memory.data_ptr() != self._memory.data_ptr():
            self._memory, self._storage = memory, None
            with torch.inference_mode(False):
                for _, device_weight in self._device_weights.values():
                    set_data(device_weight, view_of(self.storage(), device_weight))

    def _source(self) -> list[int]:
        """Changes with any edit of the weights' values or attributes. A module may have cached something by those."""
        return [
            self.group.version,
            *(id(each) for weight, _ in self._device_weights.values() for each in vars(weight).values()),
        ]

    def _state(self) -> list[int]:
        """Changes when C++ or Python refers to the storage or to a device weight, or gives one an attribute."""
        if self._storage is None:
            return []
        counts = [torch._C._storage_Use_Count(self._storage._cdata), sys.getrefcount(self._storage)]
        for _, device_weight in self._device_weights.values():
            counts += (device_weight._use_count(), sys.getrefcount(device_weight))  # type: ignore[attr-defined]
            counts += (device_weight.requires_grad, *map(id, vars(device_weight).values()))
        return counts

    def _drop_tensors(self) -> None:
        if self._storage is not None:
            self._former_storages.append(StorageWeakRef(self._storage))  # type: ignore[no-untyped-call]
        self._storage = self._first_state = None
        self._device_weights.clear()

    def _make_weight(self, weight: Placeholder, records_grad: bool) -> DeviceWeight:
        with torch.inference_mode(False):
            device_weight: Any = torch.Tensor._make_subclass(DeviceWeight, self._version_counter)
            set_data(device_weight, view_of(self.storage(), weight, weight.host_slice.offset))
            if weight.requires_grad and records_grad:
                device_weight = inference_only.without_gradient(device_weight, self.group.owner).as_subclass(
                    DeviceWeight
                )
            elif weight.requires_grad:  # Kernels are chosen by this flag, so it must be the weight's.
                device_weight.requires_grad = True
        vars(device_weight).update(
            attributes_of(weight), _is_param=isinstance(weight, torch.nn.Parameter), _mmgp_weight=weight
        )
        return cast(DeviceWeight, dress(device_weight, weight._mmgp_kind))


class DeviceCopyTable(dict[WeightGroup, DeviceCopy]):
    """Maps each weight group that is on the GPU to its copy there.

    Models that share a group also share its copy, so that an edit of a weight has only one place to go.
    """

    def is_resident(self, group: WeightGroup) -> bool:
        """Returns whether the group stays on the GPU between uses, and so needs no prefetch."""
        return group in self and self[group].is_resident
