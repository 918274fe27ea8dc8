"""Repositories made of conda-forge packages, each pinned by sha256."""

_GCC_BUILD = """
load("@@//bazel/toolchain:config.bzl", "gcc_toolchain")

gcc_toolchain(name = "cc", triple = "{triple}")
"""

_HEADERS_BUILD = """
cc_library(
    name = "{name}",
    hdrs = glob(["env/include/**"]),
    includes = ["env/include"],
    visibility = ["//visibility:public"],
)
"""

def _install(ctx, pins):
    micromamba = ctx.which("micromamba") or ctx.which("micromamba.exe") or fail("micromamba is not on PATH")
    options = ["--yes", "--no-deps", "--always-copy", "--override-channels", "--channel", "conda-forge", "--platform", "linux-64"]
    specs = ["%s[sha256=%s]" % (package, sha256) for package, sha256 in pins]
    result = ctx.execute([micromamba, "create", "--prefix", ctx.path("env")] + options + specs, timeout = 1800)
    if result.return_code:
        fail(result.stdout + result.stderr)

def _gcc(ctx):
    _install(ctx, [line.split(" ") for line in ctx.read(ctx.attr.lock).splitlines()])

    # ld applies --sysroot to a linker script only if its real path is inside the sysroot, which is false in Bazel's
    # sandbox of symlinks. "=" forces it.
    for name in ["libc.so", "libpthread.so"]:
        script = ctx.path("env/%s/sysroot/usr/lib64/%s" % (ctx.attr.triple, name))
        if script.exists:
            ctx.file(script, ctx.read(script, watch = "no").replace(" /lib", " =/lib").replace(" /usr/", " =/usr/"))

    # conda's specs file adds an rpath to the install prefix to every link.
    for version in ctx.path("env/lib/gcc/" + ctx.attr.triple).readdir():
        ctx.delete(version.get_child("specs"))
    ctx.file("BUILD.bazel", _GCC_BUILD.format(triple = ctx.attr.triple))

def _headers(ctx):
    _install(ctx, [(ctx.attr.package, ctx.attr.sha256)])
    ctx.file("BUILD.bazel", _HEADERS_BUILD.format(name = ctx.attr.package.split("=")[0]))

conda_gcc = repository_rule(_gcc, attrs = {"lock": attr.label(), "triple": attr.string()})
conda_headers = repository_rule(_headers, attrs = {"package": attr.string(), "sha256": attr.string()})
