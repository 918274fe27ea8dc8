"""Digests of the results for the float32 samples in PyTorch's operator database."""

import contextlib
import hashlib
import json
import sys
import warnings

import torch
from torch.utils._pytree import tree_leaves

import mmgp


def digest(result):
    hashed = hashlib.sha256()
    for leaf in tree_leaves(result):
        if isinstance(leaf, torch.Tensor):
            dense = leaf.detach().to_dense().resolve_conj().resolve_neg().cpu()
            flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.flatten())
            hashed.update(str(dense.shape).encode() + flat.view(torch.uint8).numpy().tobytes())
        else:
            hashed.update(repr(leaf).encode())
    return hashed.hexdigest()[:12]


def results_of(operator, device):
    torch.manual_seed(0)
    for sample in operator.sample_inputs(device, torch.float32):
        try:
            result = operator(sample.input, *sample.args, **sample.kwargs)
            # An operator may write its inputs.
            inputs = tree_leaves([sample.input, sample.args, sample.kwargs])
            yield digest([result, [each for each in inputs if isinstance(each, torch.Tensor)]])
        except Exception as error:
            yield type(error).__name__


def share_of(device, share, shares):
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    torch.use_deterministic_algorithms(True, warn_only=True)  # This also fills what would be uninitialised.
    return [each for each in op_db if torch.float32 in each.supported_dtypes(device)][share::shares]


def main(allocator, share, shares):
    """Prints the digests of the results on CUDA, as JSON."""
    if allocator != "native":
        mmgp.install(spill=allocator == "paging")
    chosen = share_of("cuda", int(share), int(shares))
    with mmgp.paging.checking() if allocator == "paging" else contextlib.nullcontext():
        results = {each.full_name: list(results_of(each, "cuda")) for each in chosen}
    backend = "paging" if mmgp.allocator.stats()["moved_in"] > 1 << 20 else torch.cuda.get_allocator_backend()
    print(json.dumps({"backend": backend, "results": results}))


if __name__ == "__main__":
    main(*sys.argv[1:])
