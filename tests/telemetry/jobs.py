"""Real processes for a dashboard to watch, which do what they are told line by line."""

import subprocess
import sys
import time

import httpx
import torch
from torch import nn

from isolation import environment_for
from tensors import empty


class Keeper(nn.Module):
    def forward(self, mib, device="cuda"):
        return empty(mib, device)


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Keeper(), Keeper()])

    def forward(self, *sizes, device="cuda"):
        return [block(mib, device) for block, mib in zip(self.blocks, sizes, strict=False)]


class Scale(nn.Module):
    """Its kernels are ones that the simulated GPU accepts."""

    def __init__(self, mib, device=None):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(int(mib * 2**18), device=device))

    def forward(self, x):
        return (x * self.weight).sin()


def tower(blocks, mib, device=None):
    return nn.Sequential(*[Scale(mib, device) for _ in range(blocks)])


def forward(model):
    return model(torch.empty_like(model[0].weight))


def step(model, optimizer):
    optimizer.zero_grad()
    output = forward(model)
    output.backward(torch.empty_like(output))
    optimizer.step()


def fail(mib, device="cuda"):
    """Runs out of memory, and returns the message."""
    try:
        empty(mib, device)
    except torch.OutOfMemoryError as error:
        return str(error)
    raise AssertionError("it fitted")


class Job:
    def __init__(self, machine="simulated", arguments=(), **variables):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = subprocess.Popen(
            [sys.executable, __file__, *arguments], env=environment_for(machine, **variables), text=True, **pipes
        )

    def run(self, code):
        """Returns what it prints."""
        print(code, file=self.process.stdin, flush=True)
        lines = []
        while (line := self.process.stdout.readline()) != "done\n":
            assert line, self.process.stderr.read()
            lines.append(line)
        return "".join(lines).strip()

    @property
    def pid(self):
        return self.process.pid

    def serve(self):
        return self.run("handle = mmgp.dashboard.serve(0)").split()[-1]

    def end_with(self, code=""):
        """Returns its standard error."""
        return self.process.communicate(code + "\n" * bool(code), timeout=60)[1]


def client(url):
    base, token = url.split("/?token=")
    return httpx.Client(base_url=base, headers={"Authorization": f"Bearer {token}"}, timeout=60, trust_env=False)


def processes(url, **wanted):
    return [each for each in client(url).get("/api/processes").json() if wanted.items() <= each.items()]


def eventually(look, seconds=40):
    """The first true answer."""
    end = time.monotonic() + seconds
    while not (answer := look()):
        assert time.monotonic() < end, "it did not happen"
        time.sleep(0.05)
    return answer


def the_ended(url):
    """Waits until a process has ended. It must be the only one that has."""
    (process,) = eventually(lambda: [each for each in processes(url) if each["state"] != "running"])
    return process


def is_up(url):
    try:
        return client(url).get("/api/processes").is_success
    except httpx.TransportError:
        return False


if __name__ == "__main__":
    import mmgp

    names = {**globals(), "mmgp": mmgp, "torch": torch, "debug": mmgp.allocator.debug, "events": mmgp.allocator.events}
    for number, line in enumerate(sys.stdin, 1):
        exec(compile(line, f"step{number}.py", "exec"), names)
        print("done", flush=True)
