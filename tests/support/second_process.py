"""A second process that receives tensors, and the functions that tests call in it."""

from contextlib import contextmanager

import torch
import torch.multiprocessing

from mmgp import allocator
from tensors import MIB, holds, pattern

HELD = []


def serve(connection, mode):
    if mode:
        allocator.install(mode)
    torch.set_default_device("cpu")  # It must not redirect what is received.
    while call := connection.recv():
        try:
            answer = call[0](*call[1:])
        except Exception as error:
            answer = error
        del call
        connection.send(answer)
        del answer


@contextmanager
def other_process(mode):
    """Gives a function that calls another in a child, which has installed this mode, if any."""
    spawn = torch.multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    child = spawn.Process(target=serve, args=(theirs, mode), daemon=True)
    child.start()
    theirs.close()

    def call(*function_and_arguments):
        ours.send(function_and_arguments)
        if isinstance(answer := ours.recv(), Exception):
            raise answer
        return answer

    yield call
    ours.send(None)
    child.join()
    assert child.exitcode == 0


def hold(*tensors):
    HELD[:] = tensors


def held_bytes_are(seed):
    return all(holds(each, seed) for each in HELD)


def write(seed, tensors=HELD):
    for each in tensors:
        each.copy_(pattern(each.numel() / MIB, seed))
    torch.cuda.synchronize()
