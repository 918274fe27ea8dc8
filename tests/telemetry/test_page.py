"""The page in Chromium, against real processes."""

import json
import re
import signal
import subprocess
import sys

from playwright.sync_api import expect

import mmgp
from browsing import Tunnel, chart_range, drag, expect_pressed, press
from isolation import environment
from jobs import Job, client, eventually, processes
from mmgp.sizes import MIB

MARKUP = "<img src=x onerror=alert(1)><a href='//x'>&amp;"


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

        page.locator("#chart").scroll_into_view_if_needed()
        whole, box = chart_range(page), page.locator("#chart").bounding_box()
        drag(page, (box["x"] + 400, box["y"] + 100), (box["x"] + 600, box["y"] + 100))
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
        expect_pressed(page, "At the failure")
        expect(page.locator("#groups tr").first).to_contain_text("270 MiB3")
        expect(page.locator("#advice-code")).to_be_visible()


def test_what_is_paged_out_is_shown_once(page, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    job = Job()
    job.run("mmgp.install(spill=True, vram_limit='64MiB'); kept = [empty(8) for _ in range(24)]")
    page.goto(job.serve())
    paged_out = int(job.run("print(mmgp.allocator.stats()['paged_out'] >> 20)"))
    expect(page.locator("#tiles")).to_contain_text(f"Paged out{paged_out} MiB")
    expect(page.locator("#vram-legend")).to_contain_text("paged out to RAM")
    expect(page.locator("#tiles")).not_to_contain_text("Spilled")
    expect(page.locator("#vram-legend")).not_to_contain_text("spilled to RAM")
    expect(page.locator("#groups tr").first).to_contain_text(f"{paged_out} MiB paged out")
    expect(page.locator("#in-ram-rows")).to_contain_text(f"{paged_out} MiBoutside any model paged out")
    job.run("kept[-1].data_ptr()")
    expect(page.locator("#fixed-rows")).to_contain_text("step4.py:1")
    job.run("def use(): [(each.clone(), time.sleep(0.01)) for each in kept * 999]")
    job.run("import threading; threading.Thread(target=use, daemon=True).start()")
    expect(page.locator("#bus")).to_contain_text(re.compile(r"To the GPU[\d.]+ [MG]iB/s"))
    job.process.kill()


def test_a_large_models_totals_are_the_same_everywhere(page):
    job = Job(STAND_IN_VRAM_MIB=8192)
    job.run(
        "mmgp.install(); model = nn.Sequential(*[tower(8, 2) for _ in range(80)]).cuda(); other = tower(2, 8).cuda()"
    )
    job.run("debug.name_models({'deep': model}); debug.start()")
    page.goto(url := job.serve())
    expect(page.locator("#models tr")).to_have_text(["deep1.25 GiB1.25 GiB", "Sequential16.00 MiB16.00 MiB"])
    expect(page.locator("#groups tr").first).to_contain_text("1.25 GiB640")
    expect(page.locator("#treemap")).to_contain_text("deep, 1.25 GiB")
    path = f"/api/processes/{processes(url)[0]['id']}"
    view, report = client(url).get(f"{path}/holders").json()["views"][0], client(url).get(f"{path}/report").json()
    assert view["models"] == report["live"][0]["models"]
    assert sum(each["bytes"] for each in view["groups"] if each["model"] == "deep") == 1280 * MIB

    page.locator("#treemap .slice", has_text="deep, ").first.locator("path").click(position={"x": 30, "y": 8})
    expect(page.locator("#treemap")).not_to_contain_text("Sequential")
    press(page, "Back to all models")
    expect(page.locator("#treemap")).to_contain_text("Sequential")

    page.locator("#groups b", has_text="Sequential").select_text()
    job.run("larger = empty(3000)")
    expect(page.locator("#groups tr").first).to_contain_text("2.93 GiB")
    assert page.evaluate("String(getSelection())") == "Sequential"
    job.end_with()


def test_the_debug_mode_hides_nothing_and_leaves_the_checkbox_alone(page):
    job = Job()
    job.run("mmgp.install(); empty(500); kept = empty(4); debug.start()")
    page.goto(job.serve())
    expect(page.locator("#groups tr")).to_contain_text(["4.00 MiB1"])
    press(page, "At the peak")
    expect(page.locator("#holders-note")).to_contain_text("500 MiB")
    for is_on in (True, False):
        page.set_checked("#debug", is_on)
        page.wait_for_timeout(2500)
        expect(page.locator("#debug")).to_be_checked(checked=is_on)
    job.end_with()


def test_a_leak_of_small_tensors_is_shown_with_its_line(page):
    job = Job()
    job.run("mmgp.install(); import threading; kept = []")
    job.run("def leak(): [(kept.append(empty(1e-5)), len(empty(50)), time.sleep(0.02)) for _ in range(9999)]")
    job.run("threading.Thread(target=leak, daemon=True).start()")
    page.goto(job.serve())
    expect(page.locator("#leaks tr")).to_contain_text([re.compile(r"iB/min.*tensors.py")])
    expect(page.locator("#leaks-note")).to_contain_text(re.compile(r"the GPU is full in [\d.]+ [hd]"))
    job.process.kill()


def test_on_a_phone_nothing_is_covered_or_too_wide_and_a_swipe_scrolls(new_context):
    job = Job(arguments=["--name=" + "x" * 300])
    job.run("mmgp.install(); model = tower(2, 8).cuda(); debug.name_models({'w' * 200: model}); debug.mark('p' * 200)")
    context = new_context(viewport={"width": 360, "height": 700}, is_mobile=True, has_touch=True)
    (page := context.new_page()).goto(job.serve())
    expect(page.locator("#models")).to_contain_text("www")
    expect(page.locator("#ram-legend")).to_contain_text("rest")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    chart, legend = (page.locator(each).bounding_box() for each in ("#chart", "#ram-legend"))
    assert legend["y"] >= chart["y"] + chart["height"]
    touch, start = context.new_cdp_session(page), min(chart["y"] + 100, 690)
    for kind, y in [
        ("touchStart", start),
        *(("touchMove", start - rise) for rise in range(20, 220, 20)),
        ("touchEnd", None),
    ]:
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 200, "y": y}] if y else []})
    eventually(lambda: page.evaluate("scrollY") > 100)
    expect(page.locator("#pause")).to_have_text("Pause")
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
