"""Targets for the folders that spec.bzl describes."""

load(":spec.bzl", "LIBRARIES", "SOURCES")

def layer(name, library, **kwargs):
    """This folder's part of a library."""
    native.cc_library(
        name = name,
        srcs = SOURCES[native.package_name().removeprefix("components/")],
        hdrs = native.glob(["*.h"]),
        copts = LIBRARIES[library]["copts"],
        **kwargs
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
