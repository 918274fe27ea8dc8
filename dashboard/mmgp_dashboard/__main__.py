"""Runs on the sockets that `mmgp.dashboard` has opened."""

import sys
from pathlib import Path

from mmgp import protocol

if __name__ == "__main__":
    sockets = protocol.TRANSPORT.inherit(sys.argv[2:])  # The starter may be waiting, and the next import is slow.

    from mmgp_dashboard import server

    server.run(Path(sys.argv[1]), *sockets)
