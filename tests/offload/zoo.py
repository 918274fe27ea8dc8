"""Small models to offload."""

import copy

import torch
from torch import nn

LEAST = 1e-6  # A budget, in MB.
WIDTH = 128
LAYER = WIDTH * WIDTH * 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.second(self.first(self.norm(x)).tanh())


class Tower(nn.Module):
    def __init__(self, blocks=8):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))

    def forward(self, x, order=None):
        for index in range(len(self.blocks)) if order is None else order:
            x = self.blocks[index](x)
        return x


def resident(model, machine):
    return copy.deepcopy(model).to(machine.device)


def noise(machine, *shape):
    return torch.randn(*shape or (2, 5, WIDTH)).to(machine.device)


def llama(**settings):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 4, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(**{"vocab_size": 300, "tie_word_embeddings": True, **sizes, **settings})).eval()


def wan_transformer(**settings):
    from diffusers import WanTransformer3DModel

    sizes = {"num_attention_heads": 2, "attention_head_dim": 24, "text_dim": 32, "ffn_dim": 128, "num_layers": 4}
    return WanTransformer3DModel(**sizes | settings, rope_max_seq_len=32).eval()


def wan_pipeline():
    """With two transformers, as Wan 2.2 has."""
    from diffusers import AutoencoderKLWan, FlowMatchEulerDiscreteScheduler, WanPipeline
    from transformers import ByT5Tokenizer, UMT5Config, UMT5EncoderModel

    text = UMT5Config(vocab_size=384, d_model=32, d_kv=8, d_ff=64, num_layers=3, num_heads=4)
    pipe = WanPipeline(
        tokenizer=ByT5Tokenizer(),
        text_encoder=UMT5EncoderModel(text).eval(),
        vae=AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1).eval(),
        scheduler=FlowMatchEulerDiscreteScheduler(),
        transformer=wan_transformer(),
        transformer_2=wan_transformer(),
        boundary_ratio=0.5,
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def film(pipe, **options):
    sizes = {"height": 16, "width": 16, "num_frames": 5, "num_inference_steps": 3, "max_sequence_length": 16}
    return pipe("a cat", generator=torch.Generator().manual_seed(1), output_type="pt", **sizes, **options).frames


def wan_inputs(machine, dtype=torch.float32):
    chance = torch.Generator().manual_seed(4)
    latents, text = torch.randn(1, 16, 2, 4, 4, generator=chance), torch.randn(1, 6, 32, generator=chance)
    return latents.to(machine.device, dtype), torch.tensor([500]).to(machine.device), text.to(machine.device, dtype)


def prompt(machine):
    return torch.randint(300, (2, 7), generator=torch.Generator().manual_seed(2)).to(machine.device)


def continuation(model, machine):
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(prompt(machine), pad_token_id=0, **options).logits)


def same_state(model, expected):
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
