"""The kinds of quantized tensor that can be offloaded. To add one, derive from `WeightFormat` and list it here.

No file of this folder imports the library whose format it describes, because all of those are optional.
"""

import torch
from torch import nn

from mmgp.offload.weights.formats.base import WeightFormat
from mmgp.offload.weights.formats.bitsandbytes import FourBitFormat, Int8Format
from mmgp.offload.weights.formats.gguf import GgufFormat
from mmgp.offload.weights.formats.quanto import QuantoFormat

_FORMATS = (QuantoFormat(), FourBitFormat(), Int8Format(), GgufFormat(), WeightFormat())


def format_of(tensor: object) -> WeightFormat | None:
    """Returns None for an ordinary tensor, and for a subclass that no format recognises."""
    if tensor is None or type(tensor) in (torch.Tensor, nn.Parameter):
        return None
    return next((each for each in _FORMATS if each.recognises(tensor)), None)
