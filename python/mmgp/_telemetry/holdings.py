"""Records what is pinned, which models were released, and which files they came from."""

import time
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from mmgp.sizes import in_words

RING = "ring"
_RELEASES_KEPT = 100

_registrations: dict[int, Mapping[str, Any]] = {}
# Each batch will become an event, and holds its kind, owner, time, blocks and bytes.
_batches: deque[list[Any]] = deque(maxlen=10_000)
_releases: deque[Mapping[str, Any]] = deque(maxlen=_RELEASES_KEPT)
_owner_files: dict[str, tuple[str, ...]] = {}
_files: weakref.WeakKeyDictionary[Any, tuple[str, ...]] = weakref.WeakKeyDictionary()


class _Releases(Sequence[Mapping[str, Any]]):
    def __len__(self) -> int:
        return len(_releases)

    def __getitem__(self, index: Any) -> Any:
        return list(_releases)[index]


registrations = MappingProxyType(_registrations)
releases = _Releases()
owner_files = MappingProxyType(_owner_files)


def pinned_by_owner(owners: Collection[str] | None = None) -> dict[str, list[int]]:
    """Returns `{owner: [blocks, bytes]}` for the live tensors from `mmgp.pinned`, for these owners or for all.

    Unlike `mmgp.pinned.by_owner`, it leaves out spilled pages, sleeping regions and blocks that wait to be freed.
    """
    found: dict[str, list[int]] = {}
    for block in _registrations.copy().values():
        if owners is None or block["owner"] in ([owners] if isinstance(owners, str) else owners):
            blocks, nbytes = found.get(block["owner"], (0, 0))
            found[block["owner"]] = [blocks + 1, nbytes + block["size"]]
    return found


def pooled_by_owner() -> dict[str, int]:
    """Returns `{owner: blocks}` for the pinned chunks in which offload keeps models' weights."""
    owners = [block["owner"] for block in _registrations.copy().values() if block["pool"]]
    return {owner: owners.count(owner) for owner in dict.fromkeys(owners)}


def sources(model: Any) -> list[str]:
    """Returns the names of the files that `load_model_data` has read into this module, a child or a parent."""
    return list(dict.fromkeys(name for module in model.modules() for name in _files.get(module, ())))


def note_pin(address: int, size: int, owner: str) -> None:
    kind = "pinned_ring" if owner == RING else "pinned_mmgp"
    entry = {"size": size, "cls": kind, "owner": owner, "pool": False, "t": time.perf_counter()}
    _registrations[address] = MappingProxyType(entry)
    _add_to_batch("pin", owner, size)


def note_pooled(address: int) -> None:
    if address in _registrations:
        _registrations[address] = MappingProxyType({**_registrations[address], "pool": True})


def note_unpin(address: int) -> None:
    if block := _registrations.pop(address, None):
        _add_to_batch("unpin", block["owner"], block["size"])


def note_files(model: Any, names: Iterable[str]) -> None:
    listed = tuple(names)
    _files.update(dict.fromkeys(model.modules(), listed))


def note_owners(models: Mapping[str, Any]) -> None:
    _owner_files.update({name: tuple(sources(model)) for name, model in models.items()})


def note_release(models: Mapping[str, Any]) -> None:
    pinned = pinned_by_owner(models)
    entries = {
        name: {
            "ref": weakref.ref(model),
            "class": type(model).__name__,
            "files": tuple(sources(model)),
            "pinned": pinned.get(name, (0, 0))[1],
        }
        for name, model in models.items()
    }
    frozen = MappingProxyType({name: MappingProxyType(entry) for name, entry in entries.items()})
    _releases.append(MappingProxyType({"t": time.perf_counter(), "models": frozen}))


def take_batches() -> Iterator[dict[str, Any]]:
    """Yields one event for each run of pins or unpins by one owner since the log was last used."""
    while _batches:
        kind, owner, t, blocks, size = _batches.popleft()
        yield {
            "t": t,
            "kind": kind,
            "text": f"{in_words(size)} of {owner}",
            "owner": owner,
            "blocks": blocks,
            "size": size,
        }


def _add_to_batch(kind: str, owner: str, size: int) -> None:
    """Counts a pin or an unpin. The last batch is removed while it changes, so no other thread reads half of it."""
    batch = [kind, owner, time.perf_counter(), 1, size]
    try:
        last = _batches.pop()
    except IndexError:
        _batches.append(batch)
    else:
        _batches.extend([[*last[:3], last[3] + 1, last[4] + size]] if last[:2] == batch[:2] else [last, batch])
