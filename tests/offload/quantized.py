"""A small Wan transformer in each quantized form, made by that form's own library."""

from unittest import mock

import gguf
import numpy as np
import torch
from diffusers import BitsAndBytesConfig, GGUFQuantizationConfig, WanTransformer3DModel
from diffusers.quantizers.bitsandbytes import BnB4BitDiffusersQuantizer, BnB8BitDiffusersQuantizer
from safetensors.torch import save_file
from torch import nn

import mmgp
from zoo import wan_transformer

DTYPE = torch.bfloat16


def original():
    model = wan_transformer(attention_head_dim=64, ffn_dim=256)
    for each in model.parameters():  # The rotary tables keep their precision, as they do in a loaded model.
        each.data = each.data.to(DTYPE)
    return model


def is_large(name, tensor):
    return name.startswith("blocks.") and tensor.dim() == 2


def write_gguf(state, path, kind="Q4_0", architecture="wan", packs=is_large):
    writer, kind = gguf.GGUFWriter(path, architecture), gguf.GGMLQuantizationType[kind]
    for name, tensor in state.items():
        values = tensor.float().numpy()
        if packs(name, tensor):
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return path


def scaled_fp8(state, scale_name="scale_weight", dimensions=None):
    """Returns a checkpoint's entries, and the weights that they stand for."""
    entries, meant = dict(state), dict(state)
    for name, tensor in state.items():
        if is_large(name, tensor):
            scale = tensor.float().abs().amax(dimensions or (), keepdim=bool(dimensions)) / 448
            entries[name] = (tensor.float() / scale).to(torch.float8_e4m3fn)
            entries[name.removesuffix("weight") + scale_name] = scale
            meant[name] = (entries[name].float() * scale).to(tensor.dtype)
    return entries, meant


def _gguf(folder, device):
    (model := original()).save_config(folder)
    path, settings = write_gguf(model.state_dict(), folder / "wan.gguf"), GGUFQuantizationConfig(compute_dtype=DTYPE)
    return WanTransformer3DModel.from_single_file(
        str(path), config=str(folder), quantization_config=settings, torch_dtype=DTYPE
    )


def _bitsandbytes(**settings):
    def make(folder, device):
        original().save_pretrained(folder)
        options = {"quantization_config": BitsAndBytesConfig(**settings), "torch_dtype": DTYPE}
        kind = BnB4BitDiffusersQuantizer if "load_in_4bit" in settings else BnB8BitDiffusersQuantizer
        # diffusers insists on a GPU, though bitsandbytes has kernels for the CPU.
        with mock.patch.object(kind, "validate_environment"):
            model = WanTransformer3DModel.from_pretrained(folder, device_map={"": device}, **options)
        for module in model.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):  # The CPU stands in for a GPU, which repacks nothing.
                module.support_avx512bf16_for_cpu = False
        return model

    return make


def _torchao(name, **settings):
    def make(folder, device):
        from torchao import quantization

        model = original().to(device)
        quantization.quantize_(model.blocks, getattr(quantization, name)(**settings))
        return model

    return make


def _torchao_int4(folder, device):
    from torchao.quantization import PerGroup

    if device.type == "cpu":
        return _torchao("IntxWeightOnlyConfig", weight_dtype=torch.int4, granularity=PerGroup(32))(folder, device)
    return _torchao("Int4WeightOnlyConfig", group_size=32, int4_packing_format="tile_packed_to_4d")(folder, device)


def _quanto(name):
    def make(folder, device):
        from optimum import quanto

        model = original()
        quanto.quantize(model.blocks, weights=name)
        quanto.freeze(model)
        return model

    return make


def _fp8(is_scaled):
    def make(folder, device):
        state = (model := original()).state_dict()
        plain = {name: each.to(torch.float8_e4m3fn) if is_large(name, each) else each for name, each in state.items()}
        save_file(scaled_fp8(state)[0] if is_scaled else plain, folder / "fp8.safetensors")
        mmgp.offload.load_model_data(model, folder / "fp8.safetensors", default_dtype=DTYPE)
        return model

    return make


_NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": DTYPE}
FORMS = {
    "GGUF": _gguf,
    "NF4": _bitsandbytes(**_NF4),
    "NF4 with quantized scales": _bitsandbytes(**_NF4, bnb_4bit_use_double_quant=True),
    "bitsandbytes int8": _bitsandbytes(load_in_8bit=True),
    "torchao int8": _torchao("Int8WeightOnlyConfig", version=2),
    "torchao fp8": _torchao("Float8WeightOnlyConfig"),
    "torchao int4": _torchao_int4,
    "quanto int8": _quanto("qint8"),
    "quanto int4": _quanto("qint4"),
    "scaled fp8": _fp8(True),
    "plain fp8": _fp8(False),
}


def build(form, folder, device):
    """Returns the same model each time. It is on the CPU, unless its library quantizes on the GPU."""
    torch.manual_seed(0)
    folder.mkdir(exist_ok=True)
    return FORMS[form](folder, device).eval()


def on(model, device):
    for layer in model.modules():
        if type(layer).__name__ == "Linear8bitLt":  # Only the layer's own `to` moves its state.
            layer.to(device)
    return nn.Module.to(model, device)  # diffusers' own `to` refuses to move some forms.
