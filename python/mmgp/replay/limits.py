"""The limits on what replay reads. They are all stated in docs/commands.md."""

from mmgp.sizes import GIB

BYTES = 2 * GIB  # This applies both to a file and to what gzip makes of it.
LINES = 50_000_000
LINES_UNDER_PAGING = 10_000_000
BLANK_LINES = 100_000  # These come on top of one for each other line.
LINE_LENGTH = 4096
LIVE_ALLOCATIONS = 2_000_000
STREAMS = 10_000
POOLS = 100_000
DEVICES = 128
PICKLED_VALUES = 60_000_000
SNAPSHOT_ENTRIES = 5_000_000


class LimitError(ValueError):
    """A file has more of something than `most`."""

    def __init__(self, most: int | str, what: str) -> None:
        amount = f"{most:,}" if isinstance(most, int) else most
        super().__init__(f"it has more than {amount} {what}, which is the limit. Record a shorter run of the job")
