"""Targets for the folders that spec.bzl describes."""

load("//bazel:files.bzl", "text_file", "tree")
load("//bazel/torch:lock.bzl", "WHEELS")
load(":spec.bzl", "FLAGS", "LIBRARIES", "SOURCES", "TORCH_RELEASES")

_MSVC, _MINGW, _AARCH64 = ["//bazel/platforms:is_" + name for name in ["msvc", "windows_x86_64", "linux_aarch64"]]
_WINDOWS, _OTHERWISE = "@platforms//os:windows", "//conditions:default"
_OLD_ABI = "_old_abi"
_PLATFORMS = ["linux_x86_64", "linux_aarch64", "msvc"]  # mingw cannot link c10, whose C++ ABI is MSVC's.
_PACKAGES = {"oom_error": "oom_error", "pager": "pager", "ram_alloc": "ram_alloc/torch", "vmm_backend": "vmm_alloc/torch"}

def copts(standard = "c++17"):
    return select({
        _MSVC: ["/std:" + standard] + FLAGS["msvc"]["copts"],
        _MINGW: ["-std=" + standard, "-DWIN32_LEAN_AND_MEAN"],
        _OTHERWISE: ["-std=" + standard] + FLAGS["gcc"]["copts"],
    })

def linkopts():
    return select({_MSVC: FLAGS["msvc"]["linkopts"], _MINGW: [], _OTHERWISE: FLAGS["gcc"]["linkopts"]})

def _sources(name, one_unit):
    """This folder's, for the platform. Headers take most of the time, so they can be compiled as one."""
    listed = SOURCES[native.package_name().removeprefix("components/")]
    by_system = {_WINDOWS: [file.replace("_linux.", "_windows.") for file in listed], _OTHERWISE: listed}
    lines = {key: ['#include "%s/%s"' % (native.package_name(), file) for file in files] for key, files in by_system.items()}
    text_file(name = name + "_unit", out = name + "_unit.cpp", lines = select(lines))
    native.filegroup(name = name + "_sources", srcs = select(by_system))
    unit, separate = [name + "_unit.cpp"], [name + "_sources"]
    return {
        "srcs": unit if one_unit else select({"//components:one_unit": unit, _OTHERWISE: separate}),
        "textual_hdrs": separate,
        "hdrs": native.glob(["*.h"]),
    }

def layer(name, library, deps = [], old_abi_too = False, **kwargs):
    """This folder's part of a library. With `old_abi_too` it has a twin for libstdc++'s old ABI."""
    common = _sources(name, False) | {"copts": copts(LIBRARIES[library]["standard"])} | kwargs
    native.cc_library(name = name, deps = deps, **common)
    if old_abi_too:
        native.cc_library(
            name = name + _OLD_ABI,
            defines = ["_GLIBCXX_USE_CXX11_ABI=0"],
            tags = ["manual"],
            deps = [_old_abi_twin(dep) for dep in deps],
            **common
        )

def _old_abi_twin(label):
    return "%s:%s%s" % (label, label.rpartition("/")[2], _OLD_ABI)

def _wheel(release, platform):
    """MSVC's are pinned on Windows itself, and are all CUDA builds."""
    return WHEELS[release].get(platform, {"cuda": True, "cxx11_abi": True})

def _exists(library, release, platform):
    numbers = [[int(part) for part in each.split(".")] for each in (LIBRARIES[library]["oldest_torch"], release)]
    return numbers[0] <= numbers[1] and ("c10_cuda" not in LIBRARIES[library]["links"] or _wheel(release, platform)["cuda"])

def _by_platform(value_for, otherwise):
    return select({"//bazel/platforms:is_" + each: value_for(each) for each in _PLATFORMS} | {_OTHERWISE: otherwise})

def _one_release(name, release, sources, deps):
    def deps_on(platform):
        return deps if _wheel(release, platform)["cxx11_abi"] or "c10_cuda" in links else [_old_abi_twin(dep) for dep in deps]

    links = LIBRARIES[name]["links"]
    native.cc_library(
        name = "%s/%s_code" % (release, name),
        copts = copts(LIBRARIES[name]["standard"]),
        local_defines = LIBRARIES[name].get("defines", []),
        tags = ["manual"],
        deps = _by_platform(deps_on, []) + ["//components/base/torch"] + ["@torch//:%s/%s" % (release, each) for each in links if each != "vmm_alloc"],
        alwayslink = True,
        **sources
    )
    native.cc_binary(
        name = "%s/%s" % (release, name),
        linkopts = linkopts(),
        linkshared = True,
        tags = ["manual"],
        visibility = ["//components:__pkg__"],
        deps = ["%s/%s_code" % (release, name)],
    )

def torch_library(name, deps = []):
    """A library that links c10, for each torch release. `libraries` chooses among them."""
    sources = _sources(name, True)
    for release in TORCH_RELEASES:
        _one_release(name, release, sources, deps)

def _layout(releases, platform):
    """The folders have the names that `Torch.abi` gives, in python/mmgp/native/pytorch.py."""
    return {"//components/vmm_alloc": ""} | {
        "//components/%s:%s/%s" % (package, release, library): "torch" + release + ("" if _wheel(release, platform)["cxx11_abi"] else "-old-abi")
        for release in releases
        for library, package in _PACKAGES.items()
        if _exists(library, release, platform)
    }

def libraries(name, releases, **kwargs):
    """All that the platform has for these torch releases."""
    layouts = _by_platform(lambda platform: _layout(releases, platform), _layout([], None))
    tree(name = name, libraries = layouts, **kwargs)

def layer_test(name, deps):
    """All of this folder's tests, in one program. A file named *_linux_test.cpp or *_windows_test.cpp is for that system."""
    by_system = {
        _WINDOWS: native.glob(["*_test.cpp"], exclude = ["*_linux_test.cpp"]),
        _OTHERWISE: native.glob(["*_test.cpp"], exclude = ["*_windows_test.cpp"]),
    }
    native.cc_test(
        name = name,
        srcs = select(by_system),
        copts = copts(),
        # qemu runs it on the sysroot's own glibc.
        data = select({_AARCH64: ["@gcc_linux_aarch64//:runtime"], _OTHERWISE: []}),
        env = select({_AARCH64: {"QEMU_LD_PREFIX": "../%s/env/aarch64-conda-linux-gnu/sysroot" % Label("@gcc_linux_aarch64").repo_name}, _OTHERWISE: {}}),
        linkopts = linkopts() + select({_AARCH64: ["-static-libstdc++", "-static-libgcc"], _OTHERWISE: []}),
        deps = deps + ["//components/base/testing:main"],
    )
