"""The page in Chromium, against real processes."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import threading
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

import mmgp
from benchmarks import browser
from isolation import environment
from jobs import Job, eventually

MARKUP = "<img src=x onerror=alert(1)><a href='//x'>&amp;"


@pytest.fixture
def page():
    if browser.find() is None:
        pytest.skip("there is no Chromium")
    expect.set_options(timeout=60_000)
    with browser.launch() as chromium:
        page, faults = chromium.new_page(viewport={"width": 1024, "height": 768}), []
        page.set_default_timeout(60_000)
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on(
            "console",
            lambda message: message.type == "warning" and "fetch" not in message.text and faults.append(message.text),
        )
        page.on("request", lambda request: "//127.0.0.1:" in request.url or faults.append(request.url))
        yield page
        assert faults == []


class Tunnel:
    """Forwards another port to the dashboard, as SSH does, unless it is cut."""

    def __init__(self, url):
        self.is_cut, self._open = False, []
        self._listener, self._target = socket.create_server(("127.0.0.1", 0)), urlsplit(url).port
        self.url = url.replace(f":{self._target}/", f":{self._listener.getsockname()[1]}/")
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.is_cut = True
        for each in self._open:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):  # The dashboard has ended.
            while near := self._listener.accept()[0]:
                if self.is_cut:
                    near.close()
                    continue
                self._open += [near, far := socket.create_connection(("127.0.0.1", self._target))]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def chart_range(page):
    return page.evaluate("document.querySelector('#chart').layout.xaxis.range.map((end) => +new Date(end))")


def test_a_job_from_its_start_to_its_death(page, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    job = Job()
    with mmgp.dashboard.launch(0, open_browser=False) as dashboard:
        page.goto((tunnel := Tunnel(dashboard.url)).url)
        expect(page.get_by_text("No process yet")).to_be_visible()
        assert "token" not in page.url

        job.run("mmgp.install(vram_limit='400MiB')")
        expect(page.locator("#chart-note")).to_contain_text("the RAM alone")
        job.run(f"model = Outer(); debug.name_models({{{MARKUP!r}: model}}); kept = model(100, 50); empty(200)")
        job.run(f"debug.mark({MARKUP!r}); debug.mark('decode')")
        expect(page.locator("#tiles")).to_contain_text("Live150 MiB")
        expect(page.locator("#groups tr").first).to_contain_text("150 MiB2")
        for part in ("#groups", "#treemap", "#events"):
            expect(page.locator(part)).to_contain_text(MARKUP)
        assert page.locator("main img, main a").count() == 0
        expect(page.locator("#pages-note")).to_contain_text("squares of 2.00 MiB")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        press(page, "At the peak")
        expect(page.locator("#groups tr").first).to_contain_text("200 MiB")
        press(page, "Now")
        page.fill("#filter", "DECODE")
        expect(page.locator("#events tr")).to_have_count(1)
        page.fill("#filter", "")

        page.check("#debug")
        eventually(lambda: job.run("print(mmgp._telemetry.recorder.VRAM.records_all)") == "True")
        job.run("exec('with debug.tag(\"tiny\"): small = empty(0.25)')")
        expect(page.locator("#groups")).to_contain_text("tiny")
        with page.expect_download() as download:
            press(page, "Download report")
        assert json.loads(download.value.path().read_text())["min_bytes"] == 0

        whole, box = chart_range(page), page.locator("#chart").bounding_box()
        page.mouse.move(box["x"] + 400, box["y"] + 100), page.mouse.down()
        page.mouse.move(box["x"] + 600, box["y"] + 100, steps=4), page.mouse.up()
        expect(page.locator("#pause")).to_have_text("Resume")
        job.run("debug.mark('while paused')")
        page.wait_for_timeout(1500)
        start, end = chart_range(page)
        assert whole[0] < start < end < start + (whole[1] - whole[0]) / 2
        expect(page.locator("#events")).not_to_contain_text("while paused")
        press(page, "Resume")
        expect(page.locator("#events")).to_contain_text("while paused")

        tunnel.cut()
        expect(page.locator("#notice")).to_contain_text("keeps trying")
        job.run("debug.mark('while away')")
        tunnel.is_cut = False
        expect(page.locator("#events")).to_contain_text("while away")
        expect(page.locator("#notice")).to_be_hidden()

        job.end_with("import os; exec('try: more = model(120, 300)\\nfinally: os._exit(1)')")
        expect(page.locator("#badges")).to_contain_text("killed")
        expect(page.locator("#failure")).to_contain_text("It asked for 300 MiB while 270 MiB was live")
        expect(page.get_by_role("button", name="At the failure")).to_have_attribute("aria-pressed", "true")
        expect(page.locator("#groups tr").first).to_contain_text("270 MiB3")


def test_what_is_paged_out_is_shown_once(page, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    job = Job()
    job.run("mmgp.install(spill=True, vram_limit='64MiB'); kept = [empty(8) for _ in range(24)]")
    page.goto(job.serve())
    paged_out = int(job.run("print(mmgp.allocator.stats()['paged_out'] >> 20)"))
    expect(page.locator("#tiles")).to_contain_text(f"Paged out{paged_out} MiB")
    expect(page.locator("#chart")).to_contain_text("paged out to RAM")
    expect(page.locator("#tiles")).not_to_contain_text("Spilled")
    expect(page.locator("#chart")).not_to_contain_text("spilled to RAM")
    job.end_with()


def test_the_demo_with_no_gpu_says_that_it_is_simulated(page):
    command = [sys.executable, "-m", "mmgp", "demo", "--dashboard"]
    demo = subprocess.Popen(command, env=environment(CUDA_VISIBLE_DEVICES=""), stdout=subprocess.PIPE, text=True)
    try:
        page.emulate_media(color_scheme="dark")
        page.goto(next(line for line in demo.stdout if "http://" in line).split()[-1])
        expect(page.locator("#badges")).to_contain_text("simulated GPU")
        expect(page.locator("#treemap")).to_contain_text("llama")
        expect(page.locator("body")).to_have_css("background-color", "rgb(15, 19, 26)")
    finally:
        demo.send_signal(signal.SIGINT)
    assert demo.wait() == 0
