"""Loads a pickle of plain data from a file that cannot be trusted.

Refusing global names keeps a pickle from running code, but Python's unpickler can still be crashed or stalled. It
hashes the keys of dictionaries and the members of sets, and the hash of a tuple recurses with no limit and no cache. It
also allocates whatever a length or a memo's index asks for. So the opcodes are screened first, and the unpickler sees
only those that have passed, with every tuple and set turned into a list, which has no hash.
"""

import io
import pickle
import pickletools
import re
from typing import IO, Any, NoReturn

from mmgp.replay import limits
from mmgp.sizes import KIB, MIB

MAGIC = pickle.PROTO

_CHUNK = 64 * KIB
_LONGEST_STRING = 16 * MIB
_LONGEST_NUMBER = 9  # This many bytes hold any integer of 64 bits. Longer ones can be chosen to collide as keys.


def _one_of(*opcodes: bytes) -> bytes:
    return b"[" + re.escape(b"".join(opcodes)) + b"]"


def _counted(opcode: bytes, width: int, longest: int) -> bytes:
    """Matches an opcode, a length of `width` bytes, and that many bytes."""
    forms = (re.escape(length.to_bytes(width, "little")) + b".{%d}" % length for length in range(longest + 1))
    return re.escape(opcode) + b"(?:" + b"|".join(forms) + b")"


# These opcodes make no object. Most of a snapshot is runs of them, which refer to the frames of stack traces.
_REFERENCES = [
    _one_of(pickle.BINGET, pickle.BINPUT, pickle.BININT1, pickle.PROTO) + b".",
    _one_of(pickle.LONG_BINGET) + b"....",
    _one_of(pickle.MEMOIZE, pickle.MARK, pickle.NONE, pickle.NEWTRUE, pickle.NEWFALSE),
    _one_of(pickle.APPEND, pickle.APPENDS, pickle.SETITEM, pickle.SETITEMS),
    _one_of(pickle.LONG_BINPUT) + b"...[\x00\x01]",
]
# The unpickler passes what precedes BINPERSID to `persistent_load`, which makes a list of it.
_AS_LISTS = {opcode: opcode + pickle.BINPERSID for opcode in (pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)} | {
    pickle.EMPTY_TUPLE: pickle.EMPTY_LIST,
    pickle.TUPLE: pickle.LIST,
    pickle.EMPTY_SET: pickle.EMPTY_LIST,
    pickle.ADDITEMS: pickle.APPENDS,
    pickle.FROZENSET: pickle.LIST,
}
_VALUES = [
    b"(?:" + b"|".join(_REFERENCES) + b"){1,16}",
    _one_of(pickle.EMPTY_DICT, pickle.EMPTY_LIST, *_AS_LISTS),
    _one_of(pickle.BININT) + b"....",
    _one_of(pickle.BININT2) + b"..",
    _one_of(pickle.BINFLOAT) + b".{8}",
    _counted(pickle.LONG1, 1, _LONGEST_NUMBER),
    _counted(pickle.SHORT_BINUNICODE, 1, 255),
    _counted(pickle.SHORT_BINBYTES, 1, 255),
    _counted(pickle.BINUNICODE, 4, 255),
    _counted(pickle.BINBYTES, 4, 255),
]
# `pickletools` would do this too, but takes minutes for a large snapshot. A frame's header is matched outside the
# group, and so is dropped. The last alternative takes the rest of a chunk, from the first opcode that is not listed.
_VALUE = b"|".join(_VALUES)
_TOKEN = _one_of(pickle.FRAME) + b".{8}|(" + _VALUE + b"|.+)"
_LONGEST_TOKEN = 1 + 4 + 255


class _DataOnly(pickle.Unpickler):
    """An unpickler that refuses every global name. A pickle needs one to run code, and a snapshot needs none."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise ValueError(f"it refers to {module:.60}.{name:.60}, and a snapshot holds only plain data. Nothing was run")

    def persistent_load(self, pid: Any) -> list[Any]:
        return list(pid)


def load(file: IO[bytes]) -> Any:
    """Returns the data, with lists for tuples and sets. Raises ValueError if it is damaged, too large or not plain."""
    try:
        return _DataOnly(io.BufferedReader(_screened(file), _CHUNK)).load()
    except (pickle.UnpicklingError, EOFError, UnicodeError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"the pickle is damaged or cut short ({error})") from None


def _screened(file: IO[bytes]) -> io.BytesIO:
    """Returns the opcodes that the unpickler may see, up to the first at which it stops."""
    token, value = re.compile(_TOKEN, re.DOTALL), re.compile(_VALUE, re.DOTALL)
    passed, rest, count = io.BytesIO(), b"", 0
    while True:
        more = file.read(_CHUNK) if len(rest) < _LONGEST_TOKEN else b""
        tokens = token.findall(rest + more)
        rest = tokens.pop() if tokens and tokens[-1] and not value.fullmatch(tokens[-1]) else b""
        if (count := count + len(tokens)) > limits.PICKLED_VALUES:
            raise limits.LimitError(limits.PICKLED_VALUES, "values")
        passed.write(b"".join(map(_AS_LISTS.get, tokens, tokens)))
        if more and len(rest) < _LONGEST_TOKEN:  # The chunk may have ended inside an opcode.
            continue
        if rest[:1] not in (pickle.BINUNICODE, pickle.BINBYTES):
            passed.write(_last_opcode(rest))
            passed.seek(0)
            return passed
        end = 5 + int.from_bytes(rest[1:5], "little")
        if end > _LONGEST_STRING:
            raise pickle.UnpicklingError("a string is too long")
        rest += file.read(max(end - len(rest), 0))
        if len(rest) < end:
            raise EOFError("it ends inside a string")
        passed.write(rest[:end])
        rest = rest[end:]


def _last_opcode(rest: bytes) -> bytes:
    """Returns an opcode at which the unpickler stops. For a global name it does so by raising, and gives the name."""
    if rest[:1] in (pickle.STOP, pickle.STACK_GLOBAL):
        return rest[:1]
    if rest[:1] == pickle.GLOBAL:
        return b"\n".join(rest.split(b"\n", 2)[:2]) + b"\n"
    opcode = next((each for each in pickletools.opcodes if each.code.encode("latin-1") == rest[:1]), None)
    raise pickle.UnpicklingError(f"its opcode {opcode.name} is not one of a snapshot's" if opcode else "it has no end")
