"""Microsoft's compiler, whose C++ ABI is PyTorch's on Windows. $CXX may name one that imitates it, such as clang-cl."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from .base import Compiler, Inputs, NoCompilerError, words_of_cxx

_VSWHERE = r"Microsoft Visual Studio\Installer\vswhere.exe"
_TOOLS = "Microsoft.VisualStudio.Component.VC.Tools.x86.x64"
_MISSING = 'No C++ compiler was found. Install Visual Studio\'s Build Tools, with "Desktop development with C++".'


class Msvc(Compiler):
    family = "msvc"

    @staticmethod
    def find() -> "Msvc":
        environment = dict(os.environ) if os.environ.get("VSCMD_ARG_TGT_ARCH") == "x64" else _developer_environment()
        given = os.environ.get("CXX", "")
        words = [given] if os.path.isfile(given) else [word.strip('"') for word in words_of_cxx(posix=False)]
        name, *options = words or ["cl"]
        path = shutil.which(name, path=environment.get("PATH"))
        if path is None:
            raise NoCompilerError(f"CXX names {name}, which was not found." if words else _MISSING)
        return Msvc([path, *options], environment)

    def copts(self, standard: str, inputs: Inputs) -> list[str]:
        return [
            f"/std:{standard}",
            *(f"/D{each}" for each in inputs.defines),
            *(f"/I{each}" for each in inputs.includes),
        ]

    def linkopts(self, target: Path, exports: Path | None) -> list[str]:
        return []  # Only what the headers mark is exported.

    def linkable(self, library: Path, components: Path, scratch: Path) -> str:
        """PyTorch ships its import libraries. vmm_alloc's is made from its headers, whichever compiler built it."""
        if library.stem != "vmm_alloc":
            return str(library.with_suffix(".lib"))
        headers = [components / "vmm_alloc/api" / name for name in ("vmm_alloc.h", "ledger.h", "paging.h")]
        text = "".join(header.read_text(encoding="utf-8") for header in headers)
        names = re.findall(r"^MMGP_API [^(]*?(\w+)\(", text, re.MULTILINE)
        definition, imports = scratch / "vmm_alloc.def", scratch / "vmm_alloc.lib"
        definition.write_text("\n".join([f"LIBRARY {library.name}", "EXPORTS", *names, ""]), encoding="ascii")
        tool = shutil.which("lib", path=(self.environment or {}).get("PATH")) or "lib"
        self.run(tool, "/nologo", "/machine:x64", f"/def:{definition}", f"/out:{imports}")
        return str(imports)

    def compile(self, unit: Path, copts: Sequence[str]) -> Path:
        self.run(*self.command, "/nologo", "/O2", "/MD", *copts, "/c", unit, f"/Fo{unit.with_suffix('.obj')}")
        return unit.with_suffix(".obj")

    def link(self, objects: Sequence[Path], target: Path, linkopts: Sequence[str]) -> None:
        imports = f"/implib:{target.with_suffix('.lib')}"
        self.run(*self.command, "/nologo", "/LD", "/MD", *objects, f"/Fe{target}", "/link", imports, *linkopts)


def _developer_environment() -> dict[str, str]:
    """That of the newest Visual Studio's prompt for x64, or else this process's own."""
    vswhere = Path(os.environ.get("PROGRAMFILES(X86)", r"C:\Program Files (x86)"), _VSWHERE)
    query = ["-latest", "-products", "*", "-requires", _TOOLS, "-property", "installationPath", "-utf8"]
    try:
        root = subprocess.check_output([vswhere, *query], stdin=subprocess.DEVNULL).decode().strip()
        script = Path(root, r"VC\Auxiliary\Build\vcvars64.bat")
        if not root or not script.is_file():
            return dict(os.environ)
        # /u makes `set` write UTF-16, so that no code page garbles a path.
        listing = subprocess.check_output(f'cmd /d /u /s /c ""{script}" >nul && set"', stdin=subprocess.DEVNULL)
    except (OSError, ValueError, subprocess.CalledProcessError):
        return dict(os.environ)
    pairs = (line.partition("=") for line in listing.decode("utf-16-le", errors="replace").splitlines())
    return {name.upper(): value for name, _, value in pairs if name}
