"""Reads and writes checkpoints, converts dtypes and quantizes."""
