"""Sets offloading up, and takes it down."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from mmgp import allocator
from mmgp._install.host_memory import HOST_MEMORY
from mmgp._install.installation import INSTALLATION
from mmgp._telemetry import holdings
from mmgp.allocator import debug, events
from mmgp.offload import options
from mmgp.offload.execution import hooks
from mmgp.offload.execution.attachment import Attachment
from mmgp.offload.gpu import Gpu
from mmgp.offload.loading import convert
from mmgp.offload.lora import layers
from mmgp.offload.planning import auto
from mmgp.offload.transfer.uploader import Uploader
from mmgp.offload.weights import discovery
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
        self._is_released = False
        # Such a pipeline keeps the device to which it sends its inputs.
        self._pipeline = pipe if discovery.is_transformers_pipeline(pipe) else None
        with torch.inference_mode(False), torch.no_grad():
            self._convert(qtype)
            lines = [self._choose_profile(given)] if profile_no == options.profile_type.Auto else []
            self._attachment = Attachment(self.models, self._options, self._uploader)
            self._scheduler = self._attachment.scheduler
            try:
                self._set_up(lines)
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

    ensure_model_loaded = gpu_load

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
                with layers.taken_off(model):
                    convert.quantize(name, model, qtype, self._options.is_verbose)

    def _choose_profile(self, given: Mapping[str, Any]) -> str:
        """Resolves `profile_type.Auto`, and returns the reason for its choice."""
        gpu = self._uploader.gpu
        sizes = {name: discovery.bytes_in(model) for name, model in self.models.items()}
        on_gpu = sum(
            discovery.bytes_in(model, gpu.device) for model in self.models.values() if gpu.device.type != "cpu"
        )
        held = HOST_MEMORY.capped_bytes()
        profile, reason = auto.choose(
            sizes, int(self._options.ram_share * gpu.total_ram()) - held, gpu.memory()[0] + on_gpu
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They have been given once.
            self._options = options.parse(list(self.models), profile, given, can_preload=allocator.active == "vmm")
        return reason

    def _set_up(self, lines: list[str]) -> None:
        debug.name_models(self.models)
        holdings.note_owners(self.models)
        staying = self._attachment.attach()
        self._set_pipelines_device(self._uploader.gpu.device)
        if any(each.preloads for each in self._options.models.values()):
            INSTALLATION.pressure.add_reclaim_hook(self._scheduler.make_room)
        lines += [each.describe() for each in self._scheduler.models]  # It also warns of a model that is too large.
        if staying >= MIB:
            lines.append(f"{in_words(staying)} of buffers and recurrent layers stay on the GPU, outside the budgets.")
        if self._options.is_verbose:
            print("\n".join(f"mmgp: {line}" for line in lines))

    def _set_pipelines_device(self, device: torch.device) -> None:
        if self._pipeline is not None:
            self._pipeline.device = device

    def _tear_down(self) -> None:
        """Undoes `_set_up`, or as much of it as was done. It can be repeated after an interruption."""
        names = list(self._options.models)
        events.record("release", ", ".join(names), models=names)
        holdings.note_release(self.models)
        INSTALLATION.pressure.remove_reclaim_hook(self._scheduler.make_room)
        self._attachment.detach()
        self._set_pipelines_device(torch.device("cpu"))
        self.models, self._pipeline = {}, None
        self._is_released = True
        self._uploader.gpu.empty_cache()
        left = HOST_MEMORY.capped_bytes()
        alive = [name for name, entry in events.releases[-1]["models"].items() if entry["ref"]() is not None]
        text = f"{', '.join(alive) or 'no model'} still alive, {in_words(left)} still pinned"
        events.record("released", text, models=alive, pinned=left)
