"""The shapes of the agent's messages and of the API's answers. Sizes are bytes, and times are seconds."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, TypeAdapter

Sample = dict[str, FiniteFloat]
State = Literal["running", "finished", "killed", "gone", "faulty"]


class Hello(BaseModel):
    type: Literal["hello"]
    protocol: int
    pid: int
    command: str
    rank: int | None
    started: FiniteFloat


class Site(BaseModel):
    """The live tensors that cannot be paged, for one reason and because of one line."""

    device: str
    reason: str
    line: str
    bytes: int


class Status(BaseModel):
    type: Literal["status"] = "status"
    allocator: Literal["mmgp", "pytorch", "simulated"] = "pytorch"
    debugging: bool = False
    phase: str = ""
    events_dropped: int = 0
    fixed: list[Site] = []


class Samples(BaseModel):
    type: Literal["samples"]
    samples: list[Sample]


class Event(BaseModel):
    """An event of the timeline. It also carries any extra values that were recorded with it."""

    model_config = ConfigDict(extra="allow")

    time_s: FiniteFloat
    kind: Any
    text: Any


class Events(BaseModel):
    type: Literal["events"]
    events: list[Event]
    skipped: int


class Group(BaseModel):
    """The allocations that share an origin: one stack, module and set of tags."""

    model: str
    module: str
    line: str
    caller: str
    tags: list[str]
    allocations: int
    bytes: int
    oldest_s: FiniteFloat


class View(BaseModel):
    """What was live on a device at one moment."""

    device: str
    when: Literal["now", "peak", "failure"]
    phase: str
    time_s: FiniteFloat
    total: int
    unlisted: int = Field(description="What the groups leave out: small allocations, and the smallest groups.")
    groups: list[Group]
    requested: int | None = Field(None, description="What a failure asked for.")


class Holders(BaseModel):
    type: Literal["holders"]
    views: list[View]


class Failure(BaseModel):
    type: Literal["failure"]
    view: View


class PageMap(BaseModel):
    device: str
    cell_size: int
    cells: str = Field(
        description="Two characters each: v (VRAM), g (graph pool), s (asleep) or r (in RAM); 0 (free) to 9 (full)."
    )


class Pages(BaseModel):
    type: Literal["pages"]
    maps: list[PageMap]


class Report(BaseModel):
    type: Literal["report"]
    report: dict[str, Any]


class Bye(BaseModel):
    type: Literal["bye"]


class Error(BaseModel):
    type: Literal["error"]
    text: str


Message = Hello | Status | Samples | Events | Holders | Failure | Pages | Report | Bye | Error
MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="type")])


class Summary(BaseModel):
    id: str
    pid: int
    command: str
    rank: int | None
    started: float = Field(description="Since the epoch. Each `t` and `time_s` counts from here.")
    state: State
    problem: str
    allocator: Literal["mmgp", "pytorch", "simulated"]
    debugging: bool
    phase: str
    events_skipped: int
    failed_at: float | None
    latest: Sample


class Series(BaseModel):
    samples: list[Sample] = Field(description="Where several are merged, each figure is their highest.")
    events: list[Event]


class Holdings(BaseModel):
    views: list[View]
    maps: list[PageMap]


class Debugging(BaseModel):
    on: bool
