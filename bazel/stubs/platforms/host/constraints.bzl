"""Bazel's own detection of compilers loads this. Nothing satisfies it, so only //bazel/toolchain chooses one."""

HOST_CONSTRAINTS = ["@platforms//:incompatible"]
