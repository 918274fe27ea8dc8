"""What the installed PyTorch is, and how to compile against it."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mmgp.errors import UnavailableError
from mmgp.native import compiler

_OFFICIAL = re.compile(r"\d+\.\d+\.\d+(\+cpu|\+cu\d+)?")


@dataclass(frozen=True)
class Torch:
    version: str
    cuda: str | None
    rocm: bool
    cxx11_abi: bool
    root: Path
    commit: str = ""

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
            cxx11_abi=sys.platform == "win32" or getattr(torch._C, "_GLIBCXX_USE_CXX11_ABI", True),
            root=Path(torch.__file__).parent,
            commit=str(torch.version.git_version),
        )

    @property
    def release(self) -> tuple[int, int]:
        match = re.match(r"(\d+)\.(\d+)", self.version)
        return (int(match[1]), int(match[2])) if match else (0, 0)

    @property
    def variant(self) -> str:
        """The cache's name for the libraries that are compiled against exactly this PyTorch."""
        return f"torch{self.version}-{self.commit[:8]}-cuda{self.cuda}-abi{int(self.cxx11_abi)}"

    @property
    def abi(self) -> str | None:
        """The folder of the prebuilt libraries that suit this PyTorch, or None for a nightly or a vendor's build."""
        if not _OFFICIAL.fullmatch(self.version):
            return None
        return "torch{}.{}".format(*self.release) + ("" if self.cxx11_abi else "-old-abi")

    def require_cuda(self) -> None:
        if not self.cuda:
            raise UnavailableError(f"PyTorch {self.version} was built without CUDA. Install a CUDA build of it.")

    def cuda_includes(self) -> list[Path]:
        """Finds the CUDA runtime's headers, which c10 needs. On Linux, the wheels that come with torch have them."""
        major = (self.cuda or "").split(".")[0]
        in_wheels = (f"nvidia/cu{major}", "nvidia/cuda_runtime", "nvidia/cuda_nvcc", "triton/backends/nvidia")
        roots = [Path(site, part) for site in (str(self.root.parent), *filter(None, sys.path)) for part in in_wheels]
        roots += [Path(home) for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
        found, has_suffix = [], major in ("11", "12")
        for header, package in (
            ("cuda_runtime_api.h", f"nvidia-cuda-runtime-cu{major}" if has_suffix else "nvidia-cuda-runtime"),
            ("crt/host_defines.h", f"nvidia-cuda-nvcc-cu{major}" if has_suffix else "nvidia-cuda-crt"),
        ):
            folder = next((root / "include" for root in roots if (root / "include" / header).is_file()), None)
            if folder is None:
                raise UnavailableError(
                    f"The CUDA header {header} was not found. Install {package} with pip, or set CUDA_HOME."
                )
            found.append(folder)
        return found

    def inputs(self, links: Sequence[str], core: Path | None = None) -> compiler.Inputs:
        """Returns the compiler's inputs for a library with these `links` in spec.bzl. `core` is vmm_alloc's path."""
        return compiler.Inputs(
            includes=[self.root / "include", *(self.cuda_includes() if "c10_cuda" in links else [])],
            defines=[f"_GLIBCXX_USE_CXX11_ABI={int(self.cxx11_abi)}"],
            links=[
                core if core and name == "vmm_alloc" else self.root / "lib" / compiler.file_name(name) for name in links
            ],
        )
