"""The shapes of the agent's messages. Sizes are bytes, and times are seconds."""

from typing import Annotated, Any, Literal

from pydantic import Base64Bytes, BaseModel, Field, FiniteFloat, NonNegativeInt, TypeAdapter

from mmgp._analysis import moments
from mmgp_dashboard.models import Allocator, Event, Group, PageMap, Sample, Site


class Hello(BaseModel):
    type: Literal["hello"]
    protocol: int
    pid: int
    command: str
    rank: int | None
    started: FiniteFloat


class Training(BaseModel):
    trainable: int = 0
    adam_parameters: int = 0
    adam_state: int = 0
    adam_temporaries: int = 0
    weights_elsewhere: int = 0
    logits_ratio: int = 0


class Status(BaseModel):
    type: Literal["status"] = "status"
    allocator: Allocator = "pytorch"
    debugging: bool = False
    records_all: bool = False
    phase: str = ""
    events_dropped: int = 0
    fixed: list[Site] = []
    pinned: dict[str, int] = {}
    spills: bool = False
    training: dict[str, Training] = {}
    bus_rates: dict[str, int] = {}


class Samples(BaseModel):
    type: Literal["samples"]
    samples: list[Sample]


class Events(BaseModel):
    type: Literal["events"]
    events: list[Event]
    skipped: int


class Origins(BaseModel):
    """Each row is an origin's number and its fields. The last of those is an index in `stacks`."""

    type: Literal["origins"]
    kind: Literal["vram", "ram"]
    origins: list[tuple[int, str, str, str, str, str, tuple[str, ...], moments.Role, NonNegativeInt]]
    stacks: list[tuple[str, ...]]


class Moment(BaseModel):
    t: FiniteFloat
    until: FiniteFloat
    total: NonNegativeInt
    phase: str
    compressed: Base64Bytes
    most_saved: NonNegativeInt = 0

    def checked(self) -> moments.Moment:
        """Raises ValueError if the groups are damaged."""
        moment = moments.Moment(self.t, self.until, self.total, self.phase, self.compressed, self.most_saved)
        moment.origins()
        return moment


class Moments(BaseModel):
    type: Literal["moments"]
    device: Annotated[str, Field(pattern=r"^(gpu\d+|ram)$")]
    moments: list[Moment]


class OutOfMemory(BaseModel):
    type: Literal["out_of_memory"]
    device: NonNegativeInt
    moment: Moment
    requested: NonNegativeInt
    origin: int | None
    situation: moments.Situation


class View(BaseModel):
    """This is how protocol 1 gave a moment."""

    device: Annotated[str, Field(pattern=r"^(gpu\d+|ram)$")]
    phase: str
    time_s: FiniteFloat
    total: NonNegativeInt
    groups: list[Group]
    requested: NonNegativeInt | None = None


class Holders(BaseModel):
    type: Literal["holders"]
    views: list[View]


class Failure(BaseModel):
    type: Literal["failure"]
    view: View


class Pages(BaseModel):
    type: Literal["pages"]
    maps: list[PageMap]


class Report(BaseModel):
    type: Literal["report"]
    report: dict[str, Any]


class Bye(BaseModel):
    type: Literal["bye"]
    error: str = ""


class Error(BaseModel):
    type: Literal["error"]
    text: str


Message = (
    Hello
    | Status
    | Samples
    | Events
    | Origins
    | Moments
    | OutOfMemory
    | Pages
    | Report
    | Bye
    | Error
    | Holders
    | Failure
)
MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="type")])
