"""The helpers for graphs, as far as they show without a capture. test_captures.py has the rest."""

import threading

import pytest
import torch

import mmgp
from isolation import in_child
from mmgp import allocator
from tensors import MIB, empty, filled, holds


def test_without_the_allocator_they_do_nothing():
    pool, tensor = (0, 1), torch.ones(3)
    with allocator.graph_warmup(pool), allocator.normal_allocations(), allocator.OutputPlan(pool) as plan:
        assert not allocator.in_graph_warmup()
        plan.pause()
        plan.bind(tensor)
        plan.capture()
        assert not plan.finish()
    view, token = allocator.lifetime_view(tensor)
    assert (view is tensor, token, allocator.end_lifetime(token)) == (True, None, False)
    assert allocator.pool_live(pool) == 0
    assert not allocator.in_pool(tensor, pool)
    assert not allocator.owns_tensor(tensor)
    assert not allocator.lifetime_available(tensor)
    assert not allocator.same_graph_storage(tensor, tensor)
    assert not allocator.graph_storage_overlaps(tensor, tensor)
    with pytest.raises(RuntimeError, match="a tensor that mmgp allocated"):
        allocator.prepare_reuse(tensor)
    with pytest.raises(TypeError, match="expected a tensor"):
        allocator.owns_tensor(3)


@pytest.mark.parametrize("pool", [None, 3, (0, 0), (1,), (-1, 2), ("0", "1")])
def test_a_pool_must_be_a_handle(pool):
    with pytest.raises(ValueError, match="graph_pool_handle"), allocator.graph_warmup(pool):
        pass


@in_child(both_bindings=True)
def test_a_warmup_takes_only_its_threads_allocations_on_its_stream():
    mmgp.install()
    pool, inner, others = torch.cuda.graph_pool_handle(), torch.cuda.graph_pool_handle(), []
    with allocator.graph_warmup(pool):
        own = [empty(3)]
        with torch.cuda.stream(torch.cuda.Stream()):
            others.append(empty(3))
        thread = threading.Thread(target=lambda: others.append(None if allocator.in_graph_warmup() else empty(3)))
        thread.start()
        thread.join()
        with allocator.normal_allocations():
            others.append(empty(3))
            with allocator.graph_warmup(inner):
                assert allocator.in_pool(empty(1), inner)
            others.append(empty(3))
        with mmgp.plain_allocations():
            others.append(empty(3))
        with pytest.raises(KeyError), allocator.graph_warmup(pool):
            raise KeyError
        assert allocator.in_graph_warmup()
        own.append(empty(0.1))
    others.append(empty(3))
    assert not allocator.in_graph_warmup()
    assert all(allocator.in_pool(each[5:], pool) for each in own)
    assert [allocator.owns_tensor(each) and not allocator.in_pool(each, pool) for each in others] == [True] * 6
    assert (allocator.pool_live(pool), allocator.pool_live(inner, "cuda:0")) == (2, 0)
    own.clear()
    others.clear()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == allocator.stats()["graph_pools"] == 0


@in_child(both_bindings=True)
def test_a_consumed_input_is_scratch_until_its_lifetime_ends():
    mmgp.install()
    before, x, after = filled(17, 1), filled(42, 2), filled(18, 3)  # They share pages.
    pool, reserved = torch.cuda.graph_pool_handle(), torch.cuda.memory_reserved()
    with torch.inference_mode(), allocator.graph_warmup(pool):
        view, token = allocator.lifetime_view(x)
        assert not view.is_inference()
        assert holds(view, 2)
        assert allocator.same_graph_storage(view, x)
        alias = view[7:]
        del view
        assert not allocator.graph_storage_overlaps(empty(2), x)
        del alias
        scratch = filled(42, 4)
        assert torch.cuda.memory_reserved() == reserved + 2 * MIB
        assert scratch.data_ptr() != x.data_ptr()
        assert allocator.same_graph_storage(scratch, x)
        assert not allocator.same_graph_storage(scratch[1:], x[1:])
        assert holds(x, 4)
        del scratch
        part = empty(8)
        assert allocator.graph_storage_overlaps(part, x)
        assert not allocator.graph_storage_overlaps(empty(0.5), x)
        assert allocator.end_lifetime(token)
        assert allocator.end_lifetime(token)
        del part
        assert not allocator.graph_storage_overlaps(empty(42), x)
    assert holds(before, 1)
    assert holds(after, 3)
    del before, x, after
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


@in_child()
def test_an_input_that_may_still_be_read_is_never_lent():
    mmgp.install()
    pool, x = torch.cuda.graph_pool_handle(), filled(8, 1)
    with mmgp.plain_allocations():
        plain = empty(8)
    needs_grad = x.view(torch.float32).requires_grad_()
    for tensor in (x[1:], x[:-512], x[::2], x[:1].expand(8 * MIB), needs_grad, empty(0.5), empty(0), plain, x.cpu()):
        view, token = allocator.lifetime_view(tensor)
        assert view is tensor
        assert token is None
    transposed = x.view(torch.float16).view(1024, -1).t()
    assert allocator.same_graph_storage(allocator.lifetime_view(transposed)[0], transposed)

    view, token = allocator.lifetime_view(x)
    del view
    assert not allocator.end_lifetime(token)
    with allocator.graph_warmup(pool):
        view, token = allocator.lifetime_view(x)
        other, other_token = allocator.lifetime_view(x)
        del view
        assert not allocator.end_lifetime(token)
        assert not allocator.end_lifetime(other_token)
        del other
        view, token = allocator.lifetime_view(x)
        assert allocator.lifetime_available(x)
        view.record_stream(torch.cuda.Stream())
        assert not allocator.lifetime_available(x)
        del view
        filled(8, 2)
        assert not allocator.end_lifetime(token)
    assert holds(x, 1)


@in_child(both_bindings=True)
def test_prepare_reuse_waits_for_the_recorded_streams():
    mmgp.install()
    tensor, copy, side = filled(8, 1), empty(8), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        copy.copy_(tensor)
    tensor.record_stream(side)
    allocator.prepare_reuse(tensor)
    assert torch.cuda.memory_stats()["num_sync_all_streams"] == ("plug-in" in allocator.describe())
    tensor.copy_(filled(8, 2))
    assert holds(tensor, 2)
    side.synchronize()
    assert holds(copy, 1)


@in_child(both_bindings=True)
def test_a_plan_gives_the_same_place_in_the_order_the_outputs_storage():
    mmgp.install()
    pool = torch.cuda.graph_pool_handle()

    def block(first=3):
        return [empty(size) for size in (first, 5, 5)][1]

    if "plug-in" in allocator.describe():
        with allocator.graph_warmup(pool), allocator.OutputPlan(pool) as plan:
            plan.bind(warm := block())
            plan.capture()
            assert not allocator.graph_storage_overlaps(warm, block())
            assert not plan.finish()
        return
    for first, same in ((3, True), (4, False)):
        with allocator.graph_warmup(pool), allocator.OutputPlan(pool) as plan:
            warm = block()
            plan.pause()
            with pytest.raises(ValueError, match="allocated in the warm-up, before pause"):
                plan.bind(empty(3))
            plan.bind(warm)
            plan.capture()
            again = block(first)
            assert plan.finish() == allocator.same_graph_storage(warm, again) == same
        plan.close()
        with pytest.raises(ValueError, match="closed"):
            plan.finish()
        del warm
        assert allocator.pool_live(pool) == 1
        del again
        assert allocator.pool_live(pool) == 0
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


@in_child(both_bindings=True)
def test_an_error_in_a_warmup_ends_its_loan():
    mmgp.install()
    x, pool, borrowed = empty(40.001), torch.cuda.graph_pool_handle(), []

    def fail_with_a_loan():
        view, _ = allocator.lifetime_view(x)
        del view
        held = [torch.empty_like(x) for _ in range(8)]
        borrowed.append(any(allocator.graph_storage_overlaps(each, x) for each in held))
        held.clear()
        raise KeyError

    with pytest.raises(KeyError), allocator.graph_warmup(pool):
        fail_with_a_loan()
    assert borrowed == [True]
    later = torch.empty_like(x)
    assert not allocator.in_pool(later, pool)
    assert not allocator.graph_storage_overlaps(later, x)
