"""Decides which layers stay on the GPU and which come next, from their sizes alone. Nothing here imports torch."""
