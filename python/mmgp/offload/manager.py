"""Sets offloading up, and takes it down."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from mmgp import allocator, mapped, pinned
from mmgp._install.installation import INSTALLATION
from mmgp._telemetry import holdings
from mmgp.allocator import debug, events
from mmgp.offload import options
from mmgp.offload.execution import hooks
from mmgp.offload.execution.model import OffloadedModel
from mmgp.offload.execution.scheduler import Scheduler
from mmgp.offload.gpu import Gpu
from mmgp.offload.loading import convert
from mmgp.offload.transfer import pinning
from mmgp.offload.transfer.uploader import Uploader
from mmgp.offload.weights import discovery, grouping, swap
from mmgp.sizes import MIB, in_words


class Manager:
    """Controls the models that `profile` or `all` has offloaded. They keep working if the manager is dropped."""

    def __init__(self, pipe: Any, profile_no: int | None, given: Mapping[str, Any]) -> None:
        self.models: dict[str, nn.Module] = discovery.find_models(pipe)
        self._options = options.parse(list(self.models), profile_no, given, can_preload=allocator.active == "vmm")
        self._check()
        quantizes = any(each.quantized for each in self._options.models.values())
        qtype = convert.quantization_type(self._options.quantization) if quantizes else None
        self._uploader = Uploader(Gpu())
        self._scheduler = Scheduler(self._uploader)
        self._hooks: list[hooks.Hook] = []
        self._modules: list[nn.Module] = []
        self._is_released = False
        with torch.inference_mode(False), torch.no_grad():
            self._convert(qtype)
            try:
                self._set_up()
            except BaseException:
                self.release()
                raise

    @property
    def active_models_ids(self) -> list[str]:
        """The models on the GPU, the earliest first."""
        return [offloaded.name for offloaded in self._scheduler.active]

    def gpu_load(self, model_id: str) -> None:
        """Loads a model onto the GPU now, as calling it would."""
        options.check_id("gpu_load", model_id, list(self._options.models))
        if self._is_released:
            raise RuntimeError("This manager is released. Call profile() again.")
        offloaded = next(each for each in self._scheduler.models if each.name == model_id)
        self._scheduler.exclusively(lambda: self._scheduler.load(offloaded))

    def unload_all(self, keep: Iterable[str] = ()) -> None:
        """Frees the VRAM of all models but those in `keep`, and any that is running."""
        ids = [keep] if isinstance(keep, str) else keep
        kept = {options.check_id("keep", name, list(self._options.models)) for name in ids}
        self._scheduler.exclusively(
            lambda: self._scheduler.unload([each for each in self._scheduler.active if each.name not in kept])
        )

    def release(self) -> None:
        """Leaves ordinary models on the CPU, and returns the VRAM and the pinned RAM. A second call does nothing."""
        if self._scheduler.is_running:
            raise RuntimeError("release() cannot be called while one of the models runs.")
        if not self._is_released:
            with torch.inference_mode(False), torch.no_grad():
                self._scheduler.exclusively(self._tear_down)

    def _check(self) -> None:
        convert.check_dtype("convertWeightsFloatTo", self._options.dtype)
        for name, model in self.models.items():
            for path, module in model.named_modules(prefix=name):
                if hooks.is_hooked(module):
                    raise ValueError(f"{path} is already offloaded. Call its manager's release() first.")
                discovery.check_module(path, module)
                hooks.entry_points(path, module, is_model=module is model)

    def _convert(self, qtype: Any) -> None:
        for name, model in self.models.items():
            if self._options.dtype is not None:
                convert.convert_floats(model, self._options.dtype, self._options.is_verbose)
            if self._options.models[name].quantized:
                convert.quantize(name, model, qtype, self._options.is_verbose)

    def _set_up(self) -> None:
        gpu, scheduler, settings = self._uploader.gpu, self._scheduler, self._options
        cap = int(settings.ram_share * gpu.total_ram())
        debug.name_models(self.models)
        holdings.note_owners(self.models)
        self._modules = swap.modules_of(self.models)
        mapped.map_parameters(self.models, max(cap, 1), int(settings.is_verbose))
        staying = swap.to_placeholders(self._modules, gpu, scheduler)
        weights = grouping.group_weights(self.models)
        scheduler.models = [
            OffloadedModel(name, each, settings.models[name], self._uploader, scheduler.copies)
            for name, each in weights.items()
        ]
        pinning.pin(self._uploader, weights, settings, cap)
        self._hooks = list(hooks.make(scheduler, scheduler.models, self.models))
        for hook in self._hooks:
            hook.install()
        if any(each.preloads for each in settings.models.values()):
            INSTALLATION.pressure.add_reclaim_hook(scheduler.make_room)
        gpu.synchronize()  # The small buffers may next be read on any stream.
        gpu.empty_cache()  # A model may have come from the GPU.
        lines = [offloaded.describe() for offloaded in scheduler.models]  # It also warns of a model that is too large.
        if staying >= MIB:
            lines.append(f"{in_words(staying)} of buffers and recurrent layers stay on the GPU, outside the budgets.")
        if settings.is_verbose:
            print("\n".join(f"mmgp: {line}" for line in lines))

    def _tear_down(self) -> None:
        """Undoes `_set_up`, or as much of it as was done. It can be repeated after an interruption."""
        names = list(self._options.models)
        events.record("release", ", ".join(names), models=names)
        holdings.note_release(self.models)
        self._scheduler.unload(self._scheduler.models)
        INSTALLATION.pressure.remove_reclaim_hook(self._scheduler.make_room)
        self._uploader.staging = None
        for offloaded in self._scheduler.models:
            pinning.unpin(offloaded.name, offloaded.weights, self._options.is_verbose)
        swap.restore(list(dict.fromkeys([*self._modules, *swap.modules_of(self.models)])))
        for hook in self._hooks:
            hook.remove()
        for offloaded in self._scheduler.models:
            offloaded.weights.break_cycles()
        self._hooks, self._modules, self._scheduler.models, self.models = [], [], [], {}
        self._is_released = True
        self._uploader.gpu.empty_cache()
        left = sum(each.nbytes for each in pinned.by_owner().values())
        alive = [name for name, entry in events.releases[-1]["models"].items() if entry["ref"]() is not None]
        text = f"{', '.join(alive) or 'no model'} still alive, {in_words(left)} still pinned"
        events.record("released", text, models=alive, pinned=left)
