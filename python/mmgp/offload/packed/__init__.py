"""Tensors that keep a checkpoint's quantized weights in their packed form, in ordinary modules.

To read another format, derive from `PackedWeight` and list the class here.
"""

from mmgp.offload.packed.base import PackedWeight
from mmgp.offload.packed.bitsandbytes import FourBitWeight, Int8Weight
from mmgp.offload.packed.fp8 import Fp8Weight
from mmgp.offload.packed.gguf import GgufWeight
from mmgp.offload.packed.quanto import QuantoWeight

__all__ = ["KINDS", "PackedWeight"]

# Saved files use these names.
KINDS: dict[str, type[PackedWeight]] = {
    "fp8": Fp8Weight,
    "gguf": GgufWeight,
    "bitsandbytes 4-bit": FourBitWeight,
    "bitsandbytes int8": Int8Weight,
    "quanto": QuantoWeight,
}
