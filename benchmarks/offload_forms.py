"""The offload benchmark's model in the quantized forms that people download, streamed by mmgp and by its peers."""

import statistics
from collections.abc import Callable
from typing import Any

import torch
from diffusers import DiffusionPipeline
from torch import nn

from benchmarks import offload
from benchmarks.harness import Bench, give_all_back, print_table
from mmgp.offload.packed.fp8 import Fp8Weight
from mmgp.offload.weights.discovery import bytes_in
from mmgp.sizes import GIB

_Q4_K_WEIGHTS, _Q4_K_BYTES = 256, 144


def _gguf(layer: nn.Linear) -> nn.Module:
    """The blocks are random, as the weights are. Each starts with two scales in float16."""
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter
    from gguf import GGMLQuantizationType

    shape = (layer.weight.numel() // _Q4_K_WEIGHTS, _Q4_K_BYTES)
    blocks = torch.randint(256, shape, dtype=torch.uint8, device=layer.weight.device)
    blocks.view(torch.float16)[:, :2] = torch.tensor([5e-5, 3.75e-4])
    new: nn.Module = GGUFLinear(layer.in_features, layer.out_features, compute_dtype=torch.bfloat16, device="meta")
    new.weight = GGUFParameter(blocks.view(layer.out_features, -1).cpu(), quant_type=GGMLQuantizationType.Q4_K)
    new.bias = layer.bias
    return new


def _nf4(layer: nn.Linear) -> nn.Module:
    from bitsandbytes.nn import Linear4bit, Params4bit

    new: Any = Linear4bit(
        layer.in_features, layer.out_features, compute_dtype=torch.bfloat16, quant_type="nf4", device="meta"
    )
    new.weight = Params4bit(layer.weight.data, quant_type="nf4", module=new).to(layer.weight.device)
    new.bias = layer.bias
    on_cpu: nn.Module = new.cpu()
    return on_cpu


def _scaled_fp8(layer: nn.Linear) -> nn.Module:
    weight = layer.weight.detach().float()
    scale = weight.abs().max().reshape(1, 1) / torch.finfo(torch.float8_e4m3fn).max
    parts = {"packed": (weight / scale).to(torch.float8_e4m3fn).cpu(), "scale": scale.cpu()}
    layer.weight = nn.Parameter(Fp8Weight(parts, weight.shape, torch.bfloat16), False)
    return layer


FORMS: dict[str, Callable[[nn.Linear], nn.Module]] = {"GGUF Q4_K": _gguf, "NF4": _nf4, "scaled fp8": _scaled_fp8}


class _Alone(DiffusionPipeline):  # type: ignore[misc]
    model_cpu_offload_seq = "transformer"

    def __init__(self, transformer: Any) -> None:
        self.register_modules(transformer=transformer)


def _model_offload(model: Any) -> None:
    """The model stays on the GPU from step to step, so this saves no VRAM while it runs."""
    _Alone(model).enable_model_cpu_offload()


_SHARED = ("resident", "diffusers, leaf level", "diffusers, block level", "accelerate", "mmgp, least budget")
METHODS = {name: offload.METHODS[name] for name in _SHARED} | {"diffusers, model offload": ("default", _model_offload)}


def quantize(model: Any, form: str) -> Any:
    for parent in list(model.blocks.modules()):
        for name, layer in parent.named_children():
            if type(layer) is nn.Linear:
                setattr(parent, name, FORMS[form](layer))
    return model.cpu()


def measure(form: str, method: str, rounds: int) -> dict[str, Any]:
    model = quantize(offload.build(), form)
    result: dict[str, Any] = {"weights": bytes_in(model)}
    if form == "NF4" and method.endswith(
        "level"
    ):  # Group offloading needs the scales on the GPU, where loading puts them.
        model.cuda()
    try:
        METHODS[method][1](model)
        for tokens in offload.FRAMES:
            give_all_back()
            result[str(tokens)] = offload.steps(model, tokens, offload.WARM_UPS.get(method, 1), rounds)
    except (RuntimeError, TypeError, ValueError, KeyError, AttributeError) as error:  # Not every peer runs every form.
        result["error"] = f"{type(error).__name__}: {error}"[:120]
    return result


def compare(bench: Bench) -> dict[str, Any]:
    rate = 0.0
    results: dict[str, dict[str, Any]] = {form: {} for form in FORMS}
    for form, runs in results.items():
        for method, (allocator, _) in METHODS.items():
            runs[method] = bench.run(allocator, measure, form, method, bench.rounds)
            bench.run(allocator, offload.clean_up)
            rate = max(rate, bench.run("default", offload.copy_rate))  # A shared host's rate varies.
        _report(form, runs, rate)
    return {"bytes a second": rate, **results}


def _report(form: str, runs: dict[str, Any], rate: float) -> None:
    resident, sizes = runs["resident"], [str(tokens) for tokens in offload.FRAMES]

    def cell(run: dict[str, Any], size: str) -> str:
        if "error" in run or "error" in resident:
            return f"fails: {run.get('error', 'no limit is known')}" if size == sizes[0] else ""
        seconds = statistics.median(run[size]["seconds"])
        limit = max(statistics.median(resident[size]["seconds"]), resident["weights"] / rate)
        note = "" if run[size]["digest"] == resident[size]["digest"] else ", DIFFERS"
        return f"{seconds * 1e3:.0f} ({seconds / limit:.2f}), {run[size]['reserved'] / GIB:.2f}{note}"

    print_table(
        f"{form}, of {resident['weights'] / GIB:.1f} GiB: milliseconds a step (over the limit), and peak GiB reserved",
        ["tokens", *sizes],
        [[method, *(cell(run, size) for size in sizes)] for method, run in runs.items()],
    )
