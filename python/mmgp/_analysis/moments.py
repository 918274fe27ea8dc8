"""What was live on a device at one time, and where it came from."""

import struct
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

_GROUP = struct.Struct("<2I3Q2f2I")  # This is mmgp_group, in components/vmm_alloc/api/ledger.h.
_MOST_GROUPS = 1 << 20

# The index is a group's `where`.
PLACES = ("", "spilled", "paged_out", "asleep")

# The last three count as "the rest". "optimizer_step" is what an optimizer needs only while it steps.
Role = Literal["weights", "gradients", "optimizer", "activations", "backward", "optimizer_step", "other"]


class Origin(NamedTuple):
    model: str = ""
    module: str = ""
    module_class: str = ""
    line: str = ""
    caller: str = ""
    tags: tuple[str, ...] = ()
    role: Role = "other"
    stack: tuple[str, ...] = ()

    def as_json(self) -> dict[str, Any]:
        fields = {"class" if name == "module_class" else name: value for name, value in self._asdict().items()}
        return fields | {"tags": list(self.tags), "stack": list(self.stack)}


Origins = Mapping[int, Origin]


class Group(NamedTuple):
    """Allocations with one origin. Of their bytes, `away` are not in VRAM. Minor ones are below a report's minimum."""

    origin: int
    allocations: int
    bytes: int
    largest: int
    away: int
    oldest_s: float
    newest_s: float
    where: int = 0
    is_minor: int = 0


class Moment(NamedTuple):
    """What was live from `t` up to `until`. The groups stay compressed, because most are never read."""

    t: float
    until: float
    total: int
    phase: str
    compressed: bytes
    most_saved: int = 0  # This is the most that the activations had taken since the latest forward pass began.

    def groups(self) -> list[Group]:
        """Returns the groups, largest first. Their ages are those at `t`. Raises ValueError if they are damaged."""
        return unpack_groups(self._packed())

    def origins(self) -> set[int]:
        return set(memoryview(self._packed()).cast("I")[:: _GROUP.size // 4])

    def _packed(self) -> bytes:
        reader = zlib.decompressobj()
        try:
            packed = reader.decompress(self.compressed, _MOST_GROUPS * _GROUP.size)
        except zlib.error as error:
            raise ValueError(f"a moment is damaged ({error})") from None
        if not reader.eof or len(packed) % _GROUP.size:
            raise ValueError("a moment is cut short, or too long")
        return packed


class Situation(NamedTuple):
    """What advice needs to know of a GPU and of the job on it. Sizes are bytes, and 0 if they are unknown."""

    total: int = 0
    limit: int = 0
    others: int = 0
    stranded: int = 0
    spills: bool = False
    trainable: int = 0  # This is the size of the weights that an optimizer updates.
    adam_parameters: int = 0  # This counts those of them that PyTorch's Adam or AdamW updates.
    adam_state: int = 0
    adam_temporaries: int = 0
    weights_elsewhere: int = 0  # These are on the CPU or not loaded yet, and their model has others on this GPU.
    logits_ratio: int = 0  # This is the size of a language model's fp32 logits, over that of its hidden states.

    @property
    def capacity(self) -> int:
        """The most that the job's tensors can have."""
        return max(min(self.limit, self.total - self.others) - self.stranded, 0)


class Failure(NamedTuple):
    """An out-of-memory error. `origin` is the one that the request would have had."""

    device: int
    moment: Moment
    requested: int
    origin: int | None = None
    situation: Situation = Situation()

    def origins(self) -> set[int]:
        return self.moment.origins() | ({self.origin} if self.origin is not None else set())


def compress(packed: bytes) -> bytes:
    return zlib.compress(packed, 1)


def pack_groups(groups: Iterable[Group]) -> bytes:
    return b"".join(_GROUP.pack(*group) for group in groups)


def unpack_groups(packed: bytes) -> list[Group]:
    return list(map(Group._make, _GROUP.iter_unpack(packed)))
