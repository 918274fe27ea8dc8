"""The errors that callers may want to tell apart."""


class UnavailableError(RuntimeError):
    """This machine, or its PyTorch, cannot have a part of mmgp. The text says why, and what to do."""
