"""Train a real model with varying shapes under PyTorch's allocators and mmgp's, and show what paging costs."""

import argparse
import contextlib
import importlib.util
import json
import os
import subprocess
import sys
from typing import Any

import mmgp
from mmgp._torch import driver_probe, requirements
from mmgp.cli import demo_live, demo_paging
from mmgp.errors import UnavailableError
from mmgp.native.pytorch import Torch
from mmgp.native.vmm_alloc import Library
from mmgp.replay import answers, bundled_traces, read_trace, simulate
from mmgp.replay.paging import BUS_RATE
from mmgp.replay.trace import bundled_traces_with_uses
from mmgp.sizes import in_words

_SETTINGS = {
    "default": "",
    "expandable segments": "expandable_segments:True",
    "cudaMallocAsync": "backend:cudaMallocAsync",
    "mmgp": "",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With no GPU, it replays bundled traces on the simulated one."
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
    return 0 if completed["mmgp"] and _show_measured_curve() else 1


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
        print(answers.describe(simulate(read_trace(bundled_traces()["llama_finetune"]))))
        _show_simulated_curve()
    except UnavailableError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


def _show_simulated_curve() -> None:
    print("\nWith spill=True, a job runs in less VRAM than its peak. This one trains a ResNet-50.")
    print(f"The figures are simulated, from a trace of an H200 and a bus of {BUS_RATE / 1e9:g} GB/s.\n")
    print(demo_paging.HEADING, flush=True)
    for point in demo_paging.simulate(read_trace(bundled_traces_with_uses()["resnet_train"])):
        print(point.row(), flush=True)


def _show_measured_curve() -> bool:
    print("\nWith spill=True, the job runs in less VRAM than its peak. The figures are measured on this GPU.\n")
    print(demo_paging.HEADING, flush=True)
    points = _run_job("paging")
    for point in points or ():
        print(demo_paging.Point(*point).row())
    return points is not None


def _run_job(name: str) -> Any:
    """Runs the job in a new process, because a process cannot change its allocator back.

    Returns the job's result, or prints why it failed and returns None.
    """
    environment = {key: value for key, value in os.environ.items() if not key.endswith("ALLOC_CONF")}
    environment["PYTORCH_CUDA_ALLOC_CONF"] = _SETTINGS.get(name, "")
    environment["MMGP_INSTALL"] = "0"
    command = [sys.executable, "-m", "mmgp.cli.demo_job", name]
    job = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    if job.returncode != 0:
        last_line = (job.stderr.strip().splitlines() or [f"exit status {job.returncode}"])[-1]
        print(f"{name:<20}failed: {last_line[:200]}", flush=True)
        return None
    return json.loads(job.stdout.splitlines()[-1])


def _show_run(name: str) -> bool:
    if (result := _run_job(name)) is None:
        return False
    live, taken = result["live"], result["taken"]
    figures = f"{in_words(live):>10}{in_words(taken):>12}{taken / live:>8.3f}{result['seconds']:>9.2f}"
    print(f"{name:<20}{figures}{result['loss']:>11.4f}", flush=True)
    return True
