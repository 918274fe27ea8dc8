"""Checks the profile and the options, and resolves them for each model."""

import difflib
import enum
import numbers
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mmgp.host import is_under_windows
from mmgp.sizes import MIB, Size, parse_size

MAIN_IDS = ("transformer", "unet")


class profile_type(enum.IntEnum):
    Auto = -1
    HighRAM_HighVRAM = 1
    HighRAM_LowVRAM = 2
    LowRAM_HighVRAM = 3
    LowRAM_LowVRAM = 4
    VerylowRAM_LowVRAM = 5


_DEFAULTS: dict[str, Any] = {
    "asyncTransfers": True,
    "autoPreload": None,
    "budgets": None,
    "coTenantsMap": {},
    "compile": False,
    "convertWeightsFloatTo": None,
    "extraModelsToQuantize": (),
    "loras": (),
    "partialPinning": False,
    "perc_reserved_mem_max": 0.4 if is_under_windows() else 0.8,
    "pinnedMemory": False,
    "prefetchWindow": None,
    "quantizationType": "qint8",
    "quantizeTransformer": False,
    "verboseLevel": 1,
    "vram_safety_coefficient": 0.8,
    "workingVRAM": None,
}


@dataclass(frozen=True)
class ModelOptions:
    budget: Size | None  # `Size()` means no limit, and None means only what the prefetch buffer needs.
    working: Size
    largest_share: float
    window: int | None  # This many blocks are prefetched. None lets the planner choose.
    preloads: bool
    co_tenants: frozenset[str]
    pinned: bool
    quantized: bool
    compiled: bool


@dataclass(frozen=True)
class Options:
    models: dict[str, ModelOptions]
    pins_only_blocks: bool
    ram_share: float
    quantization: Any
    dtype: Any
    is_verbose: bool


def parse(ids: Sequence[str], profile_no: int | None, given: Mapping[str, Any], can_preload: bool) -> Options:
    """Raises ValueError for an unknown option or a bad value. An option that is None keeps its default."""
    _check_names(given)
    main = [name for name in MAIN_IDS if name in ids][:1]
    profile = _profile(profile_no)
    pinned = {1: True, 2: True, 3: main, 4: main}.get(profile or 0, False)
    values = {**_DEFAULTS, "pinnedMemory": pinned, **{name: each for name, each in given.items() if each is not None}}

    budgets, working = _sizes("budgets", values, ids), _sizes("workingVRAM", values, ids)
    default_budget = Size() if profile in (None, 1, 3) else None
    preloads = None if values["autoPreload"] is None else _flag("autoPreload", values)
    if preloads and not can_preload:
        raise ValueError("autoPreload needs mmgp's allocator: call mmgp.install() before the first use of CUDA")
    window = None if values["prefetchWindow"] is None else _count("prefetchWindow", values)
    if not _flag("asyncTransfers", values):
        window = 0
    pinned_ids = _ids("pinnedMemory", values["pinnedMemory"], ids)
    quantized = _ids("extraModelsToQuantize", values["extraModelsToQuantize"], ids)
    if _flag("quantizeTransformer", values):
        quantized |= _ids("quantizeTransformer", main or MAIN_IDS[0], ids)
    compiled = _ids("compile", values["compile"] or False, ids)
    _ids("loras", values["loras"] or False, ids)  # Any model takes LoRAs, so this is only checked.
    co_tenants = _co_tenants(values["coTenantsMap"], ids)
    largest_share = _share("vram_safety_coefficient", values)
    models = {
        name: ModelOptions(
            budget=budgets.get(name, default_budget),
            working=working.get(name, Size()),
            largest_share=largest_share,
            window=window,
            preloads=can_preload and name not in budgets if preloads is None else preloads,
            co_tenants=co_tenants.get(name, frozenset()),
            pinned=name in pinned_ids,
            quantized=name in quantized,
            compiled=name in compiled,
        )
        for name in ids
    }
    return Options(
        models=models,
        pins_only_blocks=_flag("partialPinning", values),
        ram_share=_share("perc_reserved_mem_max", values) or _DEFAULTS["perc_reserved_mem_max"],
        quantization=values["quantizationType"],
        dtype=values["convertWeightsFloatTo"],
        is_verbose=_checked("verboseLevel", values, "a whole number", lambda each: isinstance(each, int)) >= 1,
    )


def check_id(what: str, name: object, ids: Sequence[str]) -> str:
    if not isinstance(name, str) or name not in ids:
        raise ValueError(f"{what}: there is no model {name!r}. The models are {', '.join(map(repr, ids))}.")
    return name


def _check_names(given: Mapping[str, Any]) -> None:
    for name in given:
        if name not in _DEFAULTS:
            near = difflib.get_close_matches(name, _DEFAULTS, n=1)
            hint = f"Did you mean {near[0]}?" if near else f"The options are {', '.join(_DEFAULTS)}."
            raise ValueError(f"there is no option {name}. {hint}")


def _profile(number: Any) -> profile_type | None:
    if number is not None and (isinstance(number, bool) or number not in list(profile_type)):
        raise ValueError(f"there is no profile {number!r}: profile_no must be from 1 to 5, or profile_type.Auto")
    return None if number is None else profile_type(number)


def _checked(name: str, values: Mapping[str, Any], kind: str, is_right: Callable[[Any], bool]) -> Any:
    if not is_right(values[name]):
        raise ValueError(f"{name} must be {kind}, not {values[name]!r}")
    return values[name]


def _flag(name: str, values: Mapping[str, Any]) -> bool:
    return bool(_checked(name, values, "True or False", lambda each: each in (True, False)))


def _count(name: str, values: Mapping[str, Any]) -> int:
    return int(_checked(name, values, "a count", lambda each: isinstance(each, numbers.Integral) and int(each) >= 0))


def _share(name: str, values: Mapping[str, Any]) -> float:
    kind = "a number from 0 to 1"
    return float(_checked(name, values, kind, lambda each: isinstance(each, numbers.Real) and 0 <= float(each) <= 1))


def _ids(option: str, value: object, ids: Sequence[str]) -> frozenset[str]:
    if isinstance(value, bool) or value == "*":
        return frozenset(ids if value else ())
    if not isinstance(value, str | list | tuple | set | frozenset):
        raise ValueError(f"{option} must be True, False or model ids, not {value!r}")
    return frozenset(check_id(option, name, ids) for name in ([value] if isinstance(value, str) else value))


def _co_tenants(value: object, ids: Sequence[str]) -> dict[str, frozenset[str]]:
    if not isinstance(value, Mapping):
        raise ValueError(f"coTenantsMap must be a dict from a model id to model ids, not {value!r}")
    return {check_id("coTenantsMap", name, ids): _ids("coTenantsMap", others, ids) for name, others in value.items()}


def _sizes(option: str, values: Mapping[str, Any], ids: Sequence[str]) -> dict[str, Size]:
    value = values[option]
    if not isinstance(value, Mapping):
        return {} if value is None else dict.fromkeys(ids, _size(option, value))
    default = dict.fromkeys(ids, _size(f"{option}['*']", value["*"])) if "*" in value else {}
    if option == "budgets":  # Applications pass one table for all of their pipelines.
        for name in [name for name in value if isinstance(name, str) and name not in (*ids, "*")]:
            text = f"budgets: there is no model {name!r}. The models are {', '.join(map(repr, ids))}."
            warnings.warn(text, RuntimeWarning, stacklevel=5)
            value = {key: each for key, each in value.items() if key != name}
    named = {check_id(option, name, ids): each for name, each in value.items() if name != "*"}
    return default | {name: _size(f"{option}[{name!r}]", each) for name, each in named.items()}


def _size(what: str, value: Any) -> Size:
    """Parses a size. A bare number is a count of MB."""
    try:
        is_bare = isinstance(value, str) and value.strip().replace(".", "", 1).isdecimal()
        if is_bare or (isinstance(value, numbers.Real) and not isinstance(value, bool)):
            megabytes = float(value)
            return parse_size(max(megabytes * MIB, 1) if megabytes > 0 else megabytes)
        size = parse_size(value)
    except (ValueError, OverflowError):
        raise ValueError(f'{what}: {value!r} is not a size. Give MB, or text such as "3GiB" or "70%".') from None
    if size.share is not None and size.share > 1:
        raise ValueError(f"{what}: {value!r} is more than the whole VRAM")
    return Size() if size.share == 0 else size
