"""The weight format of diffusers' GGUF models."""

from mmgp.offload.weights.formats.base import WeightFormat, derives_from


class GgufFormat(WeightFormat):
    """The scales lie among the packed bytes, so the weight needs only its class and its attributes."""

    def recognises(self, tensor: object) -> bool:
        return derives_from(tensor, "diffusers", "GGUFParameter")
