"""What the server says of jobs that have failed, been killed or been stopped, and of its own end."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from isolation import environment, python
from jobs import Job, client, eventually, is_up, processes, the_ended
from mmgp.protocol import leases
from mmgp.sizes import MIB

STORED = Path(__file__).with_name("stored")


def get(url, process, route):
    response = client(url).get(f"/api/processes/{process['id']}/{route}")
    assert response.is_success, response.text
    return response.json()


def test_a_worker_that_fails_in_its_first_second_has_a_gpu_holders_and_a_report(url):
    Job().end_with("import os; mmgp.install(vram_limit='100MiB'); kept = Outer()(60); fail(70); os._exit(1)")
    (process,) = eventually(
        lambda: [each for each in processes(url) if each["failed_at"] and each["state"] != "running"]
    )
    scene = get(url, process, "scene")
    assert (scene["gpu"], scene["sample"]["gpu0.live"], scene["when"]) == ("gpu0", 60 * MIB, "failure")
    assert [(each["name"], each["bytes"]) for each in scene["view"]["models"]] == [("Outer", 60 * MIB)]
    assert [each["requested"] for each in get(url, process, "report")["failures"]] == [70 * MIB]


def test_a_killed_jobs_end_is_that_of_its_tiles_and_its_report_has_its_last_failure(url, tmp_path):
    job = Job()
    job.run("mmgp.install(vram_limit='900MiB'); kept = [empty(130)]")
    (process,) = eventually(lambda: [each for each in processes(url) if each["latest"].get("gpu0.live")])
    assert get(url, process, "report")["failures"] == []
    job.end_with("import os; kept.append(empty(600)); fail(300); os.kill(os.getpid(), 9)")
    eventually(lambda: [each for each in processes(url, state="killed") if each["failed_at"]])
    scene, report = get(url, process, "scene?when=now"), get(url, process, "report")
    assert scene["view"]["total"] == scene["sample"]["gpu0.live"] == report["live"][0]["total"] == 730 * MIB
    (tmp_path / "report.json").write_text(json.dumps(report))
    command = [sys.executable, "-m", "mmgp.allocator.debug", "summary", tmp_path / "report.json"]
    assert "asking for 300.00 MiB" in subprocess.check_output(command, env=environment(), text=True)


def test_an_exception_and_a_stop_are_told_from_a_success(url):
    jobs = good, bad, stopped = Job("any"), Job("any"), Job("any")
    for job in jobs:
        job.run("from mmgp import agent; agent.start()")
    eventually(lambda: len([each for each in processes(url) if each["latest"]]) == 3)
    good.end_with(), bad.end_with("raise KeyError('no such batch')")
    stopped.process.send_signal(signal.SIGSTOP)
    try:
        assert eventually(lambda: processes(url, state="failed"))[0]["error"] == "KeyError: 'no such batch'"
        assert eventually(lambda: processes(url, state="finished", error="", silent_s=0))[0]["pid"] == good.pid
        (silent,) = eventually(lambda: [each for each in processes(url, pid=stopped.pid) if each["silent_s"]])
        assert get(url, silent, "report?kind=ram")["format"] == "mmgp-report"
    finally:
        stopped.process.send_signal(signal.SIGCONT)
    eventually(lambda: processes(url, state="running", silent_s=0))
    stopped.end_with()


WORKER = "import multiprocessing; worker = multiprocessing.get_context('fork').Process(target=lambda: (wait(), {}))"


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("exec('try: 1 / 0\\nexcept Exception: sys.exit(1)')", "ZeroDivisionError: division by zero"),
        ("sys.exit(3)", "SystemExit: 3"),
        ("sys.exit(0)", ""),
        ("exit(4)", "SystemExit: 4"),
        ("quit(code='no data')", "SystemExit: no data"),
        ("exit()", ""),
        ("error = ValueError('bad'); error.__notes__ = ['in batch 3']; raise error", "ValueError: bad"),
        (WORKER.format("None"), ""),
        (WORKER.format("sys.exit(2)"), "SystemExit: 2"),
        (f"agent.ENDING.watch(); exec('try: exit(1)\\nexcept SystemExit: pass'); {WORKER.format('None')}", ""),
    ],
)
def test_each_way_to_exit_has_its_state(url, code, error):
    job = Job("any")
    job.run("from mmgp import agent; wait = lambda: (agent.start(), eventually(lambda: agent.start()._links))")
    job.end_with(f"{code}; worker.start(); worker.join()" if "worker" in code else f"wait(); {code}")
    process = the_ended(url)
    assert (process["state"], process["error"]) == ("failed" if error else "finished", error)


FROZEN = "import dataclasses\n@dataclasses.dataclass(frozen=True)\nclass Bad(Exception): index: int\n"


@pytest.mark.parametrize(
    ("file", "code", "status", "error"),
    [
        ("__main__.py", "raise SystemExit(5)", 5, "SystemExit: 5"),
        ("__main__.py", "raise SystemExit(0)", 0, ""),
        ("__main__.py", "try: exit(1)\nexcept SystemExit: pass", 0, ""),
        ("__main__.py", "agent.ending._SECONDS_TO_EXIT = 0; exit(6)", 6, "SystemExit: 6"),
        ("__main__.py", f"{FROZEN}raise Bad(7)", 1, "Bad: 7"),
        ("__init__.py", "raise SystemExit('no data')", 1, "SystemExit: no data"),
    ],
)
def test_mmgp_run_knows_how_its_program_has_ended(url, tmp_path, file, code, status, error):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / file).write_text(
        f"import time\nfrom mmgp import agent\nwhile not agent.start()._links: time.sleep(0.05)\n{code}\n"
    )
    assert python("-m", "mmgp", "run", "-m", "job", cwd=tmp_path).returncode == status
    process = the_ended(url)
    assert (process["state"], process["error"]) == ("failed" if error else "finished", error)


def test_a_burst_of_caught_errors_loses_no_peak_and_the_holders_are_the_present_ones(url):
    job = Job()
    job.run("mmgp.install(vram_limit='400MiB'); kept = [empty(10)]")
    (process,) = eventually(lambda: [each for each in processes(url) if each["latest"].get("gpu0.live")])
    job.run("empty(300); [fail(900) for _ in range(400)]; kept.append(empty(20)); time.sleep(0.2)")
    totals = {each["when"]: each["total"] // MIB for each in get(url, process, "holders")["views"]}
    assert totals == {"now": 30, "peak": 310, "failure": 10}
    job.end_with()


def test_a_post_mortem_file_of_protocol_1_opens_whole(url, runtime_folder):
    shutil.copy(STORED / "protocol-1.post-mortem", Path(runtime_folder, "1-stored.post-mortem"))
    (process,) = eventually(lambda: processes(url, state="gone", command="train.py"))
    holdings = get(url, process, "holders")
    views = {each["when"]: each for each in holdings["views"]}
    assert [(each["module"], each["bytes"] // MIB) for each in views["peak"]["groups"]] == [
        ("blocks.0", 200),
        ("blocks.1", 100),
    ]
    assert (views["failure"]["requested"], views["failure"]["models"][0]["bytes"]) == (300 * MIB, 120 * MIB)
    assert (views["now"]["total"], views["now"]["phase"], len(holdings["maps"])) == (120 * MIB, "denoise", 1)
    stored = [json.loads(line) for line in (STORED / "protocol-1.post-mortem").read_bytes().splitlines()]
    assert [get(url, process, "report")] == [each["report"] for each in stored if each["type"] == "report"]
    scene = get(url, process, "scene?points=100")
    assert ([each["kind"] for each in scene["events"]["events"]], scene["when"]) == (["mark", "oom"], "failure")
    assert [scene["series"]["samples"]] == [each["samples"] for each in stored if each["type"] == "samples"]


def test_a_post_mortem_file_that_ends_in_a_part_of_a_line_keeps_the_rest(url, runtime_folder):
    cut = (STORED / "protocol-1.post-mortem").read_bytes() + b'{"type": "failure", "vi'
    Path(runtime_folder, "draft").write_bytes(cut)
    Path(runtime_folder, "draft").rename(Path(runtime_folder, "1-cut.post-mortem"))
    assert eventually(lambda: processes(url, state="gone"))[0]["failed_at"]


@pytest.mark.parametrize("text", ["inf", "nan", "1e400", "-5", "soon"])
def test_any_length_of_stay_gives_a_time(monkeypatch, text):
    monkeypatch.setenv("MMGP_DASHBOARD_STAY", text)
    assert math.isfinite(leases.seconds_after_a_crash())
    assert "inf" not in leases.stay_notice("")


def start_command():
    command = [sys.executable, "-m", "mmgp", "dashboard", "--port", "0"]
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen(command, env=environment(MMGP_DASHBOARD_STAY=600), text=True, **pipes)
    url = process.stdout.readline().split()[-1]
    eventually(lambda: is_up(url))
    return process, url


def test_closing_the_commands_terminal_is_no_crash():
    command, url = start_command()
    command.send_signal(signal.SIGHUP)
    assert (command.communicate(timeout=60)[1], command.returncode, is_up(url)) == ("", 0, False)


def test_the_command_notices_its_servers_death(runtime_folder):
    command, _ = start_command()
    for each in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if {b"mmgp_dashboard", runtime_folder.encode()} <= {
                os.path.dirname(word) or word for word in each.read_bytes().split(b"\0")
            }:
                os.kill(int(each.parent.name), signal.SIGKILL)
        except OSError:
            continue
    assert ("the server has ended" in command.communicate(timeout=60)[1], command.returncode) == (True, 1)
