"""Small helpers that know PyTorch and the driver, and nothing of mmgp's state."""
