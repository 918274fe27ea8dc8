"""What differs between systems. It needs no torch and no native library, so it also runs with scripts/wine-python."""

import contextlib
import json
import os
import selectors
import socket
import subprocess
import sys
import threading
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

import mmgp
from mmgp import private_folder, protocol
from mmgp._telemetry import stacks
from mmgp.protocol import files, leases, tcp
from mmgp.protocol.wide_selector import WideSelector
from mmgp.sizes import MIB

IS_WINDOWS = sys.platform == "win32"
PLAINLY = {"timeout": 60, "trust_env": False, "verify": False}  # There is no TLS, and certificates are slow to load.
JOB = """
import os, signal, sys, time, mmgp
from mmgp import agent, protocol
for line in sys.stdin:
    exec(line)
    print("done", flush=True)
"""
CTRL_C = "os.kill(0, signal.CTRL_C_EVENT if os.name == 'nt' else signal.SIGINT)"  # For its whole console, or group.


class Job:
    def __init__(self, python):
        apart = {"creationflags": subprocess.CREATE_NO_WINDOW} if IS_WINDOWS else {"start_new_session": True}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        self.process = subprocess.Popen([python, "-c", JOB], env=env, text=True, **pipes, **apart)
        self.pid = int(self.run("print(os.getpid())"))

    def run(self, code):
        """Returns the last word that it prints."""
        print(code, file=self.process.stdin, flush=True)
        words = [""]
        while (line := self.process.stdout.readline()) != "done\n":
            assert line, self.process.stderr.read()
            words += line.split()
        return words[-1]

    def end_with(self, code="pass"):
        """Returns its standard error."""
        return self.process.communicate(code + "\n", timeout=30)[1]


@pytest.fixture
def start_job():
    with contextlib.ExitStack() as stack:

        def start(python=sys.executable):
            job = Job(python)
            stack.callback(job.process.wait)
            stack.callback(job.process.kill)
            return job

        yield start


def eventually(look):
    end = time.monotonic() + 30
    while not (answer := look()):
        assert time.monotonic() < end, "it did not happen"
        time.sleep(0.05)
    return answer


def get(url, path):
    base, token = url.split("/?token=")
    return httpx.get(base + path, headers={"Authorization": f"Bearer {token}"}, **PLAINLY)


def states(url):
    return {each["pid"]: each["state"] for each in get(url, "/api/processes").json()}


def is_free(url):
    with contextlib.suppress(OSError), protocol.TRANSPORT.listen_on_port(httpx.URL(url).port):
        return True
    return False


def call(path, words=b""):
    caller = socket.create_connection(("127.0.0.1", json.loads(path.read_bytes())["port"]), timeout=30)
    caller.sendall(words)
    return caller


def heard_by(caller):
    with caller, contextlib.suppress(ConnectionError):
        return caller.recv(100)
    return b""


def test_an_agent_on_tcp_is_read_by_the_owner_of_its_secret_alone(start_job, tmp_path):
    job = start_job()
    job.run("from mmgp.protocol import tcp; protocol.listen, protocol.TRANSPORT.acceptor = tcp.listen, tcp.acceptor")
    job.run("tcp._SECONDS_FOR_A_CALL = 3; agent.start()")
    (path,) = protocol.folder().glob("*.agent")
    silent = [call(path, b"." * (number % 2)) for number in range(tcp._MOST_CALLERS + 10)]
    with tcp.connect(path) as reader, reader.makefile("rb") as lines:
        reader.settimeout(30)
        assert json.loads(lines.readline())["pid"] == job.pid
        address = json.loads(path.read_bytes())
        for words in (b'{"type": "debug", "on": true}\n' * 3, bytes.fromhex(address["secret"]) * 2):
            assert heard_by(call(path, words)) == b""
        (forged := tmp_path / "forged").write_text(json.dumps({**address, "secret": "00" * 32}))
        assert tcp.connect(forged) is None
        assert {heard_by(each) for each in silent} == {b""}
        reader.sendall(b'{"type": "report", "kind": "ram"}\n')
        report = next(each for each in map(json.loads, lines) if each["type"] == "report")["report"]
        assert (report["min_bytes"], report["process"]["resident"] > MIB) == (2 * MIB, True)
    assert (job.end_with(), path.exists()) == ("", False)


def test_silent_callers_are_bounded_and_a_slow_one_gets_in(tmp_path):
    with tcp.listen(path := tmp_path / "a.agent") as listener, contextlib.ExitStack() as stack:
        acceptor, number = tcp.acceptor(listener, path), b"n" * 32
        for _ in range(tcp._MOST_CALLERS + 10):
            slow = stack.enter_context(call(path, number))
            assert list(acceptor.admit()) == []
        assert len(acceptor.sockets) == 1 + tcp._MOST_CALLERS
        slow.sendall(tcp._sign(tcp._read(path)[1], b"call", number) + b"word")
        (admitted,) = eventually(lambda: list(acceptor.admit()))
        assert heard_by(admitted) == b"word"
        for each in acceptor.sockets:
            each.close()


@pytest.mark.parametrize("echoes", [True, False])
def test_a_stranger_on_a_dead_agents_port_is_not_trusted_and_learns_no_secret(tmp_path, monkeypatch, echoes):
    monkeypatch.setattr(tcp, "_SECONDS_FOR_AN_ANSWER", 30 if echoes else 0.5)
    tcp.listen(path := tmp_path / "a.agent").close()
    port, secret = tcp._read(path)
    with socket.create_server(("127.0.0.1", port)) as stranger, ThreadPoolExecutor() as pool:
        result = pool.submit(tcp.connect, path)
        with stranger.accept()[0] as caller:
            heard = caller.recv(1000)
            caller.sendall(heard[32:] * echoes)
            assert result.result() is None
    assert (secret in heard, secret.hex().encode() in heard, path.exists()) == (False, False, not echoes)


@pytest.mark.parametrize("transport", [tcp, protocol.TRANSPORT], ids=["tcp", "own"])
def test_stale_files_go_at_once_and_living_ones_stay(transport, monkeypatch):
    monkeypatch.setattr(protocol, "TRANSPORT", transport)
    place = protocol.folder()
    with transport.listen(place / "99999998-living.agent"):
        transport.listen(place / "99999999-dead.agent").close()
        (place / "99999999-broken.agent").write_text("[]")
        (old := place / "1-old.post-mortem").touch()
        os.utime(old, (1e9, 1e9))
        start = time.monotonic()
        protocol.tidy(place)
        assert (os.listdir(place), time.monotonic() - start < 1.5) == (["99999998-living.agent"], True)


def test_a_file_that_is_open_for_a_moment_is_replaced_and_removed(tmp_path):
    (path := tmp_path / "file").write_text("old")
    (draft := tmp_path / "draft").write_text("new")
    threading.Timer(0.02, path.open("rb").close).start()
    files.replace(draft, path)
    assert path.read_text() == "new"
    threading.Timer(0.02, path.open("rb").close).start()
    files.remove(path)
    assert not path.exists()


@pytest.mark.skipif(IS_WINDOWS, reason="making a link takes a privilege there")
def test_a_link_to_a_private_folder_is_not_private(tmp_path):
    private_folder.make(tmp_path / "own")
    (tmp_path / "link").symlink_to(tmp_path / "own")
    private_folder.make(tmp_path / "link")
    assert [private_folder.is_private(tmp_path / name) for name in ("own", "link")] == [True, False]


def test_the_folder_is_made_private_and_an_open_one_is_refused(tmp_path, monkeypatch):
    shared = tmp_path / "shared"
    if IS_WINDOWS:
        from mmgp.private_folder import windows_access

        with monkeypatch.context() as patch:
            patch.setattr(windows_access, "_SYSTEM", "S-1-1-0")  # Everyone.
            windows_access.make_private_folder(shared)
    else:
        shared.mkdir()
        shared.chmod(0o755)
    monkeypatch.setenv("MMGP_RUNTIME_DIR", str(shared))
    with pytest.raises(PermissionError, match="yours alone"):
        protocol.folder()
    monkeypatch.setenv("MMGP_RUNTIME_DIR", str(shared / "né"))
    assert protocol.folder() == shared / "né"
    if IS_WINDOWS:
        monkeypatch.delenv("MMGP_RUNTIME_DIR")
        monkeypatch.setenv("LOCALAPPDATA", str(shared))
        assert protocol.folder().parent == shared


def test_the_dashboard_shows_a_job_is_reused_and_frees_its_port(start_job):
    job = start_job()
    url = job.run("handle = mmgp.dashboard.serve(0)")
    again = mmgp.dashboard.launch(None, open_browser=False)  # The server is still starting.
    assert again.url == url
    eventually(lambda: states(url) == {job.pid: "running"})
    assert get(url, "/main.js").headers["content-type"].startswith("text/javascript")
    assert (job.end_with(), is_free(url)) == ("", False)
    with leases.lock(protocol.folder()):  # As the last one leaves, another comes.
        again._leave(leases.BYE)
        time.sleep(0.5)
        latecomer = mmgp.dashboard._join(protocol.folder(), None)
    with again._lease, latecomer:
        eventually(lambda: states(url) == {job.pid: "finished"})
    assert is_free(url)
    assert os.listdir(protocol.folder()) in ([], ["dashboard.lock"])
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="is taken"):
        mmgp.dashboard.launch(taken.getsockname()[1], open_browser=False)


def test_from_a_virtual_environment_it_survives_ctrl_c_and_a_crash(start_job, monkeypatch, tmp_path):
    monkeypatch.setenv("MMGP_DASHBOARD_STAY", "5")
    venv.create(tmp_path, symlinks=not IS_WINDOWS)
    job = start_job(tmp_path / ("Scripts/python.exe" if IS_WINDOWS else "bin/python"))
    assert (job.pid != job.process.pid) == IS_WINDOWS
    url = job.run("handle = mmgp.dashboard.serve(0)")
    eventually(lambda: states(url) == {job.pid: "running"})
    job.run(f"heard = []; signal.signal(signal.SIGINT, lambda *unused: heard.append(1)); {CTRL_C}")
    eventually(lambda: job.run("print(len(heard))") == "1")
    job.end_with("os._exit(1)")
    eventually(lambda: states(url) == {job.pid: "killed"})
    eventually(lambda: not list(protocol.folder().glob("*.agent")))
    eventually(lambda: is_free(url))


def test_the_wide_selector_sees_more_sockets_than_select_takes(monkeypatch):
    def limited(self, readers, *others, real=selectors.SelectSelector._select):  # Some builds raise the limit.
        assert len(readers) <= 512
        return real(*[self] * IS_WINDOWS, readers, *others)

    monkeypatch.setattr(selectors.SelectSelector, "_select", limited)
    with WideSelector() as selector, contextlib.ExitStack() as stack:
        pairs = [[stack.enter_context(end) for end in socket.socketpair()] for _ in range(270)]
        for end in (end for pair in pairs for end in pair):
            selector.register(end, selectors.EVENT_READ)
        assert selector.select(0) == []
        for pair in (pairs[0], pairs[-1]):
            pair[0].send(b".")
        eventually(lambda: {key.fileobj for key, _ in selector.select(1)} == {pairs[0][1], pairs[-1][1]})


def test_process_ram_follows_an_allocation():
    """It takes a new process, because malloc may keep the block if earlier tests left a hole for it."""
    code = """
import json
from mmgp.allocator.events import process_ram
before, block, during = process_ram(), b"." * (128 << 20), process_ram()
del block
print(json.dumps([before, during, process_ram()]))
"""
    env = {**os.environ, "PYTHONPATH": str(Path(mmgp.__file__).parents[1])}
    before, during, after = json.loads(subprocess.check_output([sys.executable, "-c", code], env=env))
    for name in ("ram_private", "ram_resident"):
        assert during[name] - before[name] == pytest.approx(128 * MIB, rel=0.2)
        assert during[name] - after[name] == pytest.approx(128 * MIB, rel=0.2)
    assert 0 < during["ram_private"] <= during["ram_resident"]


def test_frames_are_told_apart_however_a_path_is_spelled():
    spell = str.swapcase if IS_WINDOWS else str
    own = stacks._frame(spell(str(Path.cwd() / "job.py")), "main", 1)
    assert own == (f"{spell('job.py')}:1 in main", False, False)
    assert [stacks._frame(spell(each.__file__), "f", 1).is_framework for each in (json, mmgp)] == [True, True]
    assert stacks._frame(httpx.__file__, "f", 1) == (f"{Path('httpx', '__init__.py')}:1 in f", False, True)
