"""Say what is installed, which way into PyTorch is used and why, and what to do about a problem."""

import argparse
import functools
import importlib
import os
import platform
from collections.abc import Callable

import mmgp
from mmgp import protocol, switch, variables
from mmgp._install import binding
from mmgp._torch import driver_probe, requirements, torch_settings
from mmgp.errors import UnavailableError
from mmgp.native import compiler
from mmgp.native.oom_error import OomErrorLibrary
from mmgp.native.pager import PagerLibrary
from mmgp.native.pytorch import Torch
from mmgp.native.ram_alloc import RamAllocator
from mmgp.native.vmm_alloc import Library

_NO_SWITCH = (
    "MMGP_INSTALL=1 has no effect, because mmgp.pth is not in site-packages; use `mmgp run`, or install mmgp with pip"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It changes nothing but the cache of compiled libraries, and exits 0 whatever it finds."


def execute(arguments: argparse.Namespace) -> int:
    os.environ[variables.INSTALL] = "0"  # The checks must see PyTorch as it is without mmgp.
    _show("mmgp", f"{mmgp.__version__}, in {os.path.dirname(mmgp.__file__)}")
    _show("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    _show("Compiler", _compiler())
    passed = [_check("vmm_alloc", _library), _check("PyTorch", _torch), _check("Driver", _driver)]
    if passed[0] and passed[1]:
        passed.append(_check("Binding", _binding))
        if passed[-1]:
            _check("pager", _pager_library)
    _check("ram_alloc", _ram_library)
    _check("oom_error", _oom_library)
    _show("Dashboard", _dashboard())
    _show("NVML", _nvml())
    _show("Switch", "MMGP_INSTALL=1 works in this environment" if switch.is_installed() else _NO_SWITCH)
    for name in torch_settings.VARIABLES:
        if value := os.environ.get(name):
            _show("Settings", f"{name}={value}; mmgp takes precedence, but honours per_process_memory_fraction")
    if all(passed):
        chosen = _choice()
        print(f"\nWay into PyTorch: the {chosen.name}. {chosen.reason}")
        if chosen.limitations:
            print(f"With it, {chosen.limitations}")
        print("Call mmgp.install(), set MMGP_INSTALL=1, or use `mmgp run COMMAND`.")
    else:
        print("\nWay into PyTorch: none, because of the problems above.")
        print("Until they are mended, mmgp.install() warns and leaves PyTorch's own CUDA allocator in place.")
    return 0


def _show(subject: str, text: str) -> None:
    print(f"{subject:<10} {text}", flush=True)


def _check(subject: str, describe: Callable[[], str]) -> bool:
    try:
        _show(subject, describe())
    except (UnavailableError, ValueError) as error:
        _show(subject, f"PROBLEM: {error}")
        return False
    return True


def _compiler() -> str:
    try:
        return " ".join(compiler.find_compiler().command)
    except compiler.CompileError as error:
        return f"{error} One is needed only for a library that did not come with the package."


def _library() -> str:
    library = Library()
    return f"{library.version}, {library.path}"


def _ram_library() -> str:
    library = RamAllocator(Torch.installed())
    return f"{library.version}, {library.path}"


def _oom_library() -> str:
    library = OomErrorLibrary(Torch.installed())
    return f"{library.version}, {library.path}"


def _pager_library() -> str:
    if not _choice().backend:
        return "none, because paging needs the backend; spill=True spills in place"
    try:
        library = PagerLibrary(Torch.installed(), Library())
    except UnavailableError as error:
        raise UnavailableError(f"{error} Until then, spill=True spills in place.") from None
    return f"{library.version}, {library.path}"


def _dashboard() -> str:
    try:
        version = importlib.import_module(mmgp.dashboard.find_server().name).__version__
        return f"{version}, with its sockets in {protocol.folder()}"
    except (UnavailableError, OSError) as error:
        # The dashboard is optional, so its absence does not count as a problem.
        return str(error)


def _torch() -> str:
    torch = Torch.installed()
    requirements.check_torch(torch)
    torch.require_cuda()
    return f"{torch.version}, for CUDA {torch.cuda}"


def _driver() -> str:
    driver = driver_probe.probe()
    requirements.check_driver(driver)
    return f"CUDA {requirements.cuda_version(driver.version)}, with {', '.join(driver.names)}"


@functools.cache
def _choice() -> binding.Binding:
    return binding.choose(Torch.installed(), Library())


def _binding() -> str:
    backend = _choice().backend
    if not backend:
        try:
            requirements.check_plug_in(driver_probe.probe())
        except UnavailableError as error:
            raise UnavailableError(f"{error} {_choice().reason}") from None
    return str(backend.path) if backend else "PyTorch's hook for pluggable allocators"


def _nvml() -> str:
    without = "room() goes by CUDA's figure alone"
    try:
        import pynvml
    except ImportError:
        return f"nvidia-ml-py is not installed; {without}"
    try:
        pynvml.nvmlInit()
        return f"driver {pynvml.nvmlSystemGetDriverVersion()}"
    except pynvml.NVMLError as error:
        return f"{error}; {without}"
