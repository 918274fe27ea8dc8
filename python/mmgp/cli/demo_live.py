"""The jobs of `mmgp demo --dashboard`, which go on until they are interrupted."""

import itertools
import time
from typing import NoReturn

import mmgp
from mmgp._telemetry.notices import Notices
from mmgp._telemetry.recorder import VRAM
from mmgp.allocator import debug
from mmgp.native.vmm_alloc import Core, Library
from mmgp.replay import bundled_traces, read_trace
from mmgp.replay.simulation import Player
from mmgp.sizes import GIB, MIB, in_words

_SIMULATED_VRAM = 12 * GIB
_SECONDS_A_TRACE = 8
_STRIDES = 200


def train() -> NoReturn:
    from mmgp.cli import demo_job

    while True:
        debug.mark("training")
        demo_job.train(40)
        debug.mark("idle")
        time.sleep(2)


def simulate() -> NoReturn:
    """Plays the bundled traces on a card that is too small for some of them."""
    core = Core(Library(), simulated_vram=_SIMULATED_VRAM)
    VRAM.watch(core, is_simulated=True)
    Notices(core)
    traces = itertools.cycle(bundled_traces().items())
    while True:
        name, path = next(traces)
        trace = read_trace(path)
        player = Player(core)
        debug.mark(name)
        with debug.tag(name):
            batch = _cpu_tensor(len(name) * 8 * MIB)
            for index, event in enumerate(trace.events):
                if index % (len(trace.events) // _STRIDES) == 0:
                    time.sleep(_SECONDS_A_TRACE / _STRIDES)
                with debug.tag(_size_class(event.size or 0)):
                    if event.size is None:
                        player.free(event.id)
                    elif not player.allocate(event.id, event.size, event.stream):
                        break
        time.sleep(1)
        player.free_all()
        del batch


def _size_class(nbytes: int) -> str:
    """Names an allocation by its size, because a trace has no modules or lines."""
    return f"up to {in_words(1 << max(nbytes - 1, 0).bit_length())}"


def _cpu_tensor(nbytes: int) -> object:
    if not mmgp.allocator.ram.active:
        return b"." * nbytes
    import torch

    return torch.ones(nbytes, dtype=torch.uint8)
