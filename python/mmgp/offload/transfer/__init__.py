"""Moves weights from RAM to the GPU: pinning, staging, uploads on a side stream, and prefetch."""
