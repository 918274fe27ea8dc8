"""Reads checkpoints, converts dtypes and quantizes. Importing these modules must not import torch."""
