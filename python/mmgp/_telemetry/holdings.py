"""The timeline's memory of what is pinned, which models were released, and which files they came from."""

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
_batches: deque[list[Any]] = deque(maxlen=10_000)  # Not yet events: the kind, owner, time, blocks and bytes.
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
    """`{owner: [blocks, bytes]}` of the tensors from `mmgp.pinned`, for these owners or for all."""
    found: dict[str, list[int]] = {}
    for block in _registrations.copy().values():
        if owners is None or block["owner"] in ([owners] if isinstance(owners, str) else owners):
            blocks, nbytes = found.get(block["owner"], (0, 0))
            found[block["owner"]] = [blocks + 1, nbytes + block["size"]]
    return found


def pooled_by_owner() -> dict[str, int]:
    """`{owner: blocks}` of the chunks in which offload keeps models' weights."""
    owners = [block["owner"] for block in _registrations.copy().values() if block["pool"]]
    return {owner: owners.count(owner) for owner in dict.fromkeys(owners)}


def sources(model: Any) -> list[str]:
    """The names of the files that `load_model_data` has read into this module, a part of it, or one that it is in."""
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
    """A feed. What one owner has pinned or unpinned in a row, since the log was last used, is one event."""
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
    """The last batch is taken out while it changes, so that a reader in another thread gets it whole or not at all."""
    batch = [kind, owner, time.perf_counter(), 1, size]
    try:
        last = _batches.pop()
    except IndexError:
        _batches.append(batch)
    else:
        _batches.extend([[*last[:3], last[3] + 1, last[4] + size]] if last[:2] == batch[:2] else [last, batch])
