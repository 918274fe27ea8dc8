"""Chooses how mmgp attaches to PyTorch: as a full allocator backend if possible, and otherwise as a plug-in."""

from dataclasses import dataclass

from mmgp import variables
from mmgp._install import plugin
from mmgp.errors import UnavailableError
from mmgp.native.backend import Backend
from mmgp.native.oom_error import OomErrorLibrary
from mmgp.native.pytorch import Torch
from mmgp.native.vmm_alloc import Library


@dataclass(frozen=True)
class Binding:
    """The chosen way to attach to PyTorch. Its libraries are loaded, but nothing is installed yet."""

    backend: Backend | None
    oom_error: OomErrorLibrary | None
    reason: str
    limitations: str = ""  # This tells the user what does not work with this binding.

    @property
    def name(self) -> str:
        return "backend" if self.backend else "plug-in"


def parse(text: str) -> str:
    if text not in ("backend", "plugin"):
        raise ValueError(f'it must be "backend" or "plugin", not {text!r}')
    return text


def choose(torch: Torch, library: Library) -> Binding:
    forced = variables.read(variables.BINDING, parse)
    reason = "MMGP_BINDING asks for it."
    if forced != "plugin":
        try:
            return Binding(Backend(torch, library), None, reason if forced else "It loads for this PyTorch.")
        except UnavailableError as error:
            if forced:
                raise
            reason = f"The backend cannot be had. {error}"
    try:
        return Binding(None, OomErrorLibrary(torch), reason, f"{plugin.GAPS}.")
    except UnavailableError as error:
        lost = f"{plugin.GAPS}, and running out of memory raises RuntimeError, not torch.OutOfMemoryError. {error}"
        return Binding(None, None, reason, lost)
