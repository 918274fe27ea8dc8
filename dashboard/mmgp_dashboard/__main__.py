"""Runs on the two listening sockets that `mmgp.dashboard` has opened."""

import asyncio
import os
import socket
import sys
from pathlib import Path

import uvicorn

from mmgp.protocol import leases
from mmgp_dashboard.app import make_app
from mmgp_dashboard.hub import Hub
from mmgp_dashboard.lifetime import Lifetime


async def serve(path: Path, web: socket.socket, door: socket.socket) -> None:
    url = path.with_suffix(leases.URL).read_text()
    hub, lifetime = Hub(path.parent), Lifetime(path, door, url)
    app = make_app(hub, url.partition("token=")[2], lambda: lifetime.ends_at)
    config = uvicorn.Config(
        app, log_level="error", lifespan="off", ws="none", proxy_headers=False, timeout_graceful_shutdown=1
    )
    jobs = [asyncio.create_task(each) for each in (uvicorn.Server(config).serve([web]), hub.run(), lifetime.run())]
    done, _ = await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()
    web.close()  # Before the last lease closes, which tells its holder that the port is free.
    os._exit(0)  # Nothing is left to save, and a stalled browser must not hold it up.


if __name__ == "__main__":
    asyncio.run(serve(Path(sys.argv[1]), *(socket.socket(fileno=int(number)) for number in sys.argv[2:4])))
