"""The errors that callers may want to tell apart."""


class UnavailableError(RuntimeError):
    """This machine, or its PyTorch, cannot have a part of mmgp. The text says why, and what to do."""


class RamShortError(RuntimeError):
    """More pinned RAM would exceed the cap, leave too little for the system, or be refused by the driver.

    Nothing has changed.
    """
