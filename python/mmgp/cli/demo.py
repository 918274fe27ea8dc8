"""Train a real model with varying shapes under PyTorch's allocators and mmgp's, and compare them."""

import argparse
import contextlib
import importlib.util
import json
import os
import subprocess
import sys

import mmgp
from mmgp._torch import driver_probe, requirements
from mmgp.cli import demo_live, replay
from mmgp.errors import UnavailableError
from mmgp.native.pytorch import Torch
from mmgp.native.vmm_alloc import Library
from mmgp.replay import bundled_traces, read_trace, simulate
from mmgp.sizes import in_words

_SETTINGS = {
    "default": "",
    "expandable segments": "expandable_segments:True",
    "cudaMallocAsync": "backend:cudaMallocAsync",
    "mmgp": "",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With no GPU, it replays a bundled trace on the simulated one."
    parser.add_argument(
        "--dashboard", action="store_true", help="run under mmgp until Ctrl-C, and show it in a browser"
    )


def execute(arguments: argparse.Namespace) -> int:
    try:
        _check_machine()
    except UnavailableError as reason:
        print(f"The demo cannot run on a real GPU. {reason}\n")
        return _show_live(arguments, is_real=False) if arguments.dashboard else _replay_instead()
    if arguments.dashboard:
        return _show_live(arguments, is_real=True)
    print("Training GPT-2 (124M parameters, random weights), with another sequence length at each step.\n")
    print(f"{'allocator':<20}{'tensors':>10}{'VRAM taken':>12}{'ratio':>8}{'seconds':>9}{'last loss':>11}", flush=True)
    completed = {name: _show_run(name) for name in _SETTINGS if sys.platform == "linux" or "expandable" not in name}
    return 0 if completed["mmgp"] else 1


def _check_machine() -> None:
    requirements.check_driver(driver_probe.probe())
    torch = Torch.installed()
    requirements.check_torch(torch)
    torch.require_cuda()
    if importlib.util.find_spec("transformers") is None:
        raise UnavailableError("Its model needs the package transformers.")


def _show_live(arguments: argparse.Namespace, is_real: bool) -> int:
    try:
        Library()
        with contextlib.suppress(UnavailableError):
            mmgp.allocator.ram.install()
        if is_real:
            mmgp.install()
        with mmgp.dashboard.serve():
            what = "Training GPT-2" if is_real else "Playing the bundled traces on a simulated GPU. The RAM is real"
            print(f"{what}. Ctrl-C ends it.", flush=True)
            demo_live.train() if is_real else demo_live.simulate()
    except (UnavailableError, OSError) as error:
        arguments.parser.exit(2, f"mmgp demo: {error}\n")
    except KeyboardInterrupt:
        pass
    return 0


def _replay_instead() -> int:
    print("Replaying a bundled trace instead: fine-tuning Llama 3.2 1B, with another sequence length at each step.\n")
    try:
        print(replay.describe(simulate(read_trace(bundled_traces()["llama_finetune"]))))
    except UnavailableError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


def _show_run(name: str) -> bool:
    """Runs the job in a new process, because a process cannot change its allocator back."""
    environment = {key: value for key, value in os.environ.items() if not key.endswith("ALLOC_CONF")}
    environment["PYTORCH_CUDA_ALLOC_CONF"] = _SETTINGS[name]
    environment["MMGP_INSTALL"] = "0"
    command = [sys.executable, "-m", "mmgp.cli.demo_job", name]
    job = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    if job.returncode != 0:
        last_line = (job.stderr.strip().splitlines() or [f"exit status {job.returncode}"])[-1]
        print(f"{name:<20}failed: {last_line[:200]}", flush=True)
        return False
    result = json.loads(job.stdout.splitlines()[-1])
    live, taken = result["live"], result["taken"]
    figures = f"{in_words(live):>10}{in_words(taken):>12}{taken / live:>8.3f}{result['seconds']:>9.2f}"
    print(f"{name:<20}{figures}{result['loss']:>11.4f}", flush=True)
    return True
