"""The limits on what replay reads. Each lies far above real files, and docs/commands.md states them all."""

from mmgp.sizes import GIB

BYTES = 2 * GIB  # This applies both to a file and to what gzip makes of it.
LINES = 50_000_000
LINES_UNDER_PAGING = 10_000_000
LINE_LENGTH = 4096
LIVE_ALLOCATIONS = 2_000_000
STREAMS = 10_000
POOLS = 100_000
DEVICES = 128
PICKLED_VALUES = 60_000_000
SNAPSHOT_ENTRIES = 5_000_000


class LimitError(ValueError):
    def __init__(self, most: int | str, what: str) -> None:
        amount = f"{most:,}" if isinstance(most, int) else most
        super().__init__(f"it has more than {amount} {what}, which is the limit. Record a shorter run of the job")
