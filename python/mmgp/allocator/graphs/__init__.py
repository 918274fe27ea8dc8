"""Helpers for code that captures CUDA graphs. Without the "vmm" mode they do nothing, and predicates are false."""
