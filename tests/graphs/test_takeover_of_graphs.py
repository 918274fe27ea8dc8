"""Installing after CUDA has started, where that takes kernels, graphs or another process."""

import ctypes
import gc

import pytest
import torch

import mmgp
from isolation import in_child
from mmgp import allocator
from tensors import MIB, empty

EARLIER_ALLOCATORS = [
    {},
    {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
]


def add(first, second):
    """It leaves a freed block in the pool."""
    return (first + second).clone()


def capture(work, *arguments, pool=None):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool=pool):
        result = work(*arguments)
    return graph, result


@pytest.mark.parametrize("variables", EARLIER_ALLOCATORS)
@in_child("gpu")
def test_graphs_from_before_and_after_share_a_pool_and_die_in_any_order(variables):
    source = torch.ones(4 * MIB, device="cuda")
    old, doubled = capture(add, source, source)
    mmgp.install()
    shared, tripled = capture(add, doubled, source, pool=old.pool())
    new, total = capture(add, tripled, doubled)
    assert [allocator.owns_tensor(each) for each in (doubled, tripled, total)] == [False, False, True]
    old.replay()
    del old
    torch.cuda.empty_cache()
    noise = [torch.zeros(4 * MIB, device="cuda") for _ in range(8)]
    for graph in (shared, new):
        graph.replay()
    assert total.eq(5).all()
    assert not any(each.any() for each in noise)
    del graph, shared, new, source, doubled, tripled, total, noise
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= 32 * MIB  # cudaMallocAsync keeps a step of its pool.


@pytest.mark.parametrize("variables", EARLIER_ALLOCATORS)
@in_child("gpu")
def test_an_earlier_tensor_that_a_side_stream_reads_is_not_reused(variables):
    earlier, resized, side = torch.ones(8 * MIB, device="cuda"), empty(0), torch.cuda.Stream()
    mmgp.install()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        lowest = earlier.min()
    earlier.record_stream(side)
    del earlier
    resized.resize_(32 * MIB).zero_()
    torch.cuda.synchronize()
    assert lowest.item() == 1


@in_child("gpu")
def test_an_earlier_tensor_may_be_freed_during_a_later_capture():
    held, side = [torch.ones(MIB, device="cuda")], torch.cuda.Stream()
    mmgp.install()
    held[0].record_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        held.clear()
        result = torch.full((MIB,), 2, device="cuda")
    graph.replay()
    torch.cuda.empty_cache()
    assert result.eq(2).all()
    assert torch.cuda.memory_allocated() < result.nbytes + MIB


@in_child("gpu")
def test_it_is_refused_during_a_capture_which_goes_on():
    source = torch.ones(8, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        with pytest.raises(RuntimeError, match="being captured"):
            mmgp.install()
        result = source * 2
    mmgp.install()
    graph.replay()
    assert result.eq(2).all()


@in_child("gpu")
def test_graph_trees_go_on_across_the_install():
    def step(x):
        y = x.sin() * 2
        torch._dynamo.graph_break()
        return (y + 1).cos() if len(x) > 64 else y - 1

    compiled = torch.compile(step, mode="reduce-overhead", dynamic=False)

    def check(size):
        for _ in range(4):
            x = torch.randn(size, 512, device="cuda")
            torch.testing.assert_close(compiled(x), step(x))

    check(128)
    kept = compiled(torch.randn(128, 512, device="cuda"))
    mmgp.install()
    for size in (32, 128, 256, 32):
        check(size)
    del kept
    torch._dynamo.reset()


def add_one(tensors):
    for tensor in tensors:
        tensor += 1
    torch.cuda.synchronize()


@in_child("gpu")
def test_earlier_and_later_tensors_are_shared_with_another_process():
    earlier = torch.ones(MIB, device="cuda")
    mmgp.install()
    tensors = [earlier, torch.ones(MIB, device="cuda")]
    (child := torch.multiprocessing.get_context("spawn").Process(target=add_one, args=(tensors,))).start()
    child.join()
    assert all(each.eq(2).all() for each in tensors)


@in_child("gpu")
def test_each_allocator_gets_the_others_cache_when_the_card_is_full():
    size = torch.cuda.mem_get_info()[0] * 3 // 10 // MIB * 2  # The default would round an odd number of MiB up.
    earlier, resized = empty(size), empty(0)
    mmgp.install()
    del earlier
    empty(size)
    assert resized.resize_(size * MIB).nbytes == torch.cuda.memory_allocated()


@pytest.mark.parametrize("variables", [{}, {"MMGP_POOLS": "pytorch"}])
@in_child("gpu")
def test_a_graphs_tensor_can_have_cudas_own_ipc_handle(variables):
    mmgp.install()
    source = torch.ones(MIB, device="cuda")
    graph, result = (
        capture(lambda: source * 2 + 1) if variables else mmgp.plain_allocations()(capture)(lambda: source * 2 + 1)
    )
    assert (
        ctypes.CDLL("libcuda.so.1").cuIpcGetMemHandle(
            ctypes.create_string_buffer(64), ctypes.c_uint64(result.data_ptr())
        )
        == 0
    )
    torch.cuda.empty_cache()
    graph.replay()
    assert result.eq(3).all()
