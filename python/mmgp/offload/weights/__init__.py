"""Represents a model's weights: their bytes in RAM, their placeholders in the modules, and their copies on the GPU."""
