"""The dashboard's page in Chromium, on a simulated GPU with 100,000 live allocations and a made-up day of history."""

import math
import os
import random
import statistics
import tempfile
import time
from typing import Any

import mmgp
from benchmarks import browser
from benchmarks.harness import print_table
from mmgp import agent
from mmgp._reports import reports
from mmgp._telemetry import recorder
from mmgp._telemetry.recorder import STARTED, VRAM
from mmgp.agent import messages
from mmgp.allocator import debug, events
from mmgp.native.vmm_alloc import Core, Library
from mmgp.protocol.history import History
from mmgp.sizes import GIB, KIB

DAY = 86_400
ALLOCATIONS, ORIGINS = 100_000, 2000
SERVERS_DETAIL = 2000
SECONDS = 15

_WATCH = """() => {
  window.seen = {}; window.gaps = [];
  new MutationObserver(() => (seen[document.querySelector('#events td:last-child').lastChild.data] ??= Date.now()))
    .observe(document.querySelector('#events'), { childList: true });
  let last = performance.now();
  const frame = (now) => { gaps.push(now - last); last = now; requestAnimationFrame(frame); };
  requestAnimationFrame(frame);
}"""


def a_day() -> History:
    """As much as the server keeps of four samples a second."""
    history, chance = History(SERVERS_DETAIL), random.Random(0)
    for tick in range(4 * DAY):
        live = (30 + 10 * math.sin(tick / 9000) + chance.random()) * GIB
        figures = {"live": live, "peak": live + 4 * GIB, "reserved": 48 * GIB, "limit": 80 * GIB}
        history.add({"t": tick / 4, "ram.rest": GIB, **{f"gpu0.{name}": value for name, value in figures.items()}})
    return history


def measure() -> dict[str, Any]:
    for module in (messages, recorder, reports):  # The process began a day ago.
        vars(module)["STARTED"] = STARTED - DAY
    core, sent = Core(Library(), simulated_vram=80 * GIB), dict[str, float]()
    VRAM.watch(core, is_simulated=True)
    debug.start(min_mb=0)
    stream = core.simulated_stream()
    for index in range(ALLOCATIONS):
        with debug.tag(f"origin {index % ORIGINS}"):
            core.allocate((1 + index % 700) * KIB, stream)
    with tempfile.TemporaryDirectory() as folder, browser.launch() as chromium:
        os.environ["MMGP_RUNTIME_DIR"] = folder
        agent.start().timeline.history = a_day()
        with mmgp.dashboard.serve(port=0) as dashboard:
            page = chromium.new_page(viewport={"width": 1440, "height": 900})
            page.goto(dashboard.url)
            page.get_by_role("button", name="All", exact=True).click()
            page.wait_for_selector("#groups tr")
            page.wait_for_timeout(3000)
            page.evaluate(_WATCH)
            end = time.monotonic() + SECONDS
            while time.monotonic() < end:
                sent[text := f"event {len(sent)}"] = time.time() * 1000
                events.record("mark", text)
                core.allocate(200 * KIB * KIB, stream)  # This makes the holders change.
                time.sleep(random.uniform(0.3, 0.5))
            seen, gaps = page.evaluate("[seen, gaps]")
    delays = [
        min(when for text, when in seen.items() if int(text.split()[1]) >= index) - at
        for index, at in enumerate(sent.values())
    ]
    rows = [("from an event to the page", delays), ("between two frames", gaps)]
    print_table(
        f"Milliseconds, over {SECONDS} s at {len(gaps) / sum(gaps) * 1000:.0f} frames a second",
        ["", "median", "95th percentile", "longest"],
        [
            [
                name,
                *(f"{each:.0f}" for each in (statistics.median(all_), statistics.quantiles(all_, n=20)[-1], max(all_))),
            ]
            for name, all_ in rows
        ],
    )
    return {"delays": delays, "frames": gaps}
