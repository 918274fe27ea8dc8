"""The helpers for graphs, in real captures."""

import pytest
import torch

import mmgp
from isolation import ROOT, environment_for, in_child, python
from mmgp import allocator
from tensors import MIB, shuffle_memory

WORDS = 10 * MIB + 128  # Not whole pages.


def block(inputs):
    x = inputs.pop()
    early = x * 2
    x = early + x
    del early
    return torch.cat([x, x + 1, x + 2]).view(3, -1).amax(0)


def lending(x, body=block):
    view, token = allocator.lifetime_view(x)
    inputs = [view]
    del view
    output = body(inputs)
    assert allocator.end_lifetime(token)
    return output


def replays_correctly(graph, x, output, expected=lambda x: 3 * x + 2):
    for seed in range(3):
        shuffle_memory(seed)
        fresh = torch.randint(1000, x.shape, dtype=x.dtype, device="cuda")
        x.copy_(fresh)
        graph.replay()
        assert torch.equal(output, expected(fresh))


@pytest.mark.parametrize("own_stream", [False, True])
@in_child("gpu", both_bindings=True)
def test_a_capture_reuses_its_warmups_memory_and_its_input(own_stream):
    mmgp.install()
    stream = torch.cuda.Stream() if own_stream else None
    neighbours = [torch.full((MIB,), 7, device="cuda")]
    x = torch.zeros(WORDS, dtype=torch.int32, device="cuda")
    neighbours.append(torch.full((MIB,), 7, device="cuda"))
    before = torch.cuda.memory_reserved()
    pool, graph = torch.cuda.graph_pool_handle(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream), allocator.graph_warmup(pool):
        lending(x)
        warm = torch.cuda.memory_reserved()
        with torch.cuda.graph(graph, pool=pool, stream=stream):
            output = lending(x)
    assert warm - before < 5.5 * x.nbytes  # Six would be live without the loan.
    assert torch.cuda.memory_reserved() <= warm + 4 * MIB
    replays_correctly(graph, x, output)

    # The graph still writes there, so nobody else may have the input's bytes.
    del x
    torch.cuda.empty_cache()
    neighbours += [torch.full((WORDS,), 7, dtype=torch.int32, device="cuda") for _ in range(3)]
    graph.replay()
    assert all(bool((each == 7).all()) for each in neighbours)
    del graph, output, neighbours
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


@pytest.mark.parametrize("own_stream", [False, True])
@in_child("gpu")
def test_a_plan_keeps_the_warmups_result_and_the_graph_writes_there(own_stream):
    mmgp.install()
    stream = torch.cuda.Stream() if own_stream else None
    pool, graph = torch.cuda.graph_pool_handle(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream), allocator.graph_warmup(pool), allocator.OutputPlan(pool) as plan:
        with allocator.normal_allocations():
            x = torch.ones(WORDS, dtype=torch.int32, device="cuda")
        warm = lending(x)
        plan.pause()
        plan.bind(warm)
        plan.capture()
        with torch.cuda.graph(graph, pool=pool, stream=stream):
            output = lending(x)
        assert plan.finish()
    assert allocator.same_graph_storage(warm, output)
    assert bool((output == 5).all())
    del warm
    replays_correctly(graph, x, output)


@in_child("gpu")
def test_blocks_in_a_chain_lend_each_others_outputs():
    mmgp.install()
    x = torch.zeros(WORDS, dtype=torch.int32, device="cuda")
    pool, graphs, value = torch.cuda.graph_pool_handle(), [torch.cuda.CUDAGraph() for _ in range(4)], x
    for graph in graphs:
        with allocator.graph_warmup(pool):
            lending(value)
            with torch.cuda.graph(graph, pool=pool):
                value = lending(value)
    assert torch.cuda.memory_reserved() < 7.5 * x.nbytes
    x.fill_(1)
    for graph in graphs:
        graph.replay()
    assert bool((value == 161).all())
    del x, value, graph, graphs
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


@in_child("gpu")
def test_one_graph_of_many_blocks_needs_no_more_than_one_of_them():
    mmgp.install()
    x = torch.zeros(WORDS, dtype=torch.int32, device="cuda")
    pool, graph = torch.cuda.graph_pool_handle(), torch.cuda.CUDAGraph()

    def chain(value):
        for _ in range(10):
            value = lending(value)
        return value

    with allocator.graph_warmup(pool):
        chain(x)
        with torch.cuda.graph(graph, pool=pool):
            output = chain(x)
    assert torch.cuda.max_memory_reserved() < 7.5 * x.nbytes
    assert allocator.pool_live(pool) == 1
    replays_correctly(graph, x, output, lambda x: 3**10 * (x + 1) - 1)


@in_child("gpu")
def test_prepare_reuse_joins_a_branch_of_a_capture():
    mmgp.install()
    x, side, graph = torch.zeros(WORDS, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        buffer = x + 1
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)
            output = buffer * 2
        buffer.record_stream(side)
        allocator.prepare_reuse(buffer)
        buffer.zero_()
    replays_correctly(graph, x, output, lambda x: 2 * x + 2)


@in_child("gpu")
def test_a_failed_capture_ends_its_warmup_and_its_loan():
    mmgp.install()
    x, pool = torch.zeros(WORDS, device="cuda"), torch.cuda.graph_pool_handle()
    borrowed = []

    def copy_to_pageable_ram(inputs):
        output = block(inputs)
        # With its free blocks taken, the pool must use the input's memory if it has not yet.
        held = [output, *(torch.empty_like(x) for _ in range(8))]
        borrowed.append(any(allocator.graph_storage_overlaps(each, x) for each in held))
        return output.cpu()

    with (
        pytest.raises(RuntimeError, match="captur"),
        allocator.graph_warmup(pool),
        torch.cuda.graph(torch.cuda.CUDAGraph(), pool=pool),
    ):
        lending(x, copy_to_pageable_ram)
    assert borrowed == [True]
    assert not allocator.in_graph_warmup()
    later = torch.empty_like(x)
    assert not allocator.in_pool(later, pool)
    assert not allocator.graph_storage_overlaps(later, x)


@pytest.mark.gpu
def test_the_example_needs_less_than_the_eager_block():
    result = python(ROOT / "examples/capture_block.py", env=environment_for("gpu"))
    assert result.returncode == 0, result.stderr
    eager, captured, same = (line.split(": ")[1].split()[0] for line in result.stdout.splitlines())
    assert int(captured) < int(eager)
    assert same == "True"
