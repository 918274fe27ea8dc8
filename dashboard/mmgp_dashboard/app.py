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
from mmgp_dashboard import models, scenes, trends, views
from mmgp_dashboard.guard import Guard
from mmgp_dashboard.hub import Hub
from mmgp_dashboard.metrics import Metrics
from mmgp_dashboard.process import Process

_EVENTS_SENT = 2000
# These durations are in seconds.
_HOLDERS_TIMEOUT, _REPORT_TIMEOUT = 1, 30
_BETWEEN_UPDATES, _HEARTBEAT = 0.02, 2
_LONGEST_WAIT = 0.25  # A browser has six connections for all of its tabs, so none is held for long.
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

    @app.get("/api/overview")
    async def overview(after: int = -1) -> models.Overview:
        """Lists the processes. If the `version` is still `after`, it first waits up to a quarter of a second."""
        if hub.version == after:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(hub.changed.wait(), _LONGEST_WAIT)
        return models.Overview(processes=await processes(), ends_at=ends_at(), version=hub.version)

    @app.get("/api/processes/{process_id}/scene")
    async def scene(choice: Annotated[scenes.Choice, Query()], process: Process = one) -> models.Scene:
        """Returns all that the page shows, for the present or for a past range."""
        if choice.end is None:
            process.refresh_map()
        return await asyncio.to_thread(scenes.compose, process, choice)

    @app.get("/api/processes/{process_id}/leaks")
    async def leaks(process: Process = one, device: str = "") -> models.Leaks:
        """Returns the holders that keep growing on a GPU such as `gpu0`, by default the first, or in `ram`."""
        device = device or min(process.holdings.archives, default="")
        if device not in process.holdings.archives:
            raise HTTPException(404, "No tensor of this process is known on that device.")
        return await asyncio.to_thread(trends.leaks, process, device, process.latest_time)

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
    async def events(
        process: Process = one,
        most: Annotated[int, Query(ge=0, le=20_000)] = 1000,
        start: float = -_FOREVER,
        end: float = _FOREVER,
        words: Annotated[str, Query(alias="filter")] = "",
    ) -> list[models.Event]:
        """Returns the latest events between two times that have all of the filter's words, oldest first."""
        return (await asyncio.to_thread(process.events.search, start, end, words, most)).events

    @app.get("/api/processes/{process_id}/holders")
    async def holders(process: Process = one) -> models.Holdings:
        """Returns what holds memory now, at the peak and at the latest failure, and the map of the pages."""
        await process.ask({"type": "holders", "fresh": True}, "pages", _HOLDERS_TIMEOUT)
        return models.Holdings(views=await asyncio.to_thread(views.all_views, process), maps=process.maps)

    @app.put("/api/processes/{process_id}/debug", status_code=204)
    async def debug(setting: models.Debugging, process: Process = one) -> None:
        """Turns the recording of every allocation, however small, on or off."""
        if not process.send({"type": "debug", "on": setting.on}):
            raise HTTPException(409, "The process has ended, or does not answer.")

    @app.get("/api/processes/{process_id}/report")
    async def report(
        process: Process = one,
        kind: Literal["vram", "ram"] = "vram",
        start: float = -_FOREVER,
        end: float | None = None,
    ) -> Response:
        """Returns a report, as `debug.report` writes it. With `end`, it is one of that time, with the range's peak."""
        asks = end is None and not process.summary().silent_s
        is_fresh = asks and await process.ask({"type": "report", "kind": kind}, f"{kind} report", _REPORT_TIMEOUT)
        if asks and not is_fresh and process.state == "running":
            raise HTTPException(504, "The process does not answer.")
        if is_fresh or (end is None and _has_final_report(process, kind)):
            found = process.reports[kind]
        else:
            found = await asyncio.to_thread(views.report_at, process, kind, start, _FOREVER if end is None else end)
        name = f"mmgp-{kind}-{process.summary().pid}.json"
        return JSONResponse(found, headers={"Content-Disposition": f'attachment; filename="{name}"'})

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


def _has_final_report(process: Process, kind: str) -> bool:
    """Says whether the process itself has left a report that lacks nothing that is known."""
    report, failures = process.reports.get(kind), process.holdings.failures
    if report is None:
        return False
    with contextlib.suppress(LookupError, TypeError, ValueError):
        has_failure = kind == "ram" or not failures or report["failures"][-1]["time_s"] >= failures[-1].moment.t
        return has_failure and all(each["time_s"] >= process.latest.get("t", 0) for each in report["live"])
    return False


async def _updates(hub: Hub, chosen: str, ends_at: Callable[[], float | None]) -> AsyncIterator[str]:
    """Yields the stream's updates. It reads from a cursor, so nothing piles up for a browser that has stalled."""
    sent = 0
    while True:
        changed, events = hub.changed, []
        if process := hub.processes.get(chosen):
            events, sent = process.events.after(sent, _EVENTS_SENT), process.events.count
        update = {
            "processes": [each.summary().model_dump() for each in hub.processes.values()],
            "events": [event.model_dump(mode="json") for event in events],
            "ends_at": ends_at(),
        }
        yield f"data: {json.dumps(update)}\n\n"
        await asyncio.sleep(_BETWEEN_UPDATES)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(changed.wait(), _HEARTBEAT)
