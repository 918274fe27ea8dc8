"""Runs the server on the sockets that `mmgp.dashboard` has opened."""

import sys
from pathlib import Path

from mmgp import protocol

if __name__ == "__main__":
    # The parent process may be waiting for this, so it comes before the slow import.
    sockets = protocol.TRANSPORT.inherit(sys.argv[2:])

    from mmgp_dashboard import server

    server.run(Path(sys.argv[1]), *sockets)
