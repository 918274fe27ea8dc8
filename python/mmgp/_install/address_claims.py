"""Judges what Python code does with a tensor's address, by the module that asks for it."""

import sys
from types import FrameType
from typing import Any

from mmgp.native.pager import CLAIM_OF_THE_MODULE
from mmgp.native.paging_abi import Claim

# These pass an address to a kernel at once, on the current stream. Their custom operators do the same.
LAUNCHERS = ("triton", "bitsandbytes", "torchao", "flash_attn", "flash_attn_3", "xformers", "quanto", "torchvision")
_COMPARERS = ("torch", "transformers", "diffusers", "accelerate", "peft", "safetensors", "huggingface_hub")

# A module takes the claim of the longest name that it is, or lies under.
_CLAIMS = {
    **dict.fromkeys(LAUNCHERS, Claim.BRIEF),
    **dict.fromkeys(_COMPARERS, Claim.COMPARES),
    **dict.fromkeys(("torch._inductor", "torch._native", "torch.cuda._utils", "torch.sparse"), Claim.BRIEF),
    **dict.fromkeys(("torch.distributed", "torch._dynamo", "transformers.integrations.moe"), Claim.GLANCES),
    **dict.fromkeys(("mmgp.mapped", "mmgp.offload.loading", "mmgp.offload.weights.swap"), Claim.COMPARES),
    "mmgp.pinned": Claim.GLANCES,
    # These keep addresses, for CUDA graphs, for other processes, or as keys of a cache.
    **dict.fromkeys(
        (
            *("torch.cuda.graphs", "torch._inductor.cudagraph_trees", "torch._inductor.cudagraph_utils"),
            *("torch.autograd.graph", "torch.nn.modules.rnn", "torch.multiprocessing"),
            *("torch.distributed._symmetric_memory", "accelerate.big_modeling", "diffusers.hooks"),
            "torch._native.ops.foreach_mm",
        ),
        Claim.FOR_GOOD,
    ),
}
_KEEPING_FUNCTIONS = ("__cuda_array_interface__", "cudagraphify_impl")
# These only ask whether the address is 0.
_GLANCING_FUNCTIONS = ("load_tensor", "persistent_load", "__deepcopy__", "_reduce_ex_internal")
_FORWARDING_FUNCTIONS = ("data_ptr", "_data_ptr", "const_data_ptr", "__torch_function__", "handle_torch_function")
_TRITONS_BINDER = "dynamic_func"  # Triton generates this function for each kernel, in no module.
# A kernel's launch takes many addresses, so the pager remembers the answer for these.
_REMEMBERED = ("triton.", "torch._inductor.runtime.", "torch._inductor.utils", "bitsandbytes.functional")


class AddressClaims:
    def __init__(self) -> None:
        self._claims = dict(_CLAIMS)
        self._remembered: list[dict[str, Any]] = []

    def vouch_for(self, package: str) -> None:
        self._claims[package] = Claim.BRIEF

    def of_caller(self, is_native: int) -> int:
        """The pager calls this in the middle of the call that takes the address."""
        frame: FrameType | None = sys._getframe().f_back
        innermost = frame.f_globals if frame else {}
        if frame and frame.f_code.co_name == _TRITONS_BINDER and "__name__" not in innermost:
            frame = frame.f_back
        asker = frame
        while frame and frame.f_back and frame.f_code.co_name in _FORWARDING_FUNCTIONS:
            frame = frame.f_back
        if frame is None or frame.f_code.co_name in _KEEPING_FUNCTIONS:
            return Claim.FOR_GOOD
        module = str(frame.f_globals.get("__name__"))
        claim = self._of_module(module)
        if claim is Claim.COMPARES and frame.f_code.co_name in _GLANCING_FUNCTIONS:
            claim = Claim.GLANCES
        if claim is Claim.BRIEF and frame is asker and module.startswith(_REMEMBERED):
            self._remembered.append(innermost)
            return claim | CLAIM_OF_THE_MODULE
        # Whatever native code these modules call is not known to be as harmless as they are.
        return Claim.FOR_GOOD if is_native and claim is not Claim.BRIEF else claim

    def _of_module(self, name: str) -> Claim:
        while name and name not in self._claims:
            name = name.rpartition(".")[0]
        return self._claims.get(name, Claim.FOR_GOOD)
