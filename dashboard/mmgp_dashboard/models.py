"""The shapes of the API's answers. Sizes are bytes, and times are seconds."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, NonNegativeInt

from mmgp._analysis.moments import Role

Sample = dict[str, FiniteFloat]
State = Literal["running", "finished", "failed", "killed", "gone", "faulty"]
Allocator = Literal["mmgp", "pytorch", "simulated"]
When = Literal["now", "peak", "failure"]
Away = dict[Literal["spilled", "paged_out", "asleep"], int]
Roles = dict[Literal["weights", "gradients", "optimizer", "activations", "rest"], int]


class Site(BaseModel):
    """The live tensors that cannot be paged, for one reason and because of one line."""

    device: str
    reason: str
    line: str
    bytes: int


class Event(BaseModel):
    """An event of the timeline. It also carries any extra values that were recorded with it."""

    model_config = ConfigDict(extra="allow")

    time_s: FiniteFloat
    kind: Any
    text: Any


class Group(BaseModel):
    """The allocations that share an origin: one stack, module and set of tags."""

    model: str
    module: str
    line: str
    caller: str
    tags: list[str]
    allocations: NonNegativeInt
    bytes: NonNegativeInt
    oldest_s: FiniteFloat


class Holder(Group):
    """The groups that are alike once a model's repeated blocks count as one."""

    role: Role
    away: Away = Field(description="What is not in VRAM, by where it is.")


class Module(BaseModel):
    name: str
    bytes: int


class Model(BaseModel):
    """All that a model holds. What is outside any has the name "", and its tags or lines stand for modules."""

    name: str
    bytes: int
    roles: Roles
    away: Away
    modules: list[Module]


class Advice(BaseModel):
    text: str
    code: str
    saves: int = Field(description="An estimate.")
    fits: bool


class View(BaseModel):
    """What was live on a device at one moment."""

    device: str
    when: When
    phase: str
    time_s: FiniteFloat
    total: int
    unlisted: int = Field(description="What has no origin.")
    groups: list[Group]
    requested: int | None = Field(None, description="What a failure asked for.")
    roles: Roles
    away: Away
    models: list[Model]
    holders: list[Holder]
    advice: Advice | None


class PageMap(BaseModel):
    device: str
    cell_size: int
    cells: str = Field(
        description="Two characters each: v (VRAM), g (graph pool), s (asleep) or r (in RAM); 0 (free) to 9 (full)."
    )


class Summary(BaseModel):
    id: str
    pid: int
    command: str
    rank: int | None
    started: float = Field(description="Since the epoch. Each `t` and `time_s` counts from here.")
    state: State
    problem: str
    error: str = Field(description="The exception that a failed process died of.")
    silent_s: float = Field(description="How long a running process has said nothing, if that is unusually long.")
    allocator: Allocator
    debugging: bool
    records_all: bool
    phase: str
    events_skipped: int
    failed_at: float | None
    latest: Sample
    version: int = Field(description="It rises with each message from the process.")


class Overview(BaseModel):
    processes: list[Summary]
    ends_at: float | None = Field(description="When the server will end, if nobody holds it any more.")
    version: int


class Series(BaseModel):
    samples: list[Sample] = Field(
        description="A merged one has the figures of its highest part, and the highest peaks."
    )
    events: list[Event]


class Holdings(BaseModel):
    views: list[View]
    maps: list[PageMap]


class Leak(BaseModel):
    """A holder whose lowest level has kept rising for so many `seconds`."""

    model: str
    module: str
    line: str
    caller: str
    role: Role
    bytes: int
    allocations: int
    bytes_a_second: float
    seconds: float


class Leaks(BaseModel):
    leaks: list[Leak]
    seconds_until_full: float | None


class Traffic(BaseModel):
    """What paging and offload have moved over the bus in so many `seconds`, and how long the GPU waited for it."""

    seconds: float
    to_gpu: int
    to_ram: int
    waited_s: float
    bus_rate: int | None = Field(description="The bytes a second that the link can carry each way.")


class Failed(BaseModel):
    device: str
    time_s: float
    requested: int
    total: int
    is_fatal: bool = Field(description="Whether the process ended straight after it.")


class Matches(BaseModel):
    events: list[Event] = Field(description="The latest of them, oldest first.")
    count: int
    unsearched: int = Field(description="How many events are no longer kept, or never arrived.")


class Present(BaseModel):
    """What is kept only for the latest moment."""

    map: PageMap | None
    fixed: list[Site]
    pinned: dict[str, int]


class Scene(BaseModel):
    """All that the page shows of one process, as of one time."""

    process: Summary
    start: float
    end: float
    gpus: list[str]
    gpu: str | None
    sample: Sample
    series: Series | None
    when: When
    view: View | None
    is_nearby: bool = Field(description="The view's own moment is no longer kept, and this one has its size.")
    highest: float | None = Field(description="What the tensors reached, if the moment of that is no longer kept.")
    failures: list[Failed]
    events: Matches
    leaks: Leaks
    traffic: Traffic | None
    present: Present | None


class Debugging(BaseModel):
    on: bool
