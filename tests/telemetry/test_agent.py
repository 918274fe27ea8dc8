import json
import os
import socket
import stat
from pathlib import Path

import pytest
import torch

import mmgp
from isolation import in_child
from jobs import eventually
from mmgp import agent, protocol
from mmgp.agent import sampler, service
from mmgp.allocator import events
from mmgp.sizes import MIB
from tensors import empty


def connect():
    (path,) = protocol.folder().glob("*.agent")
    connection = protocol.connect(path)
    connection.settimeout(60)
    return connection, map(json.loads, connection.makefile())


def first(messages, kind):
    return next(each for each in messages if each["type"] == kind)


@in_child()
def test_a_peak_between_two_samples_is_not_lost_and_pages_have_their_kinds():
    mmgp.install(spill="in_place", vram_limit=200 * MIB)
    assert not torch.cuda.is_initialized()
    empty(150)
    torch.cuda.empty_cache()
    with mmgp.region("cache"):
        sleeper = empty(8)
    mmgp.sleep("cache")
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        pooled = empty(4)
    with pytest.warns(RuntimeWarning, match="spill"):
        large = empty(230)
    connection, messages = connect()
    assert first(messages, "hello")["pid"] == os.getpid()
    samples = first(messages, "samples")["samples"]
    while not samples or not samples[-1].get("gpu0.spilled"):
        samples += first(messages, "samples")["samples"]
    del large
    empty(600)
    while samples[-1]["gpu0.peak"] < 600 * MIB:
        samples += first(messages, "samples")["samples"]
    assert (samples[-1]["gpu0.limit"], samples[-1]["gpu0.asleep"]) == (200 * MIB, sleeper.nbytes)
    connection.sendall(b'{"type": "holders"}\n')
    (page_map,) = first(messages, "pages")["maps"]
    cells = [page_map["cells"][at : at + 2] for at in range(0, len(page_map["cells"]), 2)]
    assert (cells.count("s9"), cells.count("g9"), pool.id != (0, 0)) == (4, pooled.nbytes // (2 * MIB), True)
    assert {"v0", "r0"} <= set(cells)


@in_child("any", CUDA_VISIBLE_DEVICES="")
def test_the_socket_is_private_and_stale_ones_go():
    folder = Path(os.environ["MMGP_RUNTIME_DIR"])
    folder.chmod(0o755)
    with pytest.warns(RuntimeWarning) as caught:
        assert "Agent: off" in repr(mmgp.install())
    assert "yours alone" in str(caught[-1].message)
    folder.chmod(0o700)
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(folder / "99999999-dead.agent"))
    name = agent.start().name
    eventually(lambda: os.listdir(folder) == [f"{name}.agent"])
    assert stat.S_IMODE((folder / f"{name}.agent").stat().st_mode) == 0o600


@in_child("any")
def test_a_bad_or_stalled_reader_loses_only_its_own_connection():
    agent.start()
    for request, named in (
        (b"x" * 9000, "longer than"),
        (b"{\n", "Expecting"),
        (b"[]\n", "not an object"),
        (b'{"type": "x"}\n', "no known"),
    ):
        connection, messages = connect()
        connection.sendall(request)
        assert named in first(messages, "error")["text"]
    _stalled = connect()
    eventually(lambda: agent.start()._links)

    def flood():
        for _ in range(500):
            events.record("mark", "." * 2000)
        return not agent.start()._links

    eventually(flood)
    assert first(connect()[1], "events")["events"]


@in_child("any")
def test_an_agent_that_fails_turns_itself_off():
    with pytest.warns(RuntimeWarning, match="turned itself off"):  # noqa: PT031
        broken = agent.start()
        broken.timeline.sampler = None
        broken._thread.join()
    assert os.listdir(os.environ["MMGP_RUNTIME_DIR"]) == []
    assert agent.start().is_running


@in_child("any")
def test_a_forked_child_leaves_its_parents_agent_alone():
    name = agent.start().name
    if (child := os.fork()) == 0:
        agent._at_exit()
        os._exit(0)
    os.waitpid(child, 0)
    assert first(connect()[1], "hello")["id"] == name


@in_child("gpu")
def test_captures_and_backward_passes_survive_an_agent_that_never_rests():
    mmgp.install()
    service._BETWEEN_SAMPLES = service._MOST_BETWEEN_SAMPLES = 0.001
    service._LEAST_BETWEEN_MAPS = service._MOST_BETWEEN_MAPS = 0.001
    sampler._SECONDS_BETWEEN_ASKING_THE_DRIVER = 0
    connection, messages = connect()
    layer, x = torch.nn.Linear(1024, 1024).cuda(), torch.ones(2048, 1024, device="cuda")
    layer(x).sum().backward()
    with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(50):
            y = layer(x)
            connection.sendall(b'{"type": "holders"}\n')
            first(messages, "samples")
    graph.replay()
    assert torch.equal(y, layer(x))
    connection.sendall(b'{"type": "report", "kind": "vram"}\n')
    holders = first(messages, "report")["report"]["live"][0]["holders"]
    assert [each["model"] for each in holders if each["role"] == "gradients"] == ["Linear"], holders
