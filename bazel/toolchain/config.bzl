"""A cc_toolchain for a conda-forge GCC that is unpacked under env/."""

load("@bazel_tools//tools/cpp:cc_toolchain_config_lib.bzl", "artifact_name_pattern", "feature", "flag_group", "flag_set", "tool_path")

_COMPILE = ["c++-compile"]
_LINK = ["c++-link-executable", "c++-link-dynamic-library", "c++-link-nodeps-dynamic-library"]

def _flags(name, actions, flags):
    flag_sets = [flag_set(actions = actions, flag_groups = [flag_group(flags = flags)])]
    return feature(name = name, enabled = True, flag_sets = flag_sets)

def _config_impl(ctx):
    triple = ctx.attr.triple
    windows = "mingw" in triple
    tools = {tool: tool for tool in ["ar", "cpp", "gcov", "ld", "nm", "objdump", "strip"]} | {"gcc": "g++"}
    return cc_common.create_cc_toolchain_config_info(
        ctx = ctx,
        toolchain_identifier = triple,
        target_system_name = triple,
        target_cpu = triple.split("-")[0],
        target_libc = "mingw" if windows else "glibc",
        compiler = "gcc",
        tool_paths = [tool_path(name = name, path = "env/bin/%s-%s" % (triple, tool)) for name, tool in tools.items()],
        features = [
            feature(name = "supports_pic", enabled = True),
            feature(name = "runtime_library_search_directories"),  # No rpaths: what a library links is loaded before it.
            _flags("relative_paths", _COMPILE + _LINK, ["-no-canonical-prefixes"]),
            _flags("base_compile", _COMPILE, ["-fno-canonical-system-headers", "-O2"]),
            _flags("warnings", _COMPILE, ["-Wall", "-Wextra", "-Wshadow", "-Wconversion", "-Werror"]),
            _flags("base_link", _LINK, ["-static", "-Wl,--no-insert-timestamp"] if windows else ["-Wl,-z,defs"]),
        ],
        artifact_name_patterns = [
            artifact_name_pattern(category_name = "executable", prefix = "", extension = ".exe"),
            artifact_name_pattern(category_name = "dynamic_library", prefix = "", extension = ".dll"),
        ] if windows else [],
    )

_config = rule(_config_impl, attrs = {"triple": attr.string()}, provides = [CcToolchainConfigInfo])

def gcc_toolchain(name, triple):
    _config(name = name + "_config", triple = triple)
    native.filegroup(name = "files", srcs = native.glob(
        ["env/bin/**", "env/lib/**", "env/libexec/**", "env/%s/**" % triple],
        exclude = ["**/share/**", "**/lib*/locale/**", "**/gconv/**"],
    ))
    native.filegroup(
        name = "runtime",
        srcs = native.glob(["env/%s/sysroot/lib*/*.so*" % triple], allow_empty = True),
        visibility = ["//visibility:public"],
    )
    native.cc_toolchain(
        name = name,
        toolchain_config = name + "_config",
        visibility = ["//visibility:public"],
        **{kind + "_files": ":files" for kind in ["all", "ar", "compiler", "dwp", "linker", "objcopy", "strip"]}
    )
