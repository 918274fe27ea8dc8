"""The server of mmgp's dashboard. `mmgp.dashboard.serve()` and `mmgp dashboard` start it."""

__version__ = "0.3.0"
