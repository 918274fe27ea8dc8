"""Runs the routes, the hub and the lifetime together, until one of them ends."""

import asyncio
import os
import socket
from pathlib import Path

import uvicorn

from mmgp import protocol
from mmgp.protocol import leases
from mmgp_dashboard.app import make_app
from mmgp_dashboard.hub import Hub
from mmgp_dashboard.lifetime import Lifetime


def run(path: Path, web: socket.socket, listener: socket.socket, starter: socket.socket) -> None:
    # Windows's default event loop closes a listener for good when one accept fails.
    loop = asyncio.SelectorEventLoop(protocol.TRANSPORT.selector())
    loop.run_until_complete(_serve(path, web, listener, starter))


async def _serve(path: Path, web: socket.socket, listener: socket.socket, starter: socket.socket) -> None:
    url = path.with_suffix(leases.URL).read_text(encoding="ascii")
    hub, lifetime = Hub(path.parent), Lifetime(path, protocol.TRANSPORT.acceptor(listener, path), starter, url)
    app = make_app(hub, url.partition("token=")[2], lambda: lifetime.ends_at)
    config = uvicorn.Config(
        app, log_level="error", lifespan="off", ws="none", proxy_headers=False, timeout_graceful_shutdown=1
    )
    jobs = [asyncio.create_task(each) for each in (uvicorn.Server(config).serve([web]), hub.run(), lifetime.run())]
    done, _ = await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()
    # The port must close before the last lease does, because that tells the lease's holder that the port is free.
    web.close()
    os._exit(0)  # Nothing is left to save, and a stalled browser must not delay the exit.
