"""The keys that trainers give an adapter's tensors."""

import re

_KINDS = r"lora_A|lora_B|lora[._]down|lora[._]up|alpha|diff_b|diff"
KEY = re.compile(rf"(?P<path>.+?)\.(?P<kind>{_KINDS})(\.[^.]+)??(?P<bias>\.bias)?(\.weight)?")
# One file may hold adapters for a pipeline's text encoders beside the one for its main model.
ENCODER = re.compile(r"text_encoder(_\d)?\.|lora_te\d?_")
_PREFIX = re.compile(
    rf"{ENCODER.pattern}|base_model\.model\.|(model\.)?diffusion_model\.|transformer\.|unet\.|lora_unet_|lora_transformer_|lycoris_"
    r"|text_model[._]"  # transformers 5 has dropped this level from CLIP.
)


def without_prefix(path: str) -> str:
    """Takes off one of the usual prefixes, if the path has one."""
    return path[found.end() :] if (found := _PREFIX.match(path)) else path
