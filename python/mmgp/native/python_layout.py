"""Tells the ledger where this CPython keeps its frames. See components/vmm_alloc/ledger/python_stack.h."""

import ctypes
import sys
import sysconfig
import types

from mmgp.native import ledger_abi

_FIELDS = (
    *("thread_frame", "inner_frame", "previous", "code", "first_local", "instruction"),
    *("argument_count", "first_line", "file", "name"),
)
_OFFSETS = {
    (3, 10): (24, -1, 24, 32, 352, 96, 16, 40, 104, 112),
    (3, 11): (56, 8, 48, 32, 72, 56, 56, 72, 112, 120),
    (3, 12): (56, 0, 8, 0, 72, 56, 52, 68, 112, 120),
    (3, 13): (72, -1, 8, 0, 72, 56, 52, 68, 112, 120),
    (3, 14): (72, -1, 8, 0, 80, 56, 52, 68, 112, 120),
}
_FUNCTIONS = {
    "this_thread": "PyGILState_GetThisThreadState",
    "is_subtype": "PyType_IsSubtype",
    "line_at": "PyCode_Addr2Line",
    "length_of": "PyUnicode_GetLength",
    "character_at": "PyUnicode_ReadChar",
}
_DATA_IN_FRAME_OBJECT = 24
_TAG_BITS = 3
_STATE_IN_TEXT = 32
_COMPACT_ASCII = 0x60


def find(module_type: type | None) -> ledger_abi.Python | None:
    """Returns this interpreter's frame layout, or None if its frames are not known to be readable."""
    offsets = _OFFSETS.get(sys.version_info[:2])
    is_special = any(map(sysconfig.get_config_var, ("Py_GIL_DISABLED", "Py_TRACE_REFS")))
    if offsets is None or is_special or sys.implementation.name != "cpython" or sys.maxsize < 1 << 32:
        return None
    functions = {key: ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p) for key, name in _FUNCTIONS.items()}
    layout = ledger_abi.Python(**dict(zip(_FIELDS, offsets, strict=True)), **functions)
    layout.first_instruction = types.CodeType.__basicsize__ if sys.version_info >= (3, 11) else -1
    layout.code_type, layout.module_type = id(types.CodeType), id(module_type) if module_type else None
    layout.text_state, layout.ascii_text = _STATE_IN_TEXT, sys.getsizeof("") - 1
    layout.text_type = id(str) if _can_read_texts(layout) else None
    return layout if _try_out(layout, None, None) else None


def _can_read_texts(layout: ledger_abi.Python) -> bool:
    def is_plain(text: str) -> bool:
        return ctypes.c_uint8.from_address(id(text) + layout.text_state).value & _COMPACT_ASCII == _COMPACT_ASCII

    plain = "a plain text"
    return (
        is_plain(plain)
        and not is_plain("\xe9t\xe9")
        and ctypes.string_at(id(plain) + layout.ascii_text) == plain.encode()
    )


def _try_out(layout: ledger_abi.Python, second: None, third: None) -> bool:
    return _fits(layout)


def _fits(layout: ledger_abi.Python) -> bool:
    """Compares the layout with what Python says of its caller's frame."""
    own = sys._getframe()
    caller = sys._getframe(1)
    frame, code = _address_of(caller), caller.f_code
    if layout.first_instruction < 0:
        offset = 2 * ctypes.c_int.from_address(frame + layout.instruction).value
    else:
        offset = ctypes.c_size_t.from_address(frame + layout.instruction).value - id(code) - layout.first_instruction
    if (
        offset != caller.f_lasti
        or _word(_address_of(own) + layout.previous) != frame
        or _word(frame + layout.code) != id(code)
        or _word(frame + layout.first_local) != id(layout)
        or ctypes.c_int.from_address(id(code) + layout.argument_count).value != code.co_argcount
        or ctypes.c_int.from_address(id(code) + layout.first_line).value != code.co_firstlineno
        or (_word(id(code) + layout.file), _word(id(code) + layout.name)) != (id(code.co_filename), id(code.co_name))
    ):
        return False
    thread = ctypes.PYFUNCTYPE(ctypes.c_size_t)(layout.this_thread)()
    innermost = ctypes.c_size_t.from_address(thread + layout.thread_frame).value
    # This is the only pointer that is followed unchecked, so it comes after all else has matched.
    if layout.inner_frame >= 0:
        innermost = ctypes.c_size_t.from_address(innermost + layout.inner_frame).value
    is_own = innermost == _address_of(own)
    del own  # A frame that refers to itself would stay alive until the next garbage collection.
    return is_own


def _address_of(frame: types.FrameType) -> int:
    return _word(id(frame) + _DATA_IN_FRAME_OBJECT) if sys.version_info >= (3, 11) else id(frame)


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value & ~_TAG_BITS
