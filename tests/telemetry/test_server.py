import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import mmgp
from isolation import MACHINES, environment, environment_for, python
from jobs import Job, client, eventually, is_up, processes
from mmgp import protocol
from mmgp.sizes import MIB


def test_only_the_token_from_this_machines_names_gets_in(url):
    base, token = url.split("/?token=")
    browser = httpx.Client(base_url=base, trust_env=False, timeout=60)
    for path in (
        "/",
        "/?token=wrong",
        "/?token=é",
        "/api/processes",
        "/api/stream",
        "/metrics",
        "/openapi.json",
        "/main.js",
    ):
        assert browser.get(path).status_code == 401, path
    tunnel = {"Host": "localhost:9999"}
    entry = browser.get(f"/?token={token}", headers=tunnel)
    assert (entry.status_code, entry.headers["location"], "HttpOnly" in entry.headers["set-cookie"]) == (303, "/", True)
    page = browser.get("/", headers={**tunnel, "Origin": "http://localhost:9999"})
    assert (page.status_code, "default-src 'self'" in page.headers["content-security-policy"]) == (200, True)
    api = client(url)
    for headers in ({"Host": "localhost.example.org"}, {"Origin": "http://localhost:1"}, {"Origin": "null"}):
        assert api.get("/api/processes", headers=headers).status_code == 403, headers
    assert api.get("/api/processes", headers={"Authorization": f"bearer  {token}"}).status_code == 200
    assert "`mmgp dashboard` prints it again" in httpx.get(base, trust_env=False).text
    assert api.put("/api/processes/x/debug", content=b"." * 5000).status_code == 413
    assert api.get("/api/processes/x/series").status_code == 404
    assert "/api/processes/{process_id}/holders" in api.get("/openapi.json").json()["paths"]


def test_ports_reuse_and_stop(url, monkeypatch):
    port = httpx.URL(url).port
    with mmgp.dashboard.launch(None, False) as again, mmgp.dashboard.launch(port, False) as third:
        assert again.url == third.url == url
    assert is_up(url)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        with pytest.raises(OSError, match=f"Port {taken.getsockname()[1]} is taken"):
            mmgp.dashboard.serve(taken.getsockname()[1])
        monkeypatch.setattr(mmgp.dashboard, "DEFAULT_PORT", taken.getsockname()[1])
        monkeypatch.setenv("MMGP_RUNTIME_DIR", os.environ["MMGP_RUNTIME_DIR"] + "/other")
        with mmgp.dashboard.launch(None, False) as other:
            assert is_up(other.url)
    assert not is_up(other.url)
    with pytest.raises(ValueError, match="port must be"):
        mmgp.dashboard.serve("80")


def test_a_server_that_was_silent_once_can_still_be_joined(url, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(protocol, "connect", lambda path: None)
        second = mmgp.dashboard.launch(None, False)
    with (
        second,
        mmgp.dashboard.launch(None, False) as any_one,
        mmgp.dashboard.launch(httpx.URL(url).port, False) as first,
    ):
        assert (any_one.url, first.url) == (second.url, url)
        assert url != second.url
        assert is_up(url)


def test_missing_packages_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(mmgp.errors.UnavailableError, match=r"pip install uvicorn$"):
        mmgp.dashboard.serve()


@pytest.mark.parametrize(
    ("message", "named"),
    [
        (b"nonsense\n", "malformed"),
        (b'{"type": "samples", "samples": [{"a": 1}]}\n', "no time"),
        (b'{"type": "hello", "protocol": 9, "pid": 1, "command": "", "rank": null, "started": 0}\n', "protocol 9"),
        (
            b'{"type": "moments", "device": "ram", "moments": '
            b'[{"t": 0, "until": 0, "total": 0, "phase": "", "compressed": "AAAA"}]}\n',
            "damaged",
        ),
        (None, "over 64 MiB"),
    ],
)
def test_an_agent_that_talks_nonsense_is_marked(url, runtime_folder, message, named):
    with (
        protocol.listen(Path(runtime_folder, f"{os.getpid()}-odd.agent")) as listener,
        listener.accept()[0] as connection,
    ):
        connection.sendall(message or b"." * (protocol.LONGEST_MESSAGE + 2))
        assert named in eventually(lambda: processes(url, state="faulty"))[0]["problem"]


@pytest.mark.parametrize("machine", MACHINES)
def test_a_job_is_served_and_the_server_ends_with_it(machine):
    job = Job(machine)
    job.run("mmgp.install(); model = Outer(); debug.name_models({'a\"b\\n': model}); kept = model(8, 4)")
    api = client(url := job.serve())
    (process,) = eventually(lambda: [each for each in processes(url) if each["latest"].get("gpu0.live")])
    stalled = socket.create_connection(("127.0.0.1", httpx.URL(url).port))
    stalled.sendall(
        f"GET /api/stream?process={process['id']}&{url.split('?')[1]} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()
    )
    job.run("[(events.record('mark', '.' * 2000), time.sleep(0.0005)) for _ in range(4000)]; debug.mark('last')")
    path = f"/api/processes/{process['id']}"
    eventually(lambda: api.get(f"{path}/events?most=1").json()[0]["text"] == "last")
    views = eventually(lambda: api.get(f"{path}/holders").json()["views"])
    assert [(each["module"], each["bytes"]) for each in views[0]["groups"]] == [
        ("blocks.0", 8 * MIB),
        ("blocks.1", 4 * MIB),
    ]
    samples = [each for family in text_string_to_metric_families(api.get("/metrics").text) for each in family.samples]
    assert [(each.labels["model"], each.value) for each in samples if each.name == "mmgp_model_bytes"] == [
        ('a"b\n', 12 * MIB)
    ]
    assert api.get(f"{path}/report").json()["format"] == "mmgp-report"
    assert job.end_with() == ""
    eventually(lambda: not is_up(url))
    assert os.listdir(os.environ["MMGP_RUNTIME_DIR"]) in ([], ["dashboard.lock"])


def metrics(url, name):
    families = text_string_to_metric_families(client(url).get("/metrics").text)
    return [each for family in families for each in family.samples if each.name == name]


def test_the_metrics_of_a_job_that_pages_are_its_statistics():
    job = Job()
    job.run("mmgp.install(spill=True, vram_limit='64MiB'); from tensors import filled")
    job.run("held = filled(8, 0); held.data_ptr()")
    job.run("kept = [filled(8, seed) for seed in range(16)]; _ = [each.clone().shape for each in kept]")
    url = job.serve()

    def agrees():
        stats = json.loads(job.run("import json; print(json.dumps(mmgp.allocator.stats()))"))
        moved = {each.labels["direction"]: each.value for each in metrics(url, "mmgp_paging_moved_bytes_total")}
        return moved == {"out": stats["moved_out"], "in": stats["moved_in"]} and stats

    stats = eventually(agrees)
    assert min(stats["moved_in"], stats["paged_out"]) > 0
    assert [each.value for each in metrics(url, "mmgp_paged_out_bytes")] == [stats["paged_out"]]
    assert [each.value for each in metrics(url, "mmgp_fixed_bytes")] == [8 * MIB]
    (site,) = metrics(url, "mmgp_fixed_site_bytes")
    assert (site.labels["line"], site.value, "address" in site.labels["reason"]) == ("step2.py:1", 8 * MIB, True)
    parts = {each.labels["part"]: each.value for each in metrics(url, "mmgp_vram_bytes")}
    assert (parts["spilled"], parts["live"] + parts["spilled"]) == (stats["paged_out"], 17 * 8 * MIB)
    job.run("del held")
    eventually(lambda: not metrics(url, "mmgp_fixed_site_bytes"))
    job.end_with()


@pytest.mark.parametrize("machine", MACHINES)
def test_without_install_it_watches_pytorchs_allocator(machine):
    job = Job(machine)
    url = job.serve()
    job.run("kept = empty(30)")
    assert eventually(
        lambda: [each for each in processes(url, allocator="pytorch") if each["latest"].get("gpu0.live") == 30 * MIB]
    )
    assert job.end_with() == ""


@pytest.mark.parametrize(("end", "state"), [("empty(900)", "failed"), ("import os; os.kill(os.getpid(), 9)", "killed")])
def test_after_a_crash_it_stays_as_long_as_it_says(end, state):
    job = Job(MMGP_DASHBOARD_STAY=12)
    job.run("mmgp.install(vram_limit='100MiB')")
    url = job.serve()
    eventually(lambda: processes(url, state="running"))
    assert f"stays for 12 seconds, at {url}" in job.end_with(end)
    assert eventually(lambda: processes(url, state=state))
    eventually(lambda: not is_up(url))


def test_the_command_shows_a_failure_of_a_process_that_died_unwatched(runtime_folder):
    job = Job()
    job.run("mmgp.install(vram_limit='100MiB'); exec('try: empty(200)\\nexcept RuntimeError: kept = Outer()(60)')")
    eventually(
        lambda: any(b"out_of_memory" in each.read_bytes() for each in Path(runtime_folder).glob("*.post-mortem"))
    )
    job.end_with("import os; exec('try: empty(70)\\nfinally: os._exit(1)')")
    command = subprocess.Popen(
        [sys.executable, "-m", "mmgp", "dashboard", "--port", "0"], env=environment(), stdout=subprocess.PIPE, text=True
    )
    try:
        url = command.stdout.readline().split()[-1]
        (process,) = eventually(lambda: processes(url, state="gone"))
        failure = client(url).get(f"/api/processes/{process['id']}/holders").json()["views"][-1]
        assert (failure["when"], failure["requested"], failure["groups"][0]["model"]) == ("failure", 70 * MIB, "Outer")
        assert client(url).get(f"/api/processes/{process['id']}/report").json()["failures"]
    finally:
        command.terminate()
    assert (command.wait(), is_up(url)) == (0, False)


def test_the_ranks_of_torchrun_share_one_dashboard_and_write_a_trace_each(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, mmgp, pathlib, jobs\n"
        "jobs.empty(4)\n"
        "url, folder = mmgp.dashboard.serve().url, pathlib.Path(__file__).parent\n"
        "jobs.eventually(lambda: {each['rank'] for each in jobs.client(url).get('/api/processes').json()} == {0, 1})\n"
        "(folder / f'url{os.environ[\"RANK\"]}').write_text(url)\n"
    )
    env = environment_for("simulated")
    env["PYTHONPATH"] += os.pathsep + str(Path(__file__).parent)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    result = python(
        *torchrun,
        "-m",
        "--",
        "mmgp",
        "run",
        "--dashboard",
        "--record",
        tmp_path / "t.trace",
        tmp_path / "job.py",
        env=env,
    )
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "url0").read_text() == (tmp_path / "url1").read_text()
    assert sorted(path.name for path in tmp_path.glob("*.trace")) == ["t.rank0.trace", "t.rank1.trace"]
