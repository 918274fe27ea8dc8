import gc
import weakref

import pytest
import torch

from fake_gpu import FakeGpu
from isolation import has_gpu
from mmgp import offload
from mmgp.offload import manager
from mmgp.offload.gpu import Gpu
from tensors import pinned_by_mmgp


class Machine:
    """Offloads, and watches every upload and every allocation of VRAM for weights."""

    def __init__(self, gpu):
        self.gpu, self.device = gpu, gpu.device
        self.is_fake = isinstance(gpu, FakeGpu)
        self.managers, self.uploads = [], []
        self._upload, gpu.upload = gpu.upload, self._watch
        self._weight_bytes = self.peak_weight_bytes = 0
        self._empty, gpu.empty = gpu.empty, self._count

    def _count(self, nbytes):
        memory = self._empty(nbytes)
        self._add_weight_bytes(nbytes)
        weakref.finalize(memory.untyped_storage(), self._add_weight_bytes, -nbytes)
        return memory

    def _add_weight_bytes(self, nbytes):
        self._weight_bytes += nbytes
        self.peak_weight_bytes = max(self.peak_weight_bytes, self._weight_bytes)

    def _watch(self, copies, after):
        self.uploads += [len(target) for target, _ in copies]
        return self._upload(copies, after)

    def offload(self, pipe, profile=5, **options):
        self.managers.append(offload.profile(pipe, profile, **{"verboseLevel": 0, **options}))
        return self.managers[-1]

    def uploaded_by(self, function, *arguments):
        """The sizes of the copies that a call starts. Threads start some after it has returned."""
        self.managers[-1]._uploader.finish()
        self.uploads.clear()
        function(*arguments)
        self.managers[-1]._uploader.finish()
        return list(self.uploads)

    def allocated(self):
        if self.is_fake:
            return self.gpu.allocated
        torch.cuda.synchronize()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated()

    def pinned(self):
        return self.gpu.pinned if self.is_fake else sum(each.nbytes for each in pinned_by_mmgp().values())

    def shrink_to(self, nbytes):
        before = self.allocated()
        self.gpu.memory = lambda: (nbytes + before - self.allocated(), nbytes)


@pytest.fixture(params=["fake", pytest.param("gpu", marks=pytest.mark.gpu)])
def machine(request, monkeypatch):
    if request.param == "gpu":
        if not has_gpu():
            pytest.skip("there is no NVIDIA GPU")
        gc.collect()
    made = Machine(FakeGpu() if request.param == "fake" else Gpu())
    monkeypatch.setattr(manager, "Gpu", lambda: made.gpu)
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # The models are tiny, and other tests run beside these.
    torch.set_float32_matmul_precision("highest")  # Quantizing with torchao lowers it for the whole process.
    yield made
    torch.set_num_threads(threads)
    for each in made.managers:
        each.release()
