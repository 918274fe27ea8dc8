"""Checks that this Python's stacks are read right. It needs no package but mmgp, so any interpreter can run it."""

import asyncio
import sys
import threading

from mmgp._analysis.moments import unpack_groups
from mmgp.native.ledger import Ledger
from mmgp.native.ledger_abi import When
from mmgp.native.vmm_alloc import Core, Library

core = Core(library := Library(), simulated_vram=1 << 30)
ledger, stream = Ledger(library), core.simulated_stream()
core.telemetry.set_ledger(ledger.handle)
ledger.set_min_bytes(0)


class Module:
    def größe(self, depth):
        return sorted([0], key=lambda _: check(self)) if depth == 0 else Inner().größe(depth - 1)

    def generate(self):
        yield check(self)

    async def wait(self):
        await asyncio.sleep(0)
        check(self)


class Inner(Module):
    def größe(self, depth):
        return check(self) if depth == 0 else Module.größe(self, depth)


def check(module):
    address, expected = core.allocate(512, stream), stack_of(sys._getframe())
    (origin,) = ledger.origins([unpack_groups(ledger.read(0, When.NOW, 0).groups)[0].origin])
    frames = ledger.stack(origin.stack)
    core.free(address)
    assert frames[1:] == expected[:95], (frames, expected)
    assert frames[origin.inner_frame][1] == "check"
    assert (origin.inner.address, origin.inner.class_name) == (id(module), type(module).__name__)


def stack_of(frame):
    return [(frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno), *stack_of(frame.f_back)] if frame else []


assert ledger.read_stacks(Module)
for _ in range(200):  # Until the interpreter has specialised the code.
    Module().größe(0), Module().größe(3), list(Module().generate())
Module().größe(100)
asyncio.run(Module().wait())
done = []
thread = threading.Thread(target=lambda: done.append(Module().größe(2)))
thread.start(), thread.join()
assert done
print("The stacks are right.")
