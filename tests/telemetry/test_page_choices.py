"""The page in Chromium shows the job, the GPU and the time that were picked, and nothing of any other."""

import json
import os
import re
import signal
import time

from playwright.sync_api import expect

from browsing import Tunnel, chart_range, drag, expect_pressed, pick, point_at, press
from jobs import Job, eventually, processes


def wait_for_a_sample(job, url):
    """Returns the time, since the epoch, of a sample that is taken after this call."""
    asked = time.time()
    (process,) = eventually(
        lambda: [
            each for each in processes(url, pid=job.pid) if each["started"] + each["latest"].get("t", 0) > asked + 1
        ]
    )
    return process["started"] + process["latest"]["t"]


def test_any_past_moment_has_its_own_holders_events_and_report(page, url):
    job = Job(STAND_IN_VRAM_MIB=4096)
    job.run("mmgp.install(); base = empty(10); debug.mark('first'); exec('with debug.tag(\"early\"): empty(2038)')")
    before = wait_for_a_sample(job, url)
    wait_for_a_sample(job, url)
    second = float(job.run("debug.mark('second'); exec('with debug.tag(\"late\"): empty(1014)'); print(time.time())"))
    wait_for_a_sample(job, url)
    after = wait_for_a_sample(job, url)
    job.run("debug.mark('third'); fail(9000)")
    page.goto(url)
    expect(page.locator("#failure")).to_be_visible()
    expect_pressed(page, "Now")
    press(page, "At the peak")
    expect(page.locator("#holders-note")).to_contain_text("2.00 GiB")

    def shows_the_second_peak():
        expect(page.locator("#holders-note")).to_contain_text(re.compile("1.00 GiB .* in second"))
        expect(page.locator("#groups tr").first).to_contain_text("late")
        expect(page.locator("#events tr")).to_contain_text(["second"])
        expect(page.locator("#events tr")).to_have_count(1)
        expect(page.locator("#failure")).to_be_hidden()

    press(page, "Pause")
    expect_pressed(page, "Resume")
    drag(page, point_at(page, before + 0.2), point_at(page, after - 0.2))
    shows_the_second_peak()
    zoomed = chart_range(page)
    page.reload()
    shows_the_second_peak()
    assert chart_range(page) == zoomed
    with page.expect_download() as download:
        press(page, "Download report")
    report = json.loads(download.value.path().read_text())
    assert ([each["name"] for each in report["phases"]], report["failures"]) == (["second"], [])

    page.mouse.dblclick(*point_at(page, second))
    expect(page.locator("#pause")).to_have_text("Pause")
    expect(page.locator("#failure")).to_be_visible()
    press(page, "Pause")
    expect_pressed(page, "Resume")
    page.mouse.click(*point_at(page, second))
    shows_the_second_peak()
    job.end_with()


def test_a_picked_job_survives_a_reload_a_lost_connection_and_many_tabs(new_context, url):
    words = [f"--option{number}=value" for number in range(20)]
    jobs = {mib: Job(arguments=[*words, "--seed", str(mib), *words]) for mib in (111, 222)}
    for mib, job in jobs.items():
        job.run(f"mmgp.install(); kept = empty({mib})")
    context, tunnel = new_context(), Tunnel(url)
    (page := context.new_page()).goto(tunnel.url)
    for mib in (222, 111):
        expect(page.locator("#process")).to_contain_text(f"--seed {mib}")
        pick(page, jobs[mib])
        expect(page.locator("#tiles")).to_contain_text(f"Live{mib} MiB")
    page.reload()
    expect(page.locator("#tiles")).to_contain_text("Live111 MiB")

    tunnel.cut()
    expect(page.locator("#notice")).to_contain_text("keeps trying")
    pick(page, jobs[222])
    expect(page.locator("#tiles")).to_be_hidden()
    tunnel.is_cut = False
    expect(page.locator("#tiles")).to_contain_text("Live222 MiB")
    assert page.evaluate("Math.max(...document.querySelector('#chart').data[0].y)") == 222 / 1024

    for _ in range(7):
        (tab := context.new_page()).goto(page.url)
        expect(tab.locator("#tiles")).to_contain_text("Live222 MiB")
    pick(tab, jobs[111])
    expect(tab.locator("#tiles")).to_contain_text("Live111 MiB")
    tab.goto(page.url.partition("#")[0] + "#job=1-unknown&range=x_y&span=-1")
    expect(tab.locator("#notice")).to_contain_text("not known")
    expect(tab.locator("#tiles")).to_be_hidden()
    for job in jobs.values():
        job.end_with()


def test_a_failure_stands_under_its_own_gpus_tiles_and_takes_over_only_if_it_is_fatal(page, url):
    job = Job(STAND_IN_DEVICES=2)
    job.run("mmgp.install(); kept = [empty(100, 'cuda:0'), empty(700, 'cuda:1')]")
    page.goto(url)
    expect(page.locator("#tiles")).to_contain_text("Live100 MiB")
    job.run("fail(500, 'cuda:1')")
    expect(page.locator("#failure")).to_contain_text("GPU 1")
    expect_pressed(page, "Now"), expect_pressed(page, "GPU 0")
    expect(page.get_by_role("button", name="At the failure")).to_have_count(0)
    press(page, "Show who held it")
    expect(page.locator("#holders-note")).to_contain_text("700 MiB")
    page.reload()
    expect(page.locator("#tiles")).to_contain_text("Live700 MiB")

    page.goto(url)
    expect(page.locator("#tiles")).to_contain_text("Live100 MiB")
    job.end_with("empty(600, 'cuda:1')")
    expect_pressed(page, "At the failure"), expect_pressed(page, "GPU 1")
    expect(page.locator("#badges")).to_contain_text("failed")
    expect(page.locator("#notice")).to_contain_text("OutOfMemoryError")
    page.clock.set_fixed_time(time.time() + 86_400)
    page.reload()
    expect(page.locator("#failure")).to_contain_text(str(time.localtime().tm_year))


def test_the_filter_searches_every_event(page, url):
    job = Job("any")
    job.run("from mmgp import agent; events.start(); events.record('mark', 'the Needle')")
    job.run("[events.record('mark', f'hay {number}') for number in range(9000)]; agent.start()")
    page.goto(url)
    expect(page.locator("#events-note")).to_have_text("the latest 200 of 9,001")
    page.fill("#filter", "needle MARK")
    expect(page.locator("#events tr")).to_have_text([re.compile("the Needle")])
    job.end_with()


def test_a_healthy_job_is_not_called_crashed_and_a_stopped_one_not_live(page):
    starter, healthy = Job("any", MMGP_DASHBOARD_STAY="inf"), Job("any")
    healthy.run("from mmgp import agent; agent.start()")
    page.goto(starter.serve())
    server = int(starter.run(f"print(open('/proc/self/task/{starter.pid}/children').read().split()[0])"))
    try:
        pick(page, healthy)
        starter.process.kill()
        expect(page.locator("#notice")).to_contain_text("This dashboard ends at")
        expect(page.locator("#badges")).to_have_text("running")
        expect(page.locator("#tiles")).to_contain_text("RAM")
        expect(page.locator("body")).not_to_contain_text("crash")
        healthy.process.send_signal(signal.SIGSTOP)
        expect(page.locator("#badges")).to_have_text("not responding")
        expect(page.locator("#tiles-note")).to_contain_text("As of")
    finally:
        healthy.process.kill()
        os.kill(server, signal.SIGKILL)
