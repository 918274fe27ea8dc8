"""Runs an operation on a placeholder of experts with only the bytes that it reads.

An operation that reads all of the experts is slow, and still right.
"""

from typing import Any

import torch
from torch.utils import _pytree

from mmgp._torch.aliases import view_of
from mmgp.offload.transfer.uploader import Uploader
from mmgp.offload.weights.groups import HostSlice, WeightGroup, aligned
from mmgp.offload.weights.placeholder import Placeholder


class ExpertPicker:
    """Implements `placeholder.Picker`."""

    def __init__(self, uploader: Uploader, reads_in_place: bool) -> None:
        self._reads_in_place = reads_in_place
        self._uploader = uploader
        self._gpu = uploader.gpu

    def __call__(self, op: Any, args: Any, kwargs: Any) -> Any:
        weight = next(each for each in _pytree.tree_leaves((args, kwargs)) if isinstance(each, Placeholder))
        ram, start, is_pinned, _ = weight.host_slice.location
        if self._reads_in_place and is_pinned and (in_place := self._gpu.in_place(ram)) is not None:
            # The CPU need not learn the picks, and so does not wait for the GPU.
            real = view_of(in_place, weight, start)
        elif (picked := self._pick(op, args, kwargs, weight)) is not None:
            return picked
        else:
            real = self._upload_rows(weight.unsqueeze(0), [0])[0]
        args, kwargs = _pytree.tree_map_only(Placeholder, lambda _: real, (args, kwargs))
        return op(*args, **kwargs)

    def _pick(self, op: Any, args: Any, kwargs: Any, weight: Placeholder) -> Any:
        """Runs an operation whose operands tell which experts it reads. Returns None for any other."""
        name = op.overloadpacket.__name__
        if name == "index" and args[0] is weight and len(args[1]) == 1 and args[1][0].dtype != torch.bool:
            if (index := args[1][0]).numel() > 0 and index.dtype != torch.uint8:
                rows, places = index.unique(return_inverse=True)
                return self._upload_rows(weight, [range(len(weight))[row] for row in rows.tolist()])[places]
        elif "grouped_mm" in name and len(args) > 2 and args[1] is weight and (args[0].dim(), weight.dim()) == (2, 3):
            ends = args[2].tolist()
            if rows := [row for row, end in enumerate(ends) if end > (ends[row - 1] if row else 0)]:
                return op(args[0], self._upload_rows(weight, rows), args[2][rows], *args[3:], **kwargs)
        elif name in ("mm", "addmm") and args[-1] is weight and len(args[-2]) == 0:  # The expert has got no token.
            return args[-2].new_empty(0, weight.shape[1])
        return None

    def _upload_rows(self, weight: Any, rows: list[int]) -> torch.Tensor:
        """Returns those elements of the first dimension, each laid out as it is in the weight."""
        width, location = weight.element_size(), weight.host_slice.location
        steps = zip(weight.shape[1:], weight.stride()[1:], strict=True)
        nbytes = width * (1 + sum((count - 1) * step for count, step in steps))
        starts = (location.start + width * (weight.storage_offset() + row * weight.stride(0)) for row in rows)
        group = WeightGroup([HostSlice(location._replace(start=start), nbytes) for start in starts], "")
        memory, upload = self._uploader.send_to_new_memory(group)
        upload.make_wait(self._gpu.current_stream())
        group.dissolve()
        strides = (aligned(nbytes) // width, *weight.stride()[1:])
        return memory.view(weight.dtype).as_strided((len(rows), *weight.shape[1:]), strides)
