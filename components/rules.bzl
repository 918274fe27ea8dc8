"""Targets for the folders that spec.bzl describes."""

load(":spec.bzl", "LIBRARIES", "SOURCES")

TORCH_ABIS = ["2_11", "2_14"]

def layer(name, library, **kwargs):
    """This folder's part of a library."""
    native.cc_library(
        name = name,
        srcs = SOURCES[native.package_name().removeprefix("components/")],
        hdrs = native.glob(["*.h"]),
        copts = LIBRARIES[library]["copts"],
        **kwargs
    )

def torch_library(name, deps = []):
    """A library that links c10, once for each torch ABI."""
    for abi in TORCH_ABIS:
        layer(name = name + "_" + abi, library = name, deps = deps + ["@torch_%s//:c10" % abi], alwayslink = True)
        native.cc_binary(
            name = "lib%s_%s.so" % (name, abi),
            linkopts = LIBRARIES[name]["linkopts"],
            linkshared = True,
            visibility = ["//visibility:public"],
            deps = [name + "_" + abi],
        )

def layer_test(name, deps):
    """All of this folder's tests, in one program."""
    native.cc_test(
        name = name,
        srcs = native.glob(["*_test.cpp"]),
        copts = ["-std=c++17"],
        linkopts = ["-ldl", "-pthread"],
        deps = deps + ["//components/vmm_alloc/testing:main"],
    )
