"""Whoever keeps a tensor's address still reaches its bytes, while twice the VRAM is in use. These need kernels."""

import os
import signal
import threading

import pytest
import torch
from crowding import Crowd, install, mib, reasons

import mmgp
from isolation import in_child
from tensors import MIB, filled, holds

WORDS = 2 * MIB
LATE = 20_000_000  # Cycles for which a stream sleeps.


def words(value):
    return torch.full((WORDS,), value, dtype=torch.int32, device="cuda")


def all_are(tensor, value):
    return bool((tensor == value).all())


def triton_kernels():
    global tl  # Triton looks names up in a kernel's globals.
    import triton
    import triton.language as tl

    @triton.jit
    def add_one(address):
        places = address + tl.program_id(0) * 1024 + tl.arange(0, 1024)
        tl.store(places, tl.load(places) + 1)

    @triton.jit
    def add_one_by_table(table):
        address = tl.load(table + tl.program_id(1)).to(tl.pointer_type(tl.int32))
        places = address + tl.program_id(0) * 1024 + tl.arange(0, 1024)
        tl.store(places, tl.load(places) + 1)

    return add_one, add_one_by_table


@in_child("gpu")
def test_a_triton_kernel_writes_tensors_that_go_on_moving():
    install()
    tensors, (add_one, _) = [words(each) for each in range(32)], triton_kernels()
    for _ in range(3):
        for each in tensors:
            add_one[(WORDS // 1024,)](each)
            each.sum()
    assert all(all_are(each, value + 3) for value, each in enumerate(tensors))
    assert reasons() == []
    assert mib("moved_in") > 256


@in_child("gpu")
def test_a_pointer_table_stays_valid():
    install()
    tensors, crowd, (_, by_table) = [words(each) for each in range(4)], Crowd(), triton_kernels()
    table = torch.tensor([each.data_ptr() for each in tensors], device="cuda")
    for _ in range(3):
        crowd.push()
        by_table[(WORDS // 1024, 4)](table)
    assert all(all_are(each, value + 3) for value, each in enumerate(tensors))
    assert crowd.is_whole()
    assert mib("fixed") == 32


@pytest.mark.parametrize("way", ["asarray", "from_dlpack"])
@in_child("gpu")
def test_a_cupy_view_stays_valid(way):
    cupy = pytest.importorskip("cupy")
    install()
    tensor, crowd = words(5), Crowd()
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        view = getattr(cupy, way)(tensor)
        for _ in range(3):
            view += 1
            stream.synchronize()
            crowd.push()
    assert all_are(tensor, 8)
    assert crowd.is_whole()


@pytest.mark.parametrize("while_paged_out", [False, True])
@in_child("gpu")
def test_a_graph_replays_on_the_tensors_that_it_captured(while_paged_out):
    install()
    source, target, graph = words(3), words(0), torch.cuda.CUDAGraph()
    crowd = Crowd() if while_paged_out else None
    with torch.cuda.graph(graph):
        target += source * 2
    crowd = crowd or Crowd()
    for value in (1, 10, 100):
        crowd.push()
        source.fill_(value)
        graph.replay()
    assert all_are(target, 222)
    assert crowd.is_whole()
    assert reasons() == ["it was used in a CUDA graph or on an external stream"]


@in_child("gpu")
def test_late_streams_finish_with_a_tensor_before_it_moves():
    install()
    crowd, side = Crowd(), torch.cuda.Stream()
    for value in range(6):
        source, target = words(value), words(0)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(LATE)
            target += source
        source.record_stream(side)
        if value % 2:
            del source
        crowd.push()
        torch.cuda.current_stream().wait_stream(side)
        assert all_are(target, value)
    assert crowd.is_whole()
    assert reasons() == []


@in_child("gpu")
def test_a_stream_that_waited_before_an_allocation_does_not_overwrite_what_that_evicted():
    install()
    crowd = Crowd()
    for _ in range(4):
        side = torch.cuda.Stream()
        for each in crowd.tensors:
            each += 0
        side.wait_stream(torch.cuda.current_stream())
        torch.cuda._sleep(LATE)
        target = torch.empty(96 * MIB, dtype=torch.uint8, device="cuda")
        with torch.cuda.stream(side):
            target.fill_(255)
        torch.cuda.current_stream().wait_stream(side)
        del target
    assert crowd.is_whole()


@in_child("gpu")
def test_copies_to_and_from_the_cpu_keep_their_order_on_paged_out_tensors():
    install()
    tensors = [words(0) for _ in range(32)]
    for value in range(1, 4):
        torch.cuda._sleep(LATE)
        torch._foreach_add_(tensors, 1)
        assert all(all_are(each.cpu(), value) for each in tensors)
    torch.cuda._sleep(LATE)
    before = torch._foreach_norm([each.view(torch.float32) for each in tensors], float("inf"))
    for each in tensors:
        each.copy_(torch.full((WORDS,), 9, dtype=torch.int32).pin_memory(), non_blocking=True)
    assert [each.view(torch.int32).item() for each in before] == [3] * 32
    assert all(all_are(each, 9) for each in tensors)


@in_child("gpu")
def test_a_collective_finishes_with_its_tensors_before_they_move():
    install()
    distributed = torch.distributed
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    sources, crowd = [words(each) for each in range(4)], Crowd()
    for _ in range(2):
        for value, source in enumerate(sources):
            target = words(-1)
            torch.cuda._sleep(LATE)
            work = distributed.all_gather_into_tensor(target, source, async_op=True)
            crowd.push()
            work.wait()
            assert all_are(target, value)
    assert reasons() == []
    distributed.destroy_process_group()


@in_child("gpu")
def test_an_rnn_and_a_sparse_tensor_are_right():
    install(256)
    rnn, inputs = torch.nn.LSTM(512, 512, 2).cuda(), torch.randn(16, 4, 512, device="cuda")
    sparse, dense = torch.randn(1024, 1024, device="cuda").relu().to_sparse(), torch.randn(1024, 512, device="cuda")
    expected, crowd = (rnn(inputs)[0].cpu(), (sparse @ dense).cpu()), Crowd(256)
    crowd.push()
    torch.testing.assert_close((rnn(inputs)[0].cpu(), (sparse @ dense).cpu()), expected, rtol=1e-4, atol=1e-3)
    assert "it is a part of a sparse tensor" in reasons()


@in_child("gpu")
def test_ctrl_c_leaves_every_tensor_whole():
    install()
    crowd = Crowd()

    def work_until_interrupted(seconds):
        threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)).start()
        while True:
            crowd.push()
            filled(2, 0).data_ptr()

    for turn in range(8):
        with pytest.raises(KeyboardInterrupt):
            work_until_interrupted(0.02 + 0.007 * turn)
        assert crowd.is_whole()
    crowd.push()


@in_child("gpu")
def test_the_time_that_the_gpu_waited_is_counted():
    install()
    crowd = Crowd()
    crowd.push()
    torch.cuda.synchronize()
    assert mmgp.allocator.stats()["waited_us"] > 100
    assert holds(crowd.tensors[0], 0)
