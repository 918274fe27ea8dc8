"""The plug-in's failures and graph hooks, as MSVC's code meets them, whichever compiler built vmm_alloc."""

import ctypes
import importlib.util
from ctypes import CFUNCTYPE, POINTER, c_bool, c_int, c_size_t, c_void_p
from pathlib import Path

import pytest

from mmgp.native import abi

MIB = 1 << 20
MSVC_EXCEPTION = 0xE06D7363


class MsvcFunction:
    """A std::function of one pointer, in MSVC's layout, that notes what is done to it."""

    def __init__(self, is_small):
        self.called_with, self.deleted = [], []
        self._methods = [
            None,
            CFUNCTYPE(c_void_p, c_void_p, c_void_p)(self._move),
            CFUNCTYPE(c_bool, c_void_p, POINTER(c_void_p))(self._call),
            None,
            CFUNCTYPE(None, c_void_p, c_bool)(self._delete),
        ]
        self._table = (c_void_p * 5)(*(ctypes.cast(each, c_void_p) for each in self._methods))
        self.words, self._on_heap = (c_void_p * 8)(), c_void_p()
        self.words[7] = ctypes.addressof(self.words if is_small else self._on_heap)
        self.targets = set()
        self._make_at(self.words[7])

    def _make_at(self, place):
        c_void_p.from_address(place).value = ctypes.addressof(self._table)
        self.targets.add(place)
        return place

    def _move(self, target, place):
        return self._make_at(place)

    def _call(self, target, argument):
        self.called_with.append(argument[0] if target in self.targets else "a dead target")
        return True

    def _delete(self, target, on_heap):
        self.targets.discard(target)
        self.deleted.append(on_heap)

    def check_used_once(self, is_small, argument):
        assert set(self.called_with) == {argument}
        assert not self.targets
        assert set(self.deleted) == {False} if is_small else self.deleted == [True]


@pytest.fixture
def plugin(core):
    functions = core.library.functions
    functions.mmgp_plugin_attach(core.handle, None)
    functions.mmgp_plugin_allocate.argtypes = (c_size_t, c_int, c_void_p)
    functions.mmgp_plugin_allocate.restype = c_void_p
    functions.mmgp_plugin_begin_pool.argtypes = (c_int, abi.Pool, c_void_p)
    functions.mmgp_plugin_end_pool.argtypes = (c_int, abi.Pool)
    return functions


@pytest.mark.parametrize("is_small", [True, False])
def test_a_graphs_filter_is_taken_over_called_and_destroyed(core, plugin, machine, is_small):
    function, pool = MsvcFunction(is_small), abi.Pool(3, 4)
    plugin.mmgp_plugin_begin_pool(0, pool, function.words)
    ctypes.memset(function.words, 0xFF, 64)  # It was on the caller's stack.
    block = core.block_at(plugin.mmgp_plugin_allocate(MIB, 0, None))
    assert (block.pool.first, block.pool.second) == (3, 4)
    plugin.mmgp_plugin_end_pool(0, pool)
    function.check_used_once(is_small, None)


@pytest.mark.parametrize("is_small", [True, False])
def test_pytorchs_own_code_treats_that_layout_in_the_same_way(is_small):
    if not (torch := importlib.util.find_spec("torch")):
        pytest.skip("there is no PyTorch")
    c10 = ctypes.CDLL(str(Path(torch.origin).with_name("lib") / "c10.dll"))
    name = (
        "?makeDataPtr@InefficientStdFunctionContext@c10@@SA?AVDataPtr@2@PEAXV?$function@$$A6AXPEAX@Z@std@@UDevice@2@@Z"
    )
    function, data_ptr = MsvcFunction(is_small), (c_void_p * 4)()
    c10[name](data_ptr, c_void_p(64), function.words, 0)
    _, deleter, context, _ = data_ptr
    CFUNCTYPE(None, c_void_p)(deleter)(context)
    function.check_used_once(is_small, 64)


def test_a_failure_is_an_exception_of_msvcs_and_the_allocator_goes_on(plugin, set_budget):
    ctypes.CDLL("msvcp140.dll")  # As PyTorch does.
    set_budget(64)
    with pytest.raises(OSError, match="Error") as caught:  # ctypes catches it with __except.
        plugin.mmgp_plugin_allocate(100 * MIB, 0, None)
    assert caught.value.winerror & 0xFFFFFFFF == MSVC_EXCEPTION
    assert plugin.mmgp_plugin_allocate(MIB, 0, None)
