"""Public architectures with random weights, run as their users run them. Each returns a checksum of its results."""

import random
from collections.abc import Callable, Iterable
from typing import Any

import torch
from diffusers import AutoencoderKL, AutoencoderKLWan, UNet2DConditionModel, WanTransformer3DModel
from transformers import LlamaConfig, LlamaForCausalLM, ResNetConfig, ResNetForImageClassification


def build(make: Callable[[], Any], dtype: torch.dtype = torch.bfloat16) -> Any:
    torch.manual_seed(0)
    torch.set_default_dtype(dtype)
    try:
        with torch.device("cuda"):
            return make()
    finally:
        torch.set_default_dtype(torch.float32)


def noise(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=dtype)


def tokens(batch: int, length: int) -> torch.Tensor:
    return torch.randint(0, 500, (batch, length), device="cuda")


def llama() -> Any:
    """Llama 3.2 1B."""
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        max_position_embeddings=16384,
    )
    return LlamaForCausalLM(config)


def _sdxl_unet() -> Any:
    return UNet2DConditionModel(
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
    )


def _sdxl_vae() -> Any:
    return AutoencoderKL(
        block_out_channels=(128, 256, 512, 512),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
    )


def _adamw(model: Any) -> Any:
    return torch.optim.AdamW(model.parameters(), lr=1e-5)


def _train(optimizer: Any, batches: Iterable[torch.Tensor], loss_of: Callable[[torch.Tensor], Any]) -> float:
    for batch in batches:
        loss = loss_of(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return float(loss.item())


@torch.inference_mode()
def wan_video() -> float:
    """Wan 2.1 1.3B: denoise, then decode, three clips of different sizes."""
    dit = build(lambda: WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=30)).eval()
    vae = build(lambda: AutoencoderKLWan(base_dim=96)).eval()
    total = 0.0
    for frames, height, width in [(9, 60, 104), (5, 90, 160), (13, 72, 72)]:
        latents, text = noise(1, 16, frames, height, width), noise(1, 512, 4096)
        for step in (900, 500):
            latents = latents - 0.1 * dit(latents, torch.tensor([step], device="cuda"), text).sample
        total += vae.decode(latents).sample.float().mean().item()
    return total


@torch.inference_mode()
def sdxl_images(set_up: Callable[[Any, Any], Callable[[], None]] | None = None) -> float:
    """SDXL's UNet and VAE, over a queue of different resolutions and batch sizes.

    A peer's `set_up` gets the two models, and returns what to call after each image.
    """
    unet, vae = build(_sdxl_unet).eval(), build(_sdxl_vae).eval()
    after_each_image = set_up(unet, vae) if set_up else lambda: None
    total = 0.0
    for batch, height, width in [(1, 128, 128), (2, 104, 152), (1, 168, 96), (1, 192, 192), (3, 96, 96)]:
        latents, text = noise(batch, 4, height, width), noise(2 * batch, 77, 2048)
        for step in (900, 500):
            latents = latents - 0.1 * unet(torch.cat([latents, latents]), step, text).sample[:batch]
        total += vae.decode(latents).sample.float().mean().item()
        after_each_image()
    return total


@torch.inference_mode()
def llama_generate(**changes: str) -> float:
    """Batched generation with a growing key-value cache."""
    model = build(llama).eval()
    options = {"max_new_tokens": 20, "min_new_tokens": 20, "do_sample": False, "pad_token_id": 0, **changes}
    total = 0.0
    for batch, length in [(48, 1024), (16, 4000), (96, 600)]:
        prompts = tokens(batch, length)
        total += model.generate(prompts, attention_mask=torch.ones_like(prompts), **options).sum().item()
    return total


def llama_finetune(optimizer_for: Callable[[Any], Any] = _adamw) -> float:
    """Full fine-tuning with checkpointing, and another sequence length at each step."""
    model, lengths = build(llama).train(), random.Random(1)
    model.gradient_checkpointing_enable()
    batches = (tokens(4, lengths.randint(200, 1500)) for _ in range(14))
    return _train(optimizer_for(model), batches, lambda batch: model(batch, labels=batch, use_cache=False).loss)


def resnet_train() -> float:
    """ResNet-50: multi-scale training under autocast."""
    model = build(lambda: ResNetForImageClassification(ResNetConfig(num_labels=1000)), torch.float32).train()
    scales = random.Random(2)

    def loss_of(images: torch.Tensor) -> Any:
        with torch.autocast("cuda", torch.bfloat16):
            return model(images).logits.float().square().mean()

    sides = [32 * scales.randint(5, 13) for _ in range(10)]
    return _train(_adamw(model), (noise(64, 3, side, side, dtype=torch.float32) for side in sides), loss_of)


_WORKLOADS: tuple[Callable[[], float], ...] = (wan_video, sdxl_images, llama_generate, llama_finetune, resnet_train)
ALL = {each.__name__: each for each in _WORKLOADS}
