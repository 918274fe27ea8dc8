"""Makes a model's new tensors from a checkpoint's, and puts them in only when all have been made."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mmgp import pinned, wrappers
from mmgp.errors import RamShortError
from mmgp.offload.loading import convert, stored
from mmgp.offload.loading.fit import needs_a_linear_layer
from mmgp.offload.packed import PackedWeight
from mmgp.offload.packed.quanto import QuantoWeight
from mmgp.offload.weights.swap import STREAMED_PREFIX

_OWNER = "checkpoint"


class Values:
    def __init__(
        self,
        model: nn.Module,
        targets: Mapping[str, Tensor],
        dtype: torch.dtype | None,
        keeps_models_dtypes: bool,
        copies: bool,
        pins: bool,
        qtype: Any,
    ) -> None:
        self.modules: dict[str, nn.Module] = {}  # These quantized modules replace the ones at their paths.
        self._model = model
        self._targets = targets
        self._dtype = dtype
        self._keeps_models_dtypes = keeps_models_dtypes
        self._copies = copies
        self._pins = pins
        self._qtype = qtype
        self._locked = convert.locked(model)
        self._exempt = convert.exempt_from_quantizing(model) if qtype else set()
        self._reused: set[int] = set()  # Of tensors that are no longer tied, only one can stay the same object.
        self._tensors: list[tuple[list[str], Tensor]] = []

    def add(self, names: list[str], source: Tensor) -> None:
        """Makes the value of the tied tensors with these names."""
        old = self._targets[names[0]]
        dtype, device = self._dtype_for(old, source), torch.device("cpu") if old.is_meta else old.device
        if isinstance(source, PackedWeight) and source.dim() == 1:
            source = source.unpack()
        if wrappers.is_wrapper(source):
            value = wrappers.rebuild(source.to(dtype), lambda leaf: self._place(leaf, device, leaf.dtype))
            if isinstance(value, QuantoWeight):
                path = self._path_of_module(names[0])
                self.modules[path] = value.replace(self._model.get_submodule(path))
                return
            if needs_a_linear_layer(self._model, names[0], value):
                path = self._path_of_module(names[0])
                self.modules[path] = nn.Linear(value.shape[1], value.shape[0], device="meta")
                self.modules[path].bias = self._model.get_submodule(path).bias
            self._tensors.append((names, value))
        elif names := [name for name in names if not self._quantize(name, source, device, dtype)]:
            self._tensors.append((names, self._place(source, device, dtype)))

    def put(self, computed: Mapping[str, Tensor]) -> None:
        """Changes the model. `computed` has values for buffers that no checkpoint holds."""
        for path in self.modules:
            if any(name.startswith(STREAMED_PREFIX) for name in self._model.get_submodule(path)._buffers):
                raise ValueError(f"{path} has LoRAs, and would be replaced by a quantized layer. Unload them first.")
        for path, module in self.modules.items():
            parent, _, name = path.rpartition(".")
            setattr(self._model.get_submodule(parent), name, module)
        for names, value in [*self._tensors, *(([name], value) for name, value in computed.items())]:
            self._put(names, value)

    def _dtype_for(self, old: Tensor, source: Tensor) -> torch.dtype:
        if not source.is_floating_point() or source.element_size() == 1:
            return source.dtype
        if self._dtype and id(old) not in self._locked:
            return self._dtype
        return old.dtype if self._keeps_models_dtypes else source.dtype

    def _path_of_module(self, name: str) -> str:
        if not (path := name.rpartition(".")[0]):
            raise ValueError("this quantization replaces layers, so the model cannot be one layer alone")
        return path

    def _quantize(self, name: str, source: Tensor, device: torch.device, dtype: torch.dtype) -> bool:
        """Returns whether the tensor is the weight of a layer that has now been quantized."""
        path, _, key = name.rpartition(".")
        if not self._qtype or key != "weight" or (module := self._model.get_submodule(path)) in self._exempt:
            return False
        new = (
            convert.quantized(module, stored.view(source).to(device, dtype), self._qtype)
            if dtype.itemsize > 1
            else None
        )
        if new is None:
            return False
        if self._pins and device.type == "cpu":
            new.weight = wrappers.rebuild_weight(new.weight, lambda leaf: self._place(leaf, device, leaf.dtype))
        self.modules[path] = new
        return True

    def _place(self, tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        values = stored.view(tensor)
        if self._pins and device.type == "cpu":
            try:
                return pinned.pin(values.to(dtype), owner=_OWNER)
            except RamShortError as error:
                self._pins = False
                warnings.warn(f"The rest of the model is not pinned: {error}", RuntimeWarning, stacklevel=4)
        return values.to(device, dtype, copy=self._copies, memory_format=torch.contiguous_format)

    def _put(self, names: list[str], value: Tensor) -> None:
        """Gives the named tensors their value. A plain one that was not on the meta device stays the same object."""
        places = [(self._model.get_submodule(path), key) for path, _, key in (name.rpartition(".") for name in names)]
        old = getattr(*places[0])
        if wrappers.is_wrapper(value):
            value = nn.Parameter(value, False) if isinstance(old, nn.Parameter) else value
        elif not old.is_meta and not old.is_inference() and id(old) not in self._reused:
            self._reused.add(id(old))
            old.grad, old.data = None, value
            value = old
        else:
            value = nn.Parameter(value, old.requires_grad) if isinstance(old, nn.Parameter) else value
            vars(value).update(vars(old))
        for module, key in places:
            setattr(module, key, value)
