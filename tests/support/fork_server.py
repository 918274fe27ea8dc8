"""A process that has imported torch and not started CUDA. Each test is a fork of it, which saves that import."""

import gc
import json
import os
import signal
import subprocess
import sys
import tempfile

MOST_SECONDS = 600


class Client:
    """The server ends with this process, when its input closes."""

    def __init__(self, command, env):
        self.server = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def run(self, arguments, env):
        """Returns the fork's exit status and output."""
        with tempfile.NamedTemporaryFile("r", errors="replace") as output:
            print(json.dumps([arguments, env, output.name]), file=self.server.stdin, flush=True)
            return int(self.server.stdout.readline()), output.read()


def serve():
    """Returns in each fork, with its arguments."""
    import torch  # noqa: F401

    gc.freeze()  # Otherwise each fork would walk, and so copy, all of torch's objects as it ends.

    while request := sys.stdin.readline():
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        arguments, env, output = json.loads(request)
        os.environ.update(env)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), 1)
        os.dup2(1, 2)
        signal.alarm(MOST_SECONDS)
        return arguments
    sys.exit()
