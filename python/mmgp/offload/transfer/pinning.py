"""Moves weights between pageable and pinned RAM, a chunk at a time, so that no model is ever in RAM twice."""

import contextlib
import ctypes
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import torch

from mmgp._install import ram
from mmgp._install.host_memory import HOST_MEMORY
from mmgp._telemetry import holdings
from mmgp.allocator import events
from mmgp.errors import RamShortError
from mmgp.offload.gpu import Gpu
from mmgp.offload.options import MAIN_IDS, Options
from mmgp.offload.planning import plan
from mmgp.offload.progress import progress
from mmgp.offload.transfer import staging
from mmgp.offload.transfer.uploader import LARGEST_BATCH, Uploader
from mmgp.offload.weights.groups import HostLocation, HostSlice, WeightGroup, aligned, bytes_in
from mmgp.offload.weights.model_weights import ModelWeights
from mmgp.sizes import MIB, in_words

_LARGEST_CHUNK = 256 * MIB
_LEAST_CHUNKS = 16


def pin(
    uploader: Uploader, weights: Mapping[str, ModelWeights], new: Iterable[str], options: Options, cap: int
) -> None:
    """Pins those of the `new` models that ask for it, the main model first, until all pinned RAM reaches `cap`.

    If any weights stay pageable, the uploader gets a staging ring for them. A warning tells what could not be pinned.
    """
    everything = {group for each in weights.values() for group in each.groups}
    room = cap - HOST_MEMORY.capped_bytes()
    names = [name for name in new if options.models[name].pinned]
    names.sort(key=lambda name: not name.startswith(MAIN_IDS))
    wanted = _choose(weights, names, bytes_in(everything), options.pins_only_blocks)
    pageable = {group for group in everything if not group.is_pinned}
    if uploader.staging is None and (pageable.difference(*wanted.values()) or _pageable_bytes(pageable) > room):
        room -= _make_ring(uploader, pageable, room)
    chosen = _choose(weights, names, room, options.pins_only_blocks)
    reason = f"perc_reserved_mem_max allows {in_words(cap)} in all"
    chunks: list[Sequence[WeightGroup]] = []
    with progress("Pinning", sum(map(_pageable_bytes, chosen.values())), options.is_verbose) as bar:
        try:
            for name, groups in chosen.items():
                _pin_model(uploader.gpu, name, groups, chunks, bar.update)
        except RamShortError as error:
            reason = str(error).rstrip(".")
    if uploader.staging is None and not all(group.is_pinned for group in everything):
        _make_ring_by_unpinning(uploader, pageable, room, chunks)
    left = {name: _pageable_bytes(groups) for name, groups in wanted.items()}
    if which := ", ".join(f"{in_words(nbytes)} of {name}" for name, nbytes in left.items() if nbytes):
        warnings.warn(f"{which} is not pinned, and so moves more slowly: {reason}.", RuntimeWarning, stacklevel=7)


def unpin(name: str, weights: Iterable[HostSlice], is_verbose: bool) -> None:
    """Moves the model's pinned weights to pageable RAM."""
    slices = [host_slice for host_slice in weights if host_slice.location.is_pinned]
    nbytes = sum(host_slice.nbytes for host_slice in slices)
    with progress(f"Unpinning {name}", nbytes, is_verbose) as bar:
        for host_slice in slices:
            host_slice.location = host_slice.pageable_copy()
            bar.update(host_slice.nbytes)


def reorder_by_use(uploader: Uploader, layers: Sequence[WeightGroup], first_uses: Mapping[WeightGroup, int]) -> None:
    """Rewrites each pinned chunk in the order in which its layers are used, if more of them can then share a copy."""
    chunks: dict[int, list[WeightGroup]] = {}
    for group in layers:
        if group.is_pinned and len({id(host_slice.location.ram) for host_slice in group.slices}) == 1:
            chunks.setdefault(id(group.slices[0].location.ram), []).append(group)

    def shared_copies(row: Sequence[WeightGroup]) -> int:
        return sum(
            first_uses.get(second, -2) == first_uses.get(first, -2) + 1 and bytes_in((first, second)) <= LARGEST_BATCH
            for first, second in itertools.pairwise(row)
        )

    for groups in chunks.values():
        groups.sort(key=lambda each: each.slices[0].location.start)
        ordered = sorted(groups, key=lambda each: first_uses.get(each, len(first_uses)))
        locations = (host_slice.location for group in groups for host_slice in group.slices)
        chunk, start, _, is_original = min(locations, key=lambda each: each.start)
        is_ours = not is_original and start + bytes_in(groups) == len(chunk)
        if is_ours and shared_copies(ordered) > shared_copies(groups):
            uploader.finish()
            with torch.inference_mode(False):
                pageable = chunk.clone()
            for host_slice in (host_slice for group in groups for host_slice in group.slices):
                host_slice.location = HostLocation(pageable, host_slice.location.start, False)
            _lay_out(ordered, chunk, start)


def _choose(
    weights: Mapping[str, ModelWeights], names: Sequence[str], room: int, only_blocks: bool
) -> dict[str, list[WeightGroup]]:
    """Returns the groups of each named model that should be pinned, given `room` bytes for all of them."""
    rows: dict[str, list[tuple[WeightGroup, plan.Layer]]] = {}
    seen: set[WeightGroup] = set()
    for name in names:
        model = weights[name]
        pairs = [
            *((each, plan.Layer(each.nbytes)) for each in model.tiny),
            *zip(model.layers, model.sizes, strict=True),
        ]
        rows[name] = [
            (group, dataclasses.replace(size, nbytes=group.pageable_bytes))
            for group, size in pairs
            if not group.is_pinned and group not in seen
        ]
        seen.update(group for group, _ in pairs)
    chosen = plan.to_pin([[size for _, size in row] for row in rows.values()], room, only_blocks)
    return {name: [rows[name][index][0] for index in indices] for name, indices in zip(rows, chosen, strict=True)}


def _pin_model(
    gpu: Gpu,
    name: str,
    groups: Sequence[WeightGroup],
    chunks: list[Sequence[WeightGroup]],
    advance: Callable[[int], object],
) -> None:
    """Pins the groups a chunk at a time, and appends the groups of each new chunk to `chunks`."""
    limit = min(_LARGEST_CHUNK, max(_pageable_bytes(groups) // _LEAST_CHUNKS, LARGEST_BATCH))
    for run in plan.runs([group.pageable_bytes for group in groups], limit):
        row = groups[run.start : run.stop]
        chunk = gpu.pin(_pageable_bytes(row), name)
        holdings.note_pooled(chunk.data_ptr())
        _lay_out(row, chunk, 0)
        chunks.append(row)
        _return_freed_ram()
        advance(len(chunk))


def _lay_out(groups: Iterable[WeightGroup], chunk: torch.Tensor, start: int) -> None:
    """Moves what is pageable in the groups into the chunk end to end, as it will lie on the GPU."""
    for host_slice in (each for group in groups for each in group.slices if not each.location.is_pinned):
        host_slice.move_to(chunk, start)
        start += aligned(host_slice.nbytes)


def _pageable_bytes(groups: Iterable[WeightGroup]) -> int:
    return sum(group.pageable_bytes for group in groups)


def _make_ring_by_unpinning(
    uploader: Uploader, pageable: Collection[WeightGroup], room: int, chunks: list[Sequence[WeightGroup]]
) -> None:
    """Makes the staging ring, and unpins the last chunks if it needs their RAM. It speeds up all pageable weights."""
    missing = _ring_size(pageable, room)
    if _make_ring(uploader, pageable, room) or sum(map(bytes_in, chunks)) < missing:
        return
    while missing > 0:
        missing -= bytes_in(chunks[-1])
        for host_slice in (host_slice for group in chunks.pop() for host_slice in group.slices):
            host_slice.location = host_slice.pageable_copy()
    _make_ring(uploader, pageable, room)


def _ring_size(pageable: Iterable[WeightGroup], room: int) -> int:
    slot = min(staging.LARGEST_SLOT, max(bytes_in(pageable) // (4 * staging.SLOTS), MIB), room // staging.SLOTS)
    return slot // MIB * MIB * staging.SLOTS


def _make_ring(uploader: Uploader, pageable: Iterable[WeightGroup], room: int) -> int:
    """Makes the staging ring and returns its size, or 0 if it does not fit. The driver then stages, more slowly."""
    if (nbytes := _ring_size(pageable, room)) > 0:
        with contextlib.suppress(RamShortError):
            uploader.staging = staging.StagingRing(uploader.gpu, uploader.gpu.pin(nbytes, holdings.RING))
            events.record("ring", f"{in_words(nbytes)} stages what is not pinned", owner=holdings.RING, size=nbytes)
            return nbytes
    return 0


def _return_freed_ram() -> None:
    """Returns the RAM that the pageable copies took to the operating system."""
    ram.release_for_pinning()
    with contextlib.suppress(AttributeError, OSError, TypeError):  # Only glibc has `malloc_trim`, or needs it.
        ctypes.CDLL(None).malloc_trim(0)
