"""Sums a moment's groups by model, module, role and line. Nothing is left out before it is summed."""

import functools
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from mmgp._analysis.moments import PLACES, Group, Origin, Origins

ROLES = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "activations": "saved activations",
    "rest": "the rest",
}
UNKNOWN = Origin(line="an origin that is not known")

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


@functools.lru_cache(maxsize=1 << 16)
def folded(path: str) -> str:
    """Makes a model's repeated blocks count as one: `layers.3.mlp` becomes `layers.*.mlp`."""
    return _INDEX.sub("*", path)


def block_of(path: str) -> tuple[str, str] | None:
    """Returns the path of the outermost list of blocks that a module is in, and the number of its block."""
    found = _INDEX.search(path)
    return (path[: found.start()], found[0]) if found else None


def break_down(groups: Iterable[Group], origins: Origins, total: int, age: float = 0) -> dict[str, Any]:
    """Returns the `roles`, the bytes that are `away` from VRAM, the `models` and the `holders`, each largest first.

    docs/debugging.md gives their shapes. `age` is added to the groups' ages.
    """
    holders = _holders(groups, origins, age)
    roles = _roles(holders)
    roles["rest"] += max(total - sum(roles.values()), 0)
    by_model: dict[str, list[dict[str, Any]]] = {}
    for holder in holders:
        by_model.setdefault(holder["model"], []).append(holder)
    models = sorted((_model(*each) for each in by_model.items()), key=lambda each: -each["bytes"])
    return {"roles": roles, "away": _away(holders), "models": models, "holders": holders}


def _holders(groups: Iterable[Group], origins: Origins, age: float) -> list[dict[str, Any]]:
    rows: dict[tuple[object, ...], dict[str, Any]] = {}
    for group in groups:
        origin = origins.get(group.origin, UNKNOWN)
        key = (origin.model, folded(origin.module), origin.line, origin.caller, origin.role, origin.tags)
        if (row := rows.get(key)) is None:
            row = rows[key] = dict(zip(("model", "module", "line", "caller", "role"), key, strict=False))
            row |= {"tags": list(origin.tags), "allocations": 0, "bytes": 0, "oldest_s": 0.0, "away": {}}
        row["allocations"] += group.allocations
        row["bytes"] += group.bytes
        row["oldest_s"] = max(row["oldest_s"], round(group.oldest_s + age, 4))
        if group.away:
            place = PLACES[group.where % len(PLACES)]
            row["away"][place] = row["away"].get(place, 0) + group.away
    return sorted(rows.values(), key=lambda row: -row["bytes"])


def _model(name: str, holders: list[dict[str, Any]]) -> dict[str, Any]:
    """What is outside any model has the name "", and its first tags or its lines stand for modules."""
    modules: Counter[str] = Counter()
    for holder in holders:
        modules[holder["module"] if name else next(iter(holder["tags"]), holder["line"])] += holder["bytes"]
    return {
        "name": name,
        "bytes": modules.total(),
        "roles": _roles(holders),
        "away": _away(holders),
        "modules": [{"name": module, "bytes": nbytes} for module, nbytes in modules.most_common()],
    }


def _roles(holders: Iterable[dict[str, Any]]) -> dict[str, int]:
    roles = dict.fromkeys(ROLES, 0)
    for holder in holders:
        roles[holder["role"] if holder["role"] in roles else "rest"] += holder["bytes"]
    return roles


def _away(holders: Iterable[dict[str, Any]]) -> dict[str, int]:
    away: Counter[str] = Counter()
    for holder in holders:
        if holder["away"]:
            away.update(holder["away"])
    return dict(away)
