"""Targets for the folders that spec.bzl describes."""

load(":spec.bzl", "LIBRARIES", "SOURCES")

TORCH_ABIS = ["2_11", "2_14"]

def layer(name, library, one_unit = False, **kwargs):
    """This folder's part of a library.

    Headers take most of the time, so with c10's, or with --define=one_unit=1, its sources are compiled as one.
    """
    sources = SOURCES[native.package_name().removeprefix("components/")]
    unit = name + "_unit.cpp"
    native.genrule(
        name = name + "_unit",
        outs = [unit],
        cmd = "printf '#include \"%s/%%s\"\\n' %s > $@" % (native.package_name(), " ".join(sources)),
    )
    native.cc_library(
        name = name,
        srcs = [unit] if one_unit else select({"//components:one_unit": [unit], "//conditions:default": sources}),
        textual_hdrs = sources,
        hdrs = native.glob(["*.h"]),
        copts = LIBRARIES[library]["copts"],
        **kwargs
    )

def torch_library(name, deps = []):
    """A library that links c10, once for each torch ABI."""
    for abi in TORCH_ABIS:
        layer(name = name + "_" + abi, library = name, one_unit = True, deps = deps + ["@torch_%s//:c10" % abi], alwayslink = True)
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
        deps = deps + ["//components/base/testing:main"],
    )
