"""One torch ABI: c10's headers and libraries, and the CUDA runtime's headers, out of wheels pinned by sha256."""

_BUILD = """
[cc_import(name = "lib" + name, shared_library = "torch/lib/lib%s.so" % name) for name in ["c10", "c10_cuda"]]

cc_library(
    name = "c10",
    hdrs = glob(["torch/include/**", "nvidia/cu13/include/**"]),
    includes = ["torch/include", "nvidia/cu13/include"],
    visibility = ["//visibility:public"],
    deps = [":libc10", ":libc10_cuda"],
)
"""

_UNPACK = """
import glob, zipfile
keep = ("torch/include/c10/", "torch/include/torch/headeronly/", "torch/lib/libc10", "nvidia/cu13/include/")
for path in glob.glob("wheels/*.whl"):
    wheel = zipfile.ZipFile(path)
    wheel.extractall(".", [name for name in wheel.namelist() if name.startswith(keep)])
"""

def _torch_c10(ctx):
    ctx.file("wheels.txt", "".join(["%s --hash=sha256:%s\n" % pin for pin in ctx.attr.wheels.items()]))
    download = ["-m", "pip", "download", "--no-deps", "--require-hashes", "--only-binary=:all:", "-d", "wheels"]
    platform = ["--python-version=3.11", "--platform=manylinux_2_28_x86_64", "--platform=manylinux2014_x86_64"]
    for arguments in [download + platform + ["-r", "wheels.txt"], ["-c", _UNPACK]]:
        result = ctx.execute(["python3"] + arguments, timeout = 1800)
        if result.return_code:
            fail(result.stderr)
    ctx.delete("wheels")
    ctx.file("BUILD.bazel", _BUILD)

torch_c10 = repository_rule(_torch_c10, attrs = {"wheels": attr.string_dict()})
