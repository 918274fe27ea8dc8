"""Moves weights between pageable and pinned RAM, a chunk at a time, so that no model is ever in RAM twice."""

import contextlib
import ctypes
import itertools
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import torch

from mmgp import pinned
from mmgp._telemetry import holdings
from mmgp.allocator import events, ram
from mmgp.errors import RamShortError
from mmgp.offload.gpu import Gpu
from mmgp.offload.options import MAIN_IDS, Options
from mmgp.offload.planning import plan
from mmgp.offload.progress import progress
from mmgp.offload.transfer import staging
from mmgp.offload.transfer.uploader import LARGEST_BATCH, Transport
from mmgp.offload.weights.groups import Home, Parcel, bytes_in
from mmgp.offload.weights.model_weights import Weights
from mmgp.sizes import MIB, in_words

_LARGEST_CHUNK = 256 * MIB
_LEAST_CHUNKS = 16


def pin(transport: Transport, weights: Mapping[str, Weights], options: Options, cap: int) -> None:
    """Pins the models that ask for it, the main one first, and gives the transport a ring for all else."""
    everything = {parcel for each in weights.values() for parcel in each.parcels}
    room = cap - sum(each.nbytes for each in pinned.by_owner().values())
    names = [name for name in weights if options.models[name].pinned]
    names.sort(key=lambda name: not name.startswith(MAIN_IDS))
    wanted = _choose(weights, names, bytes_in(everything), options.pins_only_blocks)
    pageable = {parcel for parcel in everything if not parcel.is_pinned}
    if pageable.difference(*wanted.values()) or bytes_in(pageable) > room:
        room -= _make_ring(transport, pageable, room)
    chosen = _choose(weights, names, room, options.pins_only_blocks)
    reason = f"perc_reserved_mem_max allows {in_words(cap)} in all"
    chunks: list[Sequence[Parcel]] = []
    with progress("Pinning", sum(map(bytes_in, chosen.values())), options.is_verbose) as bar:
        try:
            for name, parcels in chosen.items():
                _pin_model(transport.gpu, name, parcels, chunks, bar.update)
        except RamShortError as error:
            reason = str(error).rstrip(".")
    if transport.staging is None and not all(parcel.is_pinned for parcel in everything):
        _make_ring_at_any_cost(transport, pageable, room, chunks)
    left = {name: bytes_in(each for each in parcels if not each.is_pinned) for name, parcels in wanted.items()}
    if which := ", ".join(f"{in_words(nbytes)} of {name}" for name, nbytes in left.items() if nbytes):
        warnings.warn(f"{which} is not pinned, and so moves more slowly: {reason}.", RuntimeWarning, stacklevel=5)


def unpin(name: str, weights: Weights, is_verbose: bool) -> None:
    spans = [span for parcel in weights.parcels for span in parcel.spans if span.home.is_pinned]
    nbytes = sum(span.nbytes for span in spans)
    with progress(f"Unpinning {name}", nbytes, is_verbose) as bar:
        for span in spans:
            span.home = span.pageable_copy()
            bar.update(span.nbytes)


def put_in_order(transport: Transport, layers: Sequence[Parcel], first_uses: Mapping[Parcel, int]) -> None:
    """Rewrites each chunk in the order of use, where that lets layers share a copy."""
    chunks: dict[int, list[Parcel]] = {}
    for parcel in layers:
        if parcel.is_pinned and len({id(span.home.ram) for span in parcel.spans}) == 1:
            chunks.setdefault(id(parcel.spans[0].home.ram), []).append(parcel)

    def shared_copies(row: Sequence[Parcel]) -> int:
        return sum(
            first_uses.get(second, -2) == first_uses.get(first, -2) + 1 and bytes_in((first, second)) <= LARGEST_BATCH
            for first, second in itertools.pairwise(row)
        )

    for parcels in chunks.values():
        parcels.sort(key=lambda each: each.spans[0].home.start)
        ordered = sorted(parcels, key=lambda each: first_uses.get(each, len(first_uses)))
        chunk, start, _, is_borrowed = parcels[0].spans[0].home
        is_ours = not is_borrowed and start + bytes_in(parcels) == len(chunk)
        if is_ours and shared_copies(ordered) > shared_copies(parcels):
            transport.finish()
            with torch.inference_mode(False):
                aside = chunk.clone()
            for span in (span for parcel in parcels for span in parcel.spans):
                span.home = Home(aside, span.home.start, False)
            _lay_out(ordered, chunk, start)


def _choose(
    weights: Mapping[str, Weights], names: Sequence[str], room: int, only_blocks: bool
) -> dict[str, list[Parcel]]:
    rows: dict[str, list[tuple[Parcel, plan.Layer]]] = {}
    seen: set[Parcel] = set()
    for name in names:
        model = weights[name]
        pairs = [
            *((each, plan.Layer(each.nbytes)) for each in model.tiny),
            *zip(model.layers, model.sizes, strict=True),
        ]
        rows[name] = [(parcel, size) for parcel, size in pairs if not parcel.is_pinned and parcel not in seen]
        seen.update(parcel for parcel, _ in pairs)
    chosen = plan.to_pin([[size for _, size in row] for row in rows.values()], room, only_blocks)
    return {name: [rows[name][index][0] for index in indices] for name, indices in zip(rows, chosen, strict=True)}


def _pin_model(
    gpu: Gpu, name: str, parcels: Sequence[Parcel], chunks: list[Sequence[Parcel]], advance: Callable[[int], object]
) -> None:
    """Adds the parcels of each new chunk to `chunks`."""
    limit = min(_LARGEST_CHUNK, max(bytes_in(parcels) // _LEAST_CHUNKS, LARGEST_BATCH))
    for run in plan.runs([parcel.nbytes for parcel in parcels], limit):
        row = parcels[run.start : run.stop]
        chunk = gpu.pin(bytes_in(row), name)
        holdings.note_pooled(chunk.data_ptr())
        _lay_out(row, chunk, 0)
        chunks.append(row)
        _return_freed_ram()
        advance(len(chunk))


def _lay_out(parcels: Iterable[Parcel], chunk: torch.Tensor, start: int) -> None:
    for parcel in parcels:
        for span in parcel.spans:
            span.move_to(chunk, start + span.offset)
        start += parcel.nbytes


def _make_ring_at_any_cost(
    transport: Transport, pageable: Collection[Parcel], room: int, chunks: list[Sequence[Parcel]]
) -> None:
    """If no more RAM can be pinned, the last chunks make way, because the ring speeds up all that is not pinned."""
    missing = _ring_size(pageable, room)
    if _make_ring(transport, pageable, room) or sum(map(bytes_in, chunks)) < missing:
        return
    while missing > 0:
        missing -= bytes_in(chunks[-1])
        for span in (span for parcel in chunks.pop() for span in parcel.spans):
            span.home = span.pageable_copy()
    _make_ring(transport, pageable, room)


def _ring_size(pageable: Iterable[Parcel], room: int) -> int:
    slot = min(staging.LARGEST_SLOT, max(bytes_in(pageable) // (4 * staging.SLOTS), MIB), room // staging.SLOTS)
    return slot // MIB * MIB * staging.SLOTS


def _make_ring(transport: Transport, pageable: Iterable[Parcel], room: int) -> int:
    """Returns its size. With no room for one, the driver stages the copies, which is slower."""
    if (nbytes := _ring_size(pageable, room)) > 0:
        with contextlib.suppress(RamShortError):
            transport.staging = staging.Staging(transport.gpu, transport.gpu.pin(nbytes, holdings.RING))
            events.record("ring", f"{in_words(nbytes)} stages what is not pinned", owner=holdings.RING, size=nbytes)
            return nbytes
    return 0


def _return_freed_ram() -> None:
    if ram.stats()["cached"]:
        ram.release()
    with contextlib.suppress(AttributeError, OSError, TypeError):  # Only glibc has it, and only glibc needs it.
        ctypes.CDLL(None).malloc_trim(0)
