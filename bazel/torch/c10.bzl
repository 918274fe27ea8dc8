"""A repository for each wheel in lock.bzl, fetched when first needed, and @torch, which picks the platform's."""

load("//components:spec.bzl", "TORCH_RELEASES")
load(":lock.bzl", "CUDA_HEADERS", "WHEELS")

_C10_BUILD = """
LIBRARIES = [name for name in ["c10", "c10_cuda", "torch_cpu"] if glob(["torch/lib/*%s.*" % name], allow_empty = True)]

[cc_import(name = "lib" + name, {library}) for name in LIBRARIES]

cc_library(
    name = "c10",
    hdrs = glob(["torch/include/**"], exclude = ["torch/include/ATen/**"]),
    defines = ["_GLIBCXX_USE_CXX11_ABI={cxx11_abi}"],
    includes = ["torch/include"],
    visibility = ["//visibility:public"],
    deps = [":libc10"],
)

cc_library(
    name = "c10_cuda",
    visibility = ["//visibility:public"],
    deps = [":c10", ":libc10_cuda", "@cuda_headers"],
) if "c10_cuda" in LIBRARIES else None

cc_library(
    name = "torch_cpu",
    hdrs = glob(["torch/include/ATen/**"]),
    visibility = ["//visibility:public"],
    deps = [":c10", ":libtorch_cpu"],
)
"""
_SHARED_OBJECT = 'shared_library = "torch/lib/lib%s.so" % name'
_DLL = 'interface_library = "torch/lib/%s.lib" % name, system_provided = True'
_C10_FILES = [
    "torch/include/ATen/",
    "torch/include/c10/",
    "torch/include/torch/csrc/Export.h",
    "torch/include/torch/csrc/api/include/torch/version.h",
    "torch/include/torch/csrc/autograd/",
    "torch/include/torch/csrc/utils/",
    "torch/include/torch/headeronly/",
    "torch/lib/c10",
    "torch/lib/libc10",
    "torch/lib/libtorch_cpu.so",
    "torch/lib/torch_cpu.lib",
]

_CUDA_BUILD = """
cc_library(
    name = "cuda_headers",
    hdrs = glob(["nvidia/cu13/include/**"]),
    includes = ["nvidia/cu13/include"],
    visibility = ["//visibility:public"],
)
"""

_UNPACK = """
import glob, sys, zipfile
for path in glob.glob("wheels/*.whl"):
    with zipfile.ZipFile(path) as wheel:
        wheel.extractall(".", [name for name in wheel.namelist() if name.startswith(tuple(sys.argv[1:]))])
"""

def _wheels(ctx):
    python = ctx.which("python.exe") if "windows" in ctx.os.name else ctx.which("python3")
    ctx.file("wheels.txt", "".join(["%s --hash=sha256:%s\n" % pin for pin in ctx.attr.pins.items()]))
    ctx.file("unpack.py", _UNPACK)
    download = ["-m", "pip", "download", "--no-deps", "--require-hashes", "--only-binary=:all:", "-d", "wheels"]
    for arguments in [download + ctx.attr.pip_options + ["-r", "wheels.txt"], ["unpack.py"] + ctx.attr.kept]:
        result = ctx.execute([python or fail("Python is not on PATH")] + arguments, timeout = 1800)
        if result.return_code:
            fail(result.stderr)
    ctx.delete("wheels")
    ctx.file("BUILD.bazel", ctx.attr.build)

_wheel_files = repository_rule(_wheels, attrs = {
    "build": attr.string(),
    "kept": attr.string_list(),
    "pins": attr.string_dict(),
    "pip_options": attr.string_list(),
})

_aliases = repository_rule(lambda ctx: ctx.file("BUILD.bazel", ctx.attr.build), attrs = {"build": attr.string()})

def _torch(_ctx):
    _wheel_files(name = "cuda_headers", build = _CUDA_BUILD, kept = ["nvidia/cu13/include/"], **CUDA_HEADERS)
    aliases = ['package(default_visibility = ["//visibility:public"])']
    for release, row in TORCH_RELEASES.items():
        wheels = WHEELS.get(release) or fail("torch %s is not pinned. Run scripts/pin_torch.py." % release)
        for platform, wheel in wheels.items():
            if wheel["version"].partition("+")[0] != row["version"]:
                fail("The pins of torch %s are outdated. Run scripts/pin_torch.py." % release)
            _wheel_files(
                name = "torch_%s_%s" % (release, platform),
                build = _C10_BUILD.format(library = _DLL if platform == "msvc" else _SHARED_OBJECT, cxx11_abi = int(wheel["cxx11_abi"])),
                kept = _C10_FILES,
                pins = {"torch===" + wheel["version"]: wheel["sha256"]},
                pip_options = wheel["pip_options"],
            )
        for name in ["c10", "c10_cuda", "torch_cpu"]:
            choices = {"@@//bazel/platforms:is_" + each: "@torch_%s_%s//:%s" % (release, each, name) for each in wheels}
            aliases.append("alias(name = %r, actual = select(%r, no_match_error = %r))" % (
                release + "/" + name,
                choices,
                "No wheel is pinned for this platform. For MSVC, run `python scripts/pin_torch.py msvc`.",
            ))
    _aliases(name = "torch", build = "\n".join(aliases))

torch = module_extension(_torch)
