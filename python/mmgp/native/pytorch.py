"""What the installed PyTorch is, and how to compile against it."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from mmgp.errors import UnavailableError
from mmgp.native import cache


@dataclass(frozen=True)
class Torch:
    version: str
    cuda: str | None
    rocm: bool
    cxx11_abi: bool
    root: Path

    @staticmethod
    def installed() -> "Torch":
        try:
            import torch
        except ImportError as error:
            raise UnavailableError(f"PyTorch could not be imported ({error}). Install it.") from None
        return Torch(
            version=str(torch.__version__),
            cuda=torch.version.cuda,
            rocm=bool(torch.version.hip),
            cxx11_abi=torch._C._GLIBCXX_USE_CXX11_ABI,
            root=Path(torch.__file__).parent,
        )

    @property
    def release(self) -> tuple[int, int]:
        match = re.match(r"(\d+)\.(\d+)", self.version)
        return (int(match[1]), int(match[2])) if match else (0, 0)

    @property
    def variant(self) -> str:
        """Names the builds that suit it."""
        return f"torch{self.version}-cuda{self.cuda}-abi{int(self.cxx11_abi)}"

    def require_cuda(self) -> None:
        if not self.cuda:
            raise UnavailableError(f"PyTorch {self.version} was built without CUDA. Install a CUDA build of it.")

    def cuda_includes(self) -> list[Path]:
        """The CUDA runtime's headers, which c10's include. The wheels that come with torch have them."""
        major = (self.cuda or "").split(".")[0]
        in_wheels = (f"nvidia/cu{major}", "nvidia/cuda_runtime", "nvidia/cuda_nvcc", "triton/backends/nvidia")
        roots = [Path(site, part) for site in (str(self.root.parent), *filter(None, sys.path)) for part in in_wheels]
        roots += [Path(home) for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
        found = []
        for header, package in (
            ("cuda_runtime_api.h", "nvidia-cuda-runtime"),
            ("crt/host_defines.h", "nvidia-cuda-crt"),
        ):
            folder = next((root / "include" for root in roots if (root / "include" / header).is_file()), None)
            if folder is None:
                raise UnavailableError(
                    f"The CUDA header {header} was not found. Install {package} for CUDA {major}, or set CUDA_HOME."
                )
            found.append(folder)
        return found

    def c10_copts(self) -> list[str]:
        return [f"-D_GLIBCXX_USE_CXX11_ABI={int(self.cxx11_abi)}", f"-isystem{self.root / 'include'}"]

    def build_with_c10(self, name: str, force: bool = False) -> Path:
        """A library that needs nothing of CUDA's."""
        path = cache.path_of(name, self.variant)
        if force or not path.is_file():
            cache.build(name, path, self.c10_copts(), [f"-L{self.root / 'lib'}", "-lc10"], force)
        return path

    def copts(self) -> list[str]:
        return [*self.c10_copts(), *(f"-isystem{folder}" for folder in self.cuda_includes())]
