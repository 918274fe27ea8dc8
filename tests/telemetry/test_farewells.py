"""A job that has exited is not called killed, however late the server or the agent is."""

import asyncio
import socket

import pytest

from jobs import Job, eventually, processes, the_ended
from mmgp import protocol
from mmgp.agent import link
from mmgp_dashboard.hub import Hub

HELLO = {"type": "hello", "protocol": protocol.VERSION, "pid": 1, "command": "train.py", "rank": None, "started": 0}
SAMPLES = [{"type": "samples", "samples": [{"t": second}]} for second in range(50)]
BYE = {"type": "bye", "error": "SystemExit: 4"}


@pytest.fixture
def job(url):
    """A job whose agent the server has heard."""
    job = Job("any")
    job.run("from mmgp import agent; agent.start()")
    eventually(lambda: [each for each in processes(url) if each["latest"]])
    return job


@pytest.fixture
def hub(tmp_path):
    return Hub(tmp_path)


@pytest.fixture
def hear(hub, tmp_path, monkeypatch):
    """Has the hub listen to an agent that says some messages, and leaves after that many turns of the event loop."""

    async def listen(messages, turns, asks):
        theirs, ours = socket.socketpair()
        monkeypatch.setattr(protocol, "connect", lambda path: ours)
        theirs.sendall(b"".join(map(protocol.encode, messages)))
        listening = asyncio.create_task(hub._listen(tmp_path / "job.agent"))
        while turns and "job" not in hub.processes:
            await asyncio.sleep(0)
        for _ in range(turns):
            await asyncio.sleep(0)
        theirs.close()
        while not listening.done():
            if asks and "job" in hub.processes:
                hub.processes["job"].send({"type": "holders"})
            await asyncio.sleep(0)
        listening.result()
        return hub.processes.get("job")

    return lambda messages, turns=0, asks=False: asyncio.run(listen(messages, turns, asks))


@pytest.mark.parametrize("asks", [False, True])
@pytest.mark.parametrize("turns", [0, 1, 10])
def test_a_request_that_comes_too_late_loses_nothing_that_was_said(hear, turns, asks):
    process = hear([HELLO, *SAMPLES, BYE], turns, asks)
    assert (process.state, process.error, len(process.history.samples)) == ("failed", "SystemExit: 4", 50)


def test_a_job_that_leaves_without_a_farewell_is_killed_and_keeps_its_samples(hear):
    process = hear([HELLO, *SAMPLES], asks=True)
    assert (process.state, len(process.history.samples)) == ("killed", 50)


def test_a_connection_that_was_never_accepted_does_not_tell_how_the_job_has_ended(hear):
    assert hear([]).state == "gone"
    hear([HELLO, BYE])
    process = hear([])
    assert (process.state, process.error) == ("failed", "SystemExit: 4")


@pytest.mark.parametrize("was_heard", [False, True])
def test_a_killed_job_whose_listener_is_the_last_to_close_is_still_killed(hear, tmp_path, was_heard):
    (tmp_path / "job.agent").touch()
    if was_heard:
        assert hear([HELLO, *SAMPLES]).state == "killed"
    assert hear([]).state == "killed"


def test_a_job_that_has_dropped_the_server_is_running_again_before_it_answers(url, job):
    job.run("agent.start()._admit = lambda: time.sleep(0.1); agent.start()._links[0].connection.shutdown(2)")
    assert eventually(lambda: [each for each in processes(url, state="running") if each["silent_s"]])
    job.end_with()
    assert eventually(lambda: processes(url, state="gone"))[0]["pid"] == job.pid


def test_over_tcp_the_agent_stays_until_the_reader_has_hung_up():
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as reader:
        leaving = link.Link(listener.accept()[0])
        leaving.send(BYE)
        assert not leaving.finish()
        reader.sendall(protocol.encode({"type": "holders"}))
        assert not leaving.finish()
        reader.settimeout(60)
        assert b"".join(iter(lambda: reader.recv(4096), b"")) == protocol.encode(BYE)
    eventually(leaving.finish)
    leaving.close()


@pytest.mark.parametrize("backlog", [0, 2 << 20])
def test_an_agent_that_is_too_slow_for_the_exit_still_says_farewell(url, job, backlog):
    job.run("stuck = []; agent.start()._tick = lambda: (stuck.append(True), time.sleep(60)); eventually(lambda: stuck)")
    padded = f"""b'{{"type": "pages", "maps": []' + b' ' * {backlog} + b'}}\\n'"""
    job.end_with(f"agent.start()._links[0].unsent += {padded}; sys.exit(3)")
    process = the_ended(url)
    assert (process["state"], process["error"]) == ("failed", "SystemExit: 3")
