"""Jobs beyond the five workloads, for paging: models larger than the card, and the peers that need changed code."""

import contextlib
import functools
import random
import statistics
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from diffusers import DiffusionPipeline, FluxTransformer2DModel
from transformers import LlamaConfig, LlamaForCausalLM, ViTConfig, ViTForImageClassification

from benchmarks import offload, workloads
from benchmarks.harness import gpu_seconds

_STEPS = 6
_STEPS_TO_LEARN = 2


def _llama(hidden: int, intermediate: int, layers: int, dtype: torch.dtype = torch.bfloat16) -> Any:
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": layers}
    config = LlamaConfig(vocab_size=32000, num_attention_heads=hidden // 128, **sizes)
    return workloads.build(lambda: LlamaForCausalLM(config), dtype)


def _median_step(step: Callable[[], object]) -> float:
    return statistics.median([gpu_seconds(step) for _ in range(_STEPS_TO_LEARN + _STEPS)][_STEPS_TO_LEARN:])


def lora_step() -> tuple[float, float]:
    """A LoRA on a Llama of 3.7 GiB, at 1,024 tokens a step, with checkpointing. Returns a step's time, and the loss."""
    from peft import LoraConfig, get_peft_model

    base = _llama(3072, 8192, 16)
    base.gradient_checkpointing_enable()
    model = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-4)
    losses = []

    def step() -> None:
        batch = workloads.tokens(1, 1024)
        losses.append(model(batch, labels=batch, use_cache=False).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()

    return _median_step(step), losses[-1].item()


def video_step() -> tuple[float, float]:
    """The offload benchmark's model of 8.3 GiB, which `offload.prepare` has left on the CPU, at 20,280 tokens."""
    result = offload.steps(offload._prepared["model"].to("cuda"), 20280, _STEPS_TO_LEARN, 3)
    offload._prepared.clear()
    return statistics.median(result["seconds"]), int(result["digest"][:12], 16)


def trainer_step() -> tuple[float, float]:
    """Full fine-tuning of a float32 Llama of 0.9 billion parameters, under transformers' Trainer with its defaults."""
    from transformers import Trainer, TrainingArguments

    model = _llama(2048, 5632, 16, torch.float32)
    texts = [torch.randint(500, (2048,)) for _ in range(16)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, per_device_train_batch_size=4, num_train_epochs=1, bf16=True, save_strategy="no", disable_tqdm=True
        )
        trainer = Trainer(model, arguments, train_dataset=[{"input_ids": text, "labels": text} for text in texts])
        with contextlib.redirect_stdout(None):
            result = trainer.train()
    return result.metrics["train_runtime"] / result.global_step, result.training_loss


@torch.inference_mode()
def flux_images() -> float:
    """A Flux transformer of 5 GiB, at three resolutions."""
    model = workloads.build(lambda: FluxTransformer2DModel(num_layers=4, num_single_layers=8)).eval()
    total = 0.0
    for side in (64, 96, 48):
        latents, text, pooled = (
            workloads.noise(2, side * side, 64),
            workloads.noise(2, 512, 4096),
            workloads.noise(2, 768),
        )
        places = {"img_ids": workloads.noise(side * side, 3), "txt_ids": workloads.noise(512, 3)}
        for step in (0.9, 0.6, 0.3):
            latents = (
                latents - 0.1 * model(latents, text, pooled, torch.full((2,), step, device="cuda"), **places).sample
            )
        total += latents.float().mean().item()
    return total


def vit_train() -> float:
    """ViT-L under autocast, with a fused optimizer, two batches to a step, and batches of varying size."""
    config = ViTConfig(hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096)
    model, sizes = workloads.build(lambda: ViTForImageClassification(config), torch.float32).train(), random.Random(3)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    for batch in range(12):
        with torch.autocast("cuda", torch.bfloat16):
            images = workloads.noise(sizes.randint(48, 96), 3, 224, 224, dtype=torch.float32)
            loss = model(images).logits.float().square().mean()
        loss.backward()
        if batch % 2 == 1:
            optimizer.step()
            optimizer.zero_grad()
    return float(loss.item())


def _save_on_cpu() -> float:
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        return workloads.resnet_train()


def _offloaded_optimizer() -> float:
    from torchao.optim import CPUOffloadOptimizer

    def make(model: Any) -> Any:
        return CPUOffloadOptimizer(model.parameters(), torch.optim.AdamW, offload_gradients=True, lr=1e-5, fused=True)

    return workloads.llama_finetune(make)


@contextlib.contextmanager
def _one_rank() -> Iterator[None]:
    distributed: Any = torch.distributed
    distributed.init_process_group("cuda:nccl,cpu:gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def _fsdp_offload() -> float:
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    def make(model: Any) -> Any:
        for module in [*model.model.layers, model]:
            fully_shard(module, offload_policy=CPUOffloadPolicy())
        return torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    with _one_rank():
        return workloads.llama_finetune(make)


class _Pair(DiffusionPipeline):  # type: ignore[misc]
    model_cpu_offload_seq = "unet->vae"

    def __init__(self, unet: Any, vae: Any) -> None:
        self.register_modules(unet=unet, vae=vae)


def _model_offload() -> float:
    def set_up(unet: Any, vae: Any) -> Callable[[], None]:
        pipeline = _Pair(unet, vae)
        pipeline.enable_model_cpu_offload()
        after_each_image: Callable[[], None] = pipeline.maybe_free_model_hooks
        return after_each_image

    return workloads.sdxl_images(set_up)


# The policy was not tuned on these.
UNTUNED: dict[str, Callable[[], float]] = {each.__name__: each for each in (flux_images, vit_train)}
# Each peer's workload, and that workload as it has to be changed.
PEERS: dict[str, tuple[str, Callable[[], float]]] = {
    "save_on_cpu": ("resnet_train", _save_on_cpu),
    "torchao's CPUOffloadOptimizer": ("llama_finetune", _offloaded_optimizer),
    "FSDP2's CPU offload": ("llama_finetune", _fsdp_offload),
    "transformers' offloaded cache": (
        "llama_generate",
        functools.partial(workloads.llama_generate, cache_implementation="offloaded"),
    ),
    "diffusers' model offload": ("sdxl_images", _model_offload),
}
