"""The dashboard's HTTP routes."""

import asyncio
import contextlib
import importlib.util
import json
import mimetypes
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import Depends, FastAPI, HTTPException, Query, Response
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

import mmgp_dashboard
from mmgp_dashboard import models
from mmgp_dashboard.guard import Guard
from mmgp_dashboard.hub import Hub
from mmgp_dashboard.metrics import Metrics
from mmgp_dashboard.process import Process

_EVENTS_SENT = 2000
# These durations are in seconds.
_HOLDERS_TIMEOUT, _REPORT_TIMEOUT = 0.3, 30
_BETWEEN_UPDATES, _HEARTBEAT = 0.02, 2
_FOREVER = 1e12
# Windows reads media types from its registry, which may call a script plain text. A browser would not run it.
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".html": "text/html"}


def make_app(hub: Hub, token: str, ends_at: Callable[[], float | None]) -> FastAPI:
    for suffix, kind in _MEDIA_TYPES.items():
        mimetypes.add_type(kind, suffix)
    # FastAPI's own pages for the API load their scripts from the network.
    app = FastAPI(title="mmgp dashboard", version=mmgp_dashboard.__version__, docs_url=None, redoc_url=None)
    app.add_middleware(Guard, token=token)
    registry = CollectorRegistry()
    registry.register(Metrics(hub))

    async def find(process_id: str) -> Process:
        if process_id not in hub.processes:
            raise HTTPException(404, "There is no such process.")
        return hub.processes[process_id]

    one = Depends(find)

    @app.get("/api/processes")
    async def processes() -> list[models.Summary]:
        """Lists the user's processes that have an agent, and the latest ones that have ended."""
        return [each.summary() for each in hub.processes.values()]

    @app.get("/api/processes/{process_id}/series")
    async def series(
        process: Process = one,
        start: float = 0,
        end: float = _FOREVER,
        points: Annotated[int, Query(ge=1, le=5000)] = 600,
    ) -> models.Series:
        """Returns the memory samples and the events between two times."""
        return await asyncio.to_thread(process.series, start, end, points)

    @app.get("/api/processes/{process_id}/events")
    async def events(process: Process = one, most: Annotated[int, Query(ge=0, le=20_000)] = 1000) -> list[models.Event]:
        """Returns the latest events, oldest first."""
        return process.events_after(0, most)

    @app.get("/api/processes/{process_id}/holders")
    async def holders(process: Process = one) -> models.Holdings:
        """Returns what holds memory now, at the peak and at the latest failure, and the map of the pages."""
        await process.ask({"type": "holders"}, "pages", _HOLDERS_TIMEOUT)
        return models.Holdings(views=[*process.views, *filter(None, [process.failure])], maps=process.maps)

    @app.put("/api/processes/{process_id}/debug", status_code=204)
    async def debug(setting: models.Debugging, process: Process = one) -> None:
        """Turns the debug modes on, for every allocation, or off."""
        if not process.send({"type": "debug", "on": setting.on}):
            raise HTTPException(409, "The process has ended, or does not answer.")

    @app.get("/api/processes/{process_id}/report")
    async def report(process: Process = one, kind: Literal["vram", "ram"] = "vram") -> Response:
        """Returns a report, as `debug.report` writes it. For a process that has ended, it is the last one it left."""
        is_fresh = await process.ask({"type": "report", "kind": kind}, f"{kind} report", _REPORT_TIMEOUT)
        if not is_fresh and process.state == "running":
            raise HTTPException(504, "The process does not answer.")
        if kind not in process.reports:
            raise HTTPException(404, "The process has ended, and left no such report.")
        name = f"mmgp-{kind}-{process.summary().pid}.json"
        return JSONResponse(process.reports[kind], headers={"Content-Disposition": f'attachment; filename="{name}"'})

    @app.get("/api/stream")
    async def stream(process: str = "") -> StreamingResponse:
        """Sends server-sent events with the `processes`, the chosen one's new `events` and the server's `ends_at`."""
        return StreamingResponse(_updates(hub, process, ends_at), media_type="text/event-stream")

    @app.get("/metrics")
    async def metrics() -> Response:
        """Returns the latest figures in Prometheus's format."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/plotly.min.js", include_in_schema=False)
    async def plotly() -> FileResponse:
        package: Any = importlib.util.find_spec("plotly")
        return FileResponse(Path(package.origin).parent / "package_data" / "plotly.min.js")

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True))
    return app


async def _updates(hub: Hub, chosen: str, ends_at: Callable[[], float | None]) -> AsyncIterator[str]:
    """Yields the stream's updates. It reads from a cursor, so nothing piles up for a browser that has stalled."""
    sent = 0
    while True:
        changed, events = hub.changed, []
        if process := hub.processes.get(chosen):
            events, sent = process.events_after(sent, _EVENTS_SENT), process.event_count
        update = {
            "processes": [each.summary().model_dump() for each in hub.processes.values()],
            "events": [event.model_dump(mode="json") for event in events],
            "ends_at": ends_at(),
        }
        yield f"data: {json.dumps(update)}\n\n"
        await asyncio.sleep(_BETWEEN_UPDATES)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(changed.wait(), _HEARTBEAT)
