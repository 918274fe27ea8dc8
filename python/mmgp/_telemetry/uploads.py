"""Counts what offload sends to each GPU, and how long the GPU waits for it."""

from collections import defaultdict
from dataclasses import dataclass


@dataclass
class Uploads:
    nbytes: int = 0
    seconds_waited: float = 0


class Counters:
    def __init__(self) -> None:
        self.by_device: defaultdict[int, Uploads] = defaultdict(Uploads)
        self.times_waits = False  # Timing costs two CUDA events for each wait, so it is done only for a dashboard.


UPLOADS = Counters()
