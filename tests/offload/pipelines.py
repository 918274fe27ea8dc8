"""Small pipelines of SD, SDXL, Flux and Wan, for each task."""

import diffusers
import torch
from transformers import (
    ByT5Tokenizer,
    CLIPTextConfig,
    CLIPTextModel,
    CLIPTextModelWithProjection,
    T5Config,
    T5EncoderModel,
)

from zoo import wan_pipeline, wan_transformer

TASKS = ("text", "image", "inpainting")
_SUFFIXES = dict(zip(TASKS, ("Pipeline", "Img2ImgPipeline", "InpaintPipeline"), strict=True))


def _tokenizer():
    return ByT5Tokenizer(model_max_length=16)


def _clip(kind=CLIPTextModel):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    return kind(CLIPTextConfig(vocab_size=384, projection_dim=32, bos_token_id=0, eos_token_id=1, **sizes)).eval()


def vae(**settings):
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return diffusers.AutoencoderKL(block_out_channels=(8, 16), norm_num_groups=4, **blocks, **settings).eval()


def unet(**settings):
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        **{"cross_attention_dim": 32, **settings},
    ).eval()


def flux_transformer(**settings):
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32, "axes_dims_rope": (4, 4, 8)}
    counts = {"in_channels": 16, "num_layers": 2, "num_single_layers": 2, "pooled_projection_dim": 32}
    return diffusers.FluxTransformer2DModel(**sizes | counts | settings).eval()


def _sd(task):
    return getattr(diffusers, f"StableDiffusion{_SUFFIXES[task]}")(
        vae=vae(),
        text_encoder=_clip(),
        tokenizer=_tokenizer(),
        unet=unet(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def _sdxl(task):
    times = {"addition_embed_type": "text_time", "addition_time_embed_dim": 8}
    return getattr(diffusers, f"StableDiffusionXL{_SUFFIXES[task]}")(
        vae=vae(force_upcast=True),
        text_encoder=_clip(),
        text_encoder_2=_clip(CLIPTextModelWithProjection),
        tokenizer=_tokenizer(),
        tokenizer_2=_tokenizer(),
        unet=unet(cross_attention_dim=64, projection_class_embeddings_input_dim=80, **times),
        scheduler=diffusers.EulerDiscreteScheduler(),
        add_watermarker=False,
    )


def _flux(task):
    return getattr(diffusers, f"Flux{_SUFFIXES[task]}")(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae(shift_factor=0.1),
        text_encoder=_clip(),
        tokenizer=_tokenizer(),
        text_encoder_2=T5EncoderModel(T5Config(vocab_size=384, d_model=32, d_kv=8, d_ff=64, num_layers=2)).eval(),
        tokenizer_2=_tokenizer(),
        transformer=flux_transformer(),
    )


def _wan(task):
    parts = {name: each for name, each in wan_pipeline().components.items() if name != "transformer_2"}
    if task == "text":
        return diffusers.WanPipeline(**parts)
    if task == "image":
        return diffusers.WanImageToVideoPipeline(**parts | {"transformer": wan_transformer(in_channels=36)})
    sizes = {"num_attention_heads": 2, "attention_head_dim": 24, "text_dim": 32, "ffn_dim": 64, "num_layers": 3}
    vace = diffusers.WanVACETransformer3DModel(**sizes, vace_layers=[0, 2], rope_max_seq_len=32).eval()
    return diffusers.WanVACEPipeline(**parts | {"transformer": vace})


FAMILIES = {"SD": _sd, "SDXL": _sdxl, "Flux": _flux, "Wan": _wan}


def build(family, task, dtype=torch.float32):
    pipe = FAMILIES[family](task).to(dtype=dtype)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def draw(pipe, family, task):
    from PIL import Image

    picture = Image.radial_gradient("L").resize((16, 16))
    image, mask = picture.convert("RGB"), picture.point(lambda value: 255 * (value > 128))
    options = {"generator": torch.Generator().manual_seed(1), "output_type": "pt", "num_inference_steps": 3}
    if family in ("Flux", "Wan"):
        options |= {"height": 16, "width": 16, "max_sequence_length": 16}
    if family == "Wan":
        given = {"text": {}, "image": {"image": image}, "inpainting": {"video": [image] * 5, "mask": [mask] * 5}}
        return pipe(prompt="a cat", num_frames=5, **given[task], **options).frames
    start = {"image": image, "strength": 0.7}
    given = {"text": {}, "image": start, "inpainting": start | {"mask_image": mask}}
    return pipe("a cat", **given[task], **options).images
