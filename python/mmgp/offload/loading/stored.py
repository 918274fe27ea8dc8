"""A tensor that stays in its safetensors file until it is read, so that only one file is mapped at a time."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch.utils import _pytree

from mmgp.sizes import MIB

# Pages that have been read count as the process's RAM until their mapping ends.
_READ_BEFORE_MAPPING_ANEW = 256 * MIB


class Reader:
    """Keeps the file open that was read last."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._file: Any = None
        self._bytes_read = 0

    def view(self, path: Path, name: str) -> torch.Tensor:
        if path != self._path or self._bytes_read >= _READ_BEFORE_MAPPING_ANEW:
            self._path, self._file, self._bytes_read = None, None, 0
            self._path, self._file = path, safe_open(path, "pt")
        tensor: torch.Tensor = self._file.get_tensor(name)
        self._bytes_read += tensor.nbytes
        return tensor


class StoredTensor(torch.Tensor):
    """Any operation gets a copy of its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    place: tuple[Reader, Path, str]

    @staticmethod
    def of(like: torch.Tensor, reader: Reader, path: Path, name: str) -> "StoredTensor":
        made: StoredTensor = torch.Tensor._make_wrapper_subclass(
            StoredTensor, like.shape, dtype=like.dtype, device=like.device
        )
        made.place = (reader, path, name)
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self.place[2]} in {self.place[1]}"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.aten.detach.default:
            return cls.of(args[0], *args[0].place)
        if op._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError(f"a conversion of keys edits {args[0]!r} in place. Pass writable_tensors=False.")
        args, kwargs = _pytree.tree_map_only(cls, lambda each: view(each).clone(), (args, kwargs or {}))
        return op(*args, **kwargs)


def view(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the values of a stored tensor where they lie, in the mapped file, and any other tensor as it is."""
    return tensor.place[0].view(*tensor.place[1:]) if isinstance(tensor, StoredTensor) else tensor
