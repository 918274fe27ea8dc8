"""Paging under real PyTorch, with no kernels, so on the simulated GPU too."""

import inspect
import io
import multiprocessing
import pickle
import threading
import warnings

import pytest
import torch
from crowding import LIMIT, Crowd, extension, install, mib, reasons
from safetensors.torch import load, save
from torch.utils.data import DataLoader

import mmgp
import stand_in
from isolation import in_child
from mmgp.allocator import events
from second_process import held_bytes_are, hold, other_process, write
from tensors import MIB, empty, filled, holds, pattern


def here():
    frame = inspect.stack()[1]
    return f"{frame.filename}:{frame.lineno}"


@in_child()
def test_idle_tensors_leave_and_come_back_and_the_figures_say_so():
    mmgp.install(spill=True, vram_limit=LIMIT * MIB)
    with pytest.warns(RuntimeWarning, match="pages idle tensors out") as warned:
        crowd = Crowd()
    assert len(warned) == 1
    assert mib("allocated") == torch.cuda.memory_allocated() / MIB == 2 * LIMIT
    assert mib("reserved") == mib("paged_out") == mib("spilled") == LIMIT <= mib("moved_out")
    assert mib("moved_in") == 0
    crowd.push()
    assert mib("moved_in") >= LIMIT
    assert crowd.is_whole()
    assert mmgp.pinned.by_owner()["paging"].nbytes >= mib("spill_reserved") * MIB > 0
    assert [each for each in events.events if each["kind"] == "paging"][-1]["paged_out"] > 0

    del crowd
    assert mib("allocated") == mib("paged_out") == mib("spilled") == 0
    torch.cuda.empty_cache()
    assert mib("spill_reserved") == mib("reserved") == 0
    assert mmgp.pinned.by_owner() == {}


@in_child()
def test_with_room_to_spare_nothing_moves_and_no_ram_is_pinned():
    install(4 * LIMIT)
    crowd = Crowd()
    assert crowd.is_whole()
    assert mib("moved_out") == 0
    assert mmgp.pinned.by_owner() == {}


@in_child()
def test_in_place_is_the_old_way():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        mmgp.install(spill="in_place", vram_limit=LIMIT * MIB)
        crowd = Crowd()
    assert crowd.is_whole()
    assert (mib("spilled"), mib("paged_out")) == (LIMIT, 0)
    assert torch.Tensor.data_ptr is torch._C.TensorBase.data_ptr


@in_child("simulated", MMGP_BINDING="plugin")
def test_the_plug_in_spills_in_place():
    install()
    crowd = Crowd()
    assert crowd.is_whole()
    assert (mib("spilled"), mib("paged_out")) == (LIMIT, 0)


@in_child("simulated", STAND_IN_RAM_PAGES=0, STAND_IN_VERSION=12040)
def test_it_needs_neither_pages_in_ram_nor_events_on_a_whole_device():
    install()
    crowd = Crowd()
    crowd.push()
    assert crowd.is_whole()
    assert mib("paged_out") == mib("spilled") >= LIMIT


@in_child()
def test_a_write_to_a_tensor_in_either_place_lasts():
    install()
    crowd = Crowd()
    for round_number in range(1, 4):
        for seed, each in enumerate(crowd.tensors):
            source = pattern(8, seed + 100 * round_number)
            each.copy_(source if seed % 2 else source.cuda())
        crowd.push()
        assert all(holds(each, seed + 100 * round_number) for seed, each in enumerate(crowd.tensors))


@in_child()
def test_an_address_that_the_job_takes_stays_and_its_line_is_named():
    install()
    tensor, crowd = filled(8, 99), Crowd()
    address, line = tensor[16:].data_ptr(), here()
    assert mmgp.allocator.owns_tensor(tensor)
    crowd.push()
    assert tensor.data_ptr() + 16 == address
    assert holds(tensor, 99)
    assert mmgp.paging.fixed() == [mmgp.paging.Fixed("its address was taken", line, 1, 8 * MIB)]
    assert mib("fixed") == 8
    assert [each["line"] for each in events.events if each["kind"] == "fixed"] == [line]
    del tensor
    assert (mmgp.paging.fixed(), mib("fixed")) == ([], 0)


@pytest.mark.parametrize("while_paged_out", [False, True])
@in_child()
def test_an_address_that_native_code_takes_stays(while_paged_out):
    install()
    tensor, take = filled(8, 99), extension().take_address
    crowd = Crowd() if while_paged_out else None
    address = take(tensor.untyped_storage()._cdata)
    crowd = crowd or Crowd()
    for _ in range(2):
        crowd.push()
        assert holds(tensor.clone(), 99)
    assert take(tensor.untyped_storage()._cdata) == address
    assert ["native code" in each for each in reasons()] == [True]


def as_module(name, source, **names):
    exec(source, {"__name__": name, **names})


@in_child(MMGP_VOUCH="from_the_variable")
def test_a_package_that_is_vouched_for_fixes_nothing():
    install()
    mmgp.paging.vouch_for("ours")
    tensor, crowd = filled(8, 99), Crowd()
    for module in ("ours.kernels", "from_the_variable", "triton.runtime.jit"):
        as_module(module, "tensor.data_ptr()", tensor=tensor)
        crowd.push()
    assert reasons() == []
    as_module("ours_not", "tensor.data_ptr()", tensor=tensor)
    assert reasons() == ["its address was taken"]
    assert holds(tensor, 99)


@in_child()
def test_a_custom_operator_fixes_its_operands_until_it_is_vouched_for():
    install()
    torch.library.define("theirs::copy", "(Tensor x) -> Tensor")
    torch.library.impl("theirs::copy", "cuda", lambda x: x.clone())
    double = torch.ops.theirs.copy
    first, second = filled(8, 1), filled(8, 2)
    result = double(first)
    assert (set(reasons()), mib("fixed")) == ({"it was given to the custom operator theirs::copy"}, 16)
    mmgp.paging.vouch_for("theirs")
    assert holds(double(second), 2)
    assert holds(result, 1)
    assert mib("fixed") == 16


@in_child()
def test_an_address_that_a_custom_op_keeps_stays_right():
    """PyTorch 2.14 calls such a function without its dispatcher, so that no operator is announced."""
    install()
    kept = []
    keep = torch.library.custom_op(
        "theirs::keep", lambda x: kept.append(x.data_ptr()), mutates_args=["x"], schema="(Tensor(a!) x) -> ()"
    )
    tensor, crowd = filled(8, 99), Crowd()
    keep(tensor)
    crowd.push()
    assert mib("fixed") == 8
    assert kept == [tensor.data_ptr()]
    assert holds(tensor, 99)


@pytest.mark.parametrize("name", ["", "a b", "a..b", 3, None])
def test_only_a_name_can_be_vouched_for(name):
    with pytest.raises(ValueError, match="not the name of a package"):
        mmgp.paging.vouch_for(name)


def test_checking_needs_paging():
    with pytest.raises(RuntimeError, match="spill=True"), mmgp.paging.checking():
        pass


@in_child()
def test_addresses_that_tell_tensors_apart_are_not_recycled():
    install()
    crowd, seen = Crowd(), []
    for each in crowd.tensors:
        as_module("transformers.utils", "seen.append(each.data_ptr())", each=each, seen=seen)
        each.clone()
    assert len(set(seen)) == len(seen)
    assert reasons() == []


@in_child()
def test_saving_and_loading_are_whole_while_most_is_paged_out():
    install(64)
    model = torch.nn.ParameterList(torch.nn.Parameter(each, False) for each in Crowd().tensors)
    model.append(model[0])
    expected = {str(seed): pattern(8, seed % 32) for seed in range(33)}
    torch.save(model.state_dict(), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert loaded["0"].untyped_storage()._cdata == loaded["32"].untyped_storage()._cdata
    untied = load(save({name: each for name, each in model.state_dict().items() if name != "32"}))
    for found in (loaded, {**untied, "32": untied["0"]}):
        assert all(torch.equal(found[name].cpu(), expected[name]) for name in expected)

    model.load_state_dict({str(seed): pattern(8, 50 + seed % 32) for seed in range(33)})
    assert all(holds(each, 50 + seed % 32) for seed, each in enumerate(model))
    assert reasons() == []


@in_child()
def test_a_storage_is_resized_wherever_it_is():
    install()
    crowd = Crowd()
    for each in (crowd.tensors[0], crowd.tensors[-1]):
        each.resize_(12 * MIB)
    for each in (crowd.tensors[1], crowd.tensors[-2]):
        each.untyped_storage().resize_(10 * MIB)
    crowd.push()
    assert all(holds(each[: 8 * MIB], seed) for seed, each in enumerate(crowd.tensors))

    before = mib("allocated")
    for each in crowd.tensors[2:-2]:  # This is FSDP's way.
        each.untyped_storage().resize_(0)
    assert mib("allocated") == before - 28 * 8
    for seed, each in enumerate(crowd.tensors[2:-2], 2):
        each.untyped_storage().resize_(8 * MIB)
        each.copy_(pattern(8, seed))
    assert all(holds(each[: 8 * MIB], seed) for seed, each in enumerate(crowd.tensors))
    assert mib("paged_out") == mib("spilled") > 0


@in_child()
def test_side_streams_see_what_has_moved():
    install()
    crowd, side = Crowd(), torch.cuda.Stream()
    for _ in range(2):
        for seed, each in enumerate(crowd.tensors):
            side.wait_stream(torch.cuda.current_stream())
            target = empty(8)
            with torch.cuda.stream(side):
                target.copy_(each)
            target.record_stream(side)
            torch.cuda.current_stream().wait_stream(side)
            assert holds(target, seed)
    assert mib("moved_in") > LIMIT
    assert reasons() == []


@in_child()
def test_threads_share_paged_tensors():
    install()
    crowd, wrong = Crowd(), []

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream() if number % 2 else None):
            own = filled(4, 1000 + number)
            for seed, each in [*enumerate(crowd.tensors)][number:] * 2:
                own = own.clone()
                wrong.extend([seed] * (not holds(each.clone(), seed)))
            wrong.extend([number] * (not holds(own, 1000 + number)))

    torch.cuda.synchronize()
    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert wrong == []
    assert mib("moved_in") > LIMIT


@in_child()
def test_a_forked_data_loader_runs_beside_paging():
    install()
    crowd = Crowd()
    fork = multiprocessing.get_context("fork")
    loader = DataLoader([pattern(2, seed) for seed in range(8)], 1, num_workers=2, multiprocessing_context=fork)
    for seed, batch in enumerate(loader):
        on_gpu = batch[0].cuda()
        crowd.push()
        assert holds(on_gpu, seed)
    assert crowd.is_whole()


@in_child()
def test_another_process_keeps_what_it_was_sent():
    install()
    tensor, crowd = filled(8, 99), Crowd()
    with other_process("vmm") as call:
        call(hold, tensor)
        crowd.push()
        assert call(held_bytes_are, 99)
        call(write, 5)
        crowd.push()
        assert holds(tensor, 5)
        assert reasons() == ["it was shared with another process"]
        call(hold)


@in_child()
def test_a_dlpack_view_shares_its_bytes_for_good():
    install()
    first, second, crowd = filled(8, 98), filled(8, 99), Crowd()
    views, line = [torch.from_dlpack(first), torch.from_dlpack(torch.utils.dlpack.to_dlpack(second))], here()
    crowd.push()
    for view, tensor in zip(views, (first, second), strict=True):
        view.copy_(pattern(8, 7))
        assert holds(tensor, 7)
        assert mmgp.allocator.owns_tensor(tensor)
    assert [(each.reason, each.line) for each in mmgp.paging.fixed()] == [("it was exported through DLPack", line)]


@in_child()
def test_when_ram_is_short_too_the_error_is_out_of_memory_and_the_job_goes_on():
    install()
    mmgp.pinned.set_cap("64MiB")
    kept = []
    with pytest.raises(torch.OutOfMemoryError, match=r"exceed the cap of 64\.00 MiB"):
        kept.extend(filled(8, seed) for seed in range(100))
    assert len(kept) == (LIMIT + 64) // 8
    assert sum(each.nbytes for each in mmgp.pinned.by_owner().values()) == 64 * MIB
    assert all(holds(each, seed) for seed, each in enumerate(kept))
    del kept[-4:]
    assert all(holds(each.clone(), seed) for seed, each in enumerate(kept))


@pytest.mark.parametrize("call", ["download", "upload", "register_ram", "record_event", "wait_event", "open_stream"])
@in_child("simulated")
def test_a_driver_call_that_fails_loses_nothing(call):
    install()
    stand_in.controls().stand_in_fail(call.encode(), 999, 3)
    crowd = Crowd()
    for times in (1, 1000, 0):
        stand_in.controls().stand_in_fail(call.encode(), 999, times)
        assert all(holds(each.clone(), seed) for seed, each in enumerate(crowd.tensors))
    assert stand_in.controls().stand_in_faults() > 0
    crowd.push()
    assert crowd.is_whole()


@in_child()
def test_unspill_brings_paged_tensors_back_even_after_spill_is_turned_off():
    install()
    crowd = Crowd()
    mmgp.install(spill=False)
    with pytest.raises(torch.OutOfMemoryError, match="spill=True"):
        empty(8)
    mmgp.install(vram_limit=0)
    assert mmgp.unspill() == LIMIT * MIB
    assert mib("paged_out") == mib("spilled") == 0
    assert crowd.is_whole()


@in_child()
def test_regions_and_pools_get_room_and_are_not_paged():
    install()
    crowd = Crowd()
    with mmgp.region("weights"):
        in_region = filled(32, 1)
    with mmgp.plain_allocations():
        plain = filled(16, 2)
    addresses = in_region.data_ptr(), plain.data_ptr()
    assert mib("spilled") == mib("paged_out") >= LIMIT + 48
    for each in crowd.tensors:
        each.clone()
    assert mmgp.sleep("weights") == 32 * MIB
    assert all(holds(each.clone(), seed) for seed, each in enumerate(crowd.tensors))
    assert mmgp.wake("weights") == 32 * MIB
    assert (in_region.data_ptr(), plain.data_ptr()) == addresses
    assert holds(in_region, 1)
    assert holds(plain, 2)


@in_child()
def test_the_pressure_callback_is_asked_before_anything_is_evicted():
    install()
    spare = [empty(64)]
    mmgp.allocator.set_pressure_callback(lambda size, device: spare.pop().nbytes if spare else 0)
    kept = [filled(8, seed) for seed in range(LIMIT // 8)]
    assert (spare, mib("paged_out")) == ([], 0)
    kept.append(empty(8))
    assert mib("paged_out") > 0


@in_child()
def test_a_tensor_keeps_its_origin_across_moves():
    install()
    mmgp.allocator.debug.start()
    tensor = filled(24, 99)
    crowd = Crowd()
    crowd.push()
    assert holds(tensor.clone(), 99)
    del crowd
    assert [each.bytes for each in mmgp._telemetry.recorder.VRAM.ledger.largest(0, 0, 10)] == [24 * MIB]


@in_child()
def test_the_profiler_sees_every_operator():
    install()
    tensor = empty(8)
    tensor.view(2, -1).t()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        tensor.view(2, -1).t()
    assert {"aten::view", "aten::t"} <= {each.name for each in profile.events()}


@in_child()
def test_a_storage_that_no_operator_made_is_watched_from_its_birth():
    install()
    take = extension().take_address
    made, grown = torch.UntypedStorage(8 * MIB, device="cuda"), empty(0).untyped_storage()
    grown.resize_(8 * MIB)
    inductors = torch._C._dynamo.guards._empty_strided_cuda((8 * MIB,), (1,), torch.uint8).untyped_storage()
    storages = made, grown, inductors
    addresses = [take(each._cdata) for each in storages]
    tensors = [empty(0).set_(each).copy_(pattern(8, 99)) for each in storages]
    Crowd().push()
    assert [take(each._cdata) for each in storages] == addresses
    assert all(holds(each, 99) for each in tensors)
    assert mib("fixed") == 24


@in_child()
def test_pickled_tensors_can_be_paged():
    install()
    tensors = pickle.loads(pickle.dumps(Crowd().tensors))
    assert all(holds(each, seed) for seed, each in enumerate(tensors))
    assert reasons() == []
    assert mib("paged_out") == mib("spilled") > 0


@in_child()
def test_what_has_been_saved_can_be_evicted_again():
    install()
    crowd = Crowd()
    torch.save(crowd.tensors, io.BytesIO())
    large = empty(64)
    assert mib("paged_out") == mib("spilled") >= LIMIT + large.nbytes / MIB


@in_child("simulated")
def test_record_stream_outlasts_a_move():
    install()
    tensor, side = filled(8, 99), torch.cuda.Stream()
    tensor.record_stream(side)
    crowd = Crowd()
    tensor.data_ptr()
    side.wait_stream(torch.cuda.current_stream())
    target = empty(8)
    with torch.cuda.stream(side):
        target.copy_(tensor)
    del tensor
    overwritten = [empty(8).fill_(255) for _ in range(4)]
    torch.cuda.current_stream().synchronize()
    side.synchronize()
    assert holds(target, 99)
    assert crowd.is_whole()
    assert len(overwritten) == 4


@in_child()
def test_python_that_runs_in_the_middle_of_an_operator_may_run_operators():
    install()
    crowd, record, seen = Crowd(), mmgp._telemetry.events.record, []

    def record_and_copy(kind, *arguments, **values):
        seen.append(holds(crowd.tensors[0].clone(), 0) if kind == "fixed" else True)
        record(kind, *arguments, **values)

    mmgp._telemetry.events.record = record_and_copy
    sparse = torch.sparse_coo_tensor(
        torch.zeros(1, MIB, dtype=torch.int64), torch.zeros(MIB), [1], check_invariants=False
    )
    sparse.cuda()
    filled(8, 1).data_ptr()
    assert seen
    assert all(seen)
    del crowd.tensors[:]
    assert mib("allocated") == 0
