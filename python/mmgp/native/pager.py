"""The library that tells the pager what PyTorch does with its storages. Each torch release needs its own build."""

import ctypes
import os
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int32, c_int64, c_void_p, py_object, pythonapi
from enum import IntEnum
from pathlib import Path
from typing import Any

from mmgp.errors import UnavailableError
from mmgp.native import abi
from mmgp.native.libraries import NativeLibrary, require_built_for
from mmgp.native.paging_abi import Paging
from mmgp.native.pytorch import Torch
from mmgp.native.vmm_alloc import Core, Library

ABI = 1
CLAIM_OF_THE_MODULE = 256

ClaimOfCaller = CFUNCTYPE(c_int32, c_int32)


class Method(IntEnum):
    TENSOR_DATA_PTR = 0
    TENSOR_CONST_DATA_PTR = 1
    STORAGE_DATA_PTR = 2
    STORAGE_RESIZE = 3
    INDUCTOR_EMPTY = 4


class Interpreter(ctypes.Structure):
    _fields_ = (
        abi.fields(c_void_p, "call call_with_tuple globals has_gil")
        + abi.fields(ClaimOfCaller, "claim_of_caller")
        + abi.fields(c_int64, "tensor_offset storage_offset")
    )


FUNCTIONS: abi.Signatures = {
    "mmgp_pager_abi": (c_int32,),
    "mmgp_pager_vmm_abi": (c_int32,),
    "mmgp_pager_torch": (c_int32,),
    "mmgp_pager_version": (c_char_p,),
    "mmgp_pager_connect": (c_char_p, c_void_p, POINTER(Interpreter), POINTER(c_char_p), c_int32),
    "mmgp_pager_set_mode": (c_char_p, Paging),
    "mmgp_pager_show_operators": (None,),
    "mmgp_pager_vouch": (None, c_char_p),
    "mmgp_pager_wrap": (c_void_p, Method, c_void_p, c_char_p),
    "mmgp_pager_note_new": (None, c_void_p),
    "mmgp_pager_call": (py_object, c_void_p, py_object),
    "mmgp_pager_fix": (None, c_void_p, c_char_p),
}


def pager_library(torch: Torch, library: Library) -> NativeLibrary:
    torch.require_cuda()
    return NativeLibrary("pager", torch, library.path)


class PagerLibrary:
    """The loaded library, which changes nothing until `connect`. Its calls keep the GIL.

    PyTorch and vmm_alloc must be loaded first.
    """

    def __init__(self, torch: Torch, library: Library, loaded: ctypes.PyDLL | None = None) -> None:
        self._c = c = loaded or pager_library(torch, library).load(ctypes.PyDLL)
        self._torch = torch
        self.path = Path(c._name)
        require_built_for(torch, c, ABI, lambda: (c.mmgp_pager_abi(), c.mmgp_pager_torch()))
        require_built_for(torch, c, abi.NUMBER, lambda: (c.mmgp_pager_vmm_abi(), c.mmgp_pager_torch()))
        abi.declare(c, FUNCTIONS)
        self.version: str = c.mmgp_pager_version().decode()

    def connect(self, core: Core, claim_of_caller: Callable[[int], int], tensor: Any, on_cpu: bool = False) -> None:
        """Connects PyTorch to the core's pager for good. `tensor` only shows how such objects are laid out."""
        names = ("PyObject_CallFunctionObjArgs", "PyObject_CallObject", "PyEval_GetGlobals", "PyGILState_Check")
        self._interpreter = Interpreter(
            *(ctypes.cast(pythonapi[name], c_void_p) for name in names),
            ClaimOfCaller(claim_of_caller),
            _offset_of_impl(tensor),
            _offset_of_impl(tensor.untyped_storage()),
        )
        pythonapi.Py_IncRef(py_object(self))  # Its callback may be called while the interpreter is being torn down.
        folders = [os.fsencode(each) + os.sep.encode() for each in (self._torch.root, Path(__file__).parents[1])]
        own_folders = (c_char_p * (len(folders) + 1))(*folders)
        _check(self._c.mmgp_pager_connect(core.handle, self._interpreter, own_folders, on_cpu))

    def set_mode(self, mode: Paging) -> None:
        _check(self._c.mmgp_pager_set_mode(mode))

    def show_operators(self) -> None:
        """Lets observers see the view operators again, which the pager hides to save time."""
        self._c.mmgp_pager_show_operators()

    def vouch(self, namespace: str) -> None:
        self._c.mmgp_pager_vouch(namespace.encode())

    def wrap(self, method: Method, owner: object, name: str) -> None:
        """Replaces a class's method, or a module's function, by a native one that tells the pager of its calls."""
        original = getattr(owner, name)
        pythonapi.Py_IncRef(py_object(original))
        definition = self._c.mmgp_pager_wrap(method, id(original), (original.__doc__ or "").encode())
        if isinstance(owner, type):
            new_method = ctypes.PYFUNCTYPE(py_object, py_object, c_void_p)(("PyDescr_NewMethod", pythonapi))
            setattr(owner, name, new_method(getattr(original, "__objclass__", owner), definition))
        else:
            new_function = ctypes.PYFUNCTYPE(py_object, c_void_p, c_void_p, c_void_p)(("PyCFunction_NewEx", pythonapi))
            setattr(owner, name, new_function(definition, None, None))

    def note_new(self, storage_address: int) -> None:
        """Tracks a StorageImpl that this thread has just made."""
        self._c.mmgp_pager_note_new(storage_address)

    def call(self, storage_address: int, function: Callable[[], Any]) -> Any:
        """Calls a function that reads or writes a StorageImpl where it is, and keeps no address."""
        return self._c.mmgp_pager_call(storage_address, function)

    def fix(self, storage_address: int, reason: str) -> None:
        """Brings a StorageImpl back to VRAM if it can, and leaves it in place for good."""
        self._c.mmgp_pager_fix(storage_address, reason.encode())


def _check(reason: bytes | None) -> None:
    if reason:
        raise RuntimeError(f"mmgp's pager failed: {reason.decode(errors='replace')}")


def _offset_of_impl(it: Any) -> int:
    """Finds where one of PyTorch's Python objects holds the address of its C++ object."""
    word = ctypes.sizeof(c_void_p)
    for offset in range(object.__basicsize__, type(it).__basicsize__ - word + 1, word):
        if c_void_p.from_address(id(it) + offset).value == it._cdata:
            return offset
    raise UnavailableError(f"This PyTorch's {type(it).__name__} objects are laid out in a way that mmgp does not know.")
