"""The library that lets the plug-in raise torch.OutOfMemoryError. Each torch release needs its own build."""

import ctypes

from mmgp.errors import UnavailableError
from mmgp.native.libraries import REBUILD, Wanted
from mmgp.native.pytorch import Torch

ABI = 2


def load_oom_error(torch: Torch) -> ctypes.CDLL:
    library = Wanted("oom_error", torch).load()
    if library.mmgp_oom_error_abi() != ABI or divmod(library.mmgp_oom_error_torch(), 100) != torch.release:
        raise UnavailableError(f"{library._name} was built for another PyTorch or mmgp. {REBUILD}")
    return library
