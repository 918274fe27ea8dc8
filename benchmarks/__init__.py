"""mmgp beside PyTorch's allocators, on a real GPU. Run `python -m benchmarks --help`."""
