"""Folders that are the user's alone, by their access lists. The system and administrators count as root does."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from ctypes import byref, c_void_p, wintypes
from pathlib import Path

assert sys.platform == "win32"

_SYSTEM = "S-1-5-18"
# The other SIDs are the administrators' group and two aliases for the owner.
_TRUSTED = {_SYSTEM, "S-1-5-32-544", "S-1-3-0", "S-1-3-4"}
_OWN_TOKEN, _TOKEN_USER = c_void_p(-4), 1
_FILE_OBJECT, _OWNER_AND_LIST = 1, 0x1 | 0x4
_SDDL_REVISION = 1
_ALLOWS, _DENIES = 0, 1

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_security = ctypes.WinDLL("advapi32", use_last_error=True)


class _Attributes(ctypes.Structure):
    _fields_ = (("size", wintypes.DWORD), ("descriptor", c_void_p), ("is_inherited", wintypes.BOOL))


class _List(ctypes.Structure):
    _fields_ = (("revision", wintypes.WORD), ("size", wintypes.WORD), ("count", wintypes.WORD))


class _Entry(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_ubyte),
        ("flags", ctypes.c_ubyte),
        ("size", wintypes.WORD),
        ("rights", wintypes.DWORD),
        ("holder", wintypes.DWORD),  # The holder's SID starts here.
    )


def make_private_folder(path: Path) -> None:
    """Creates a folder that inherits no rights, and whose files inherit its rights."""
    user = _user()
    rules = f"O:{user}D:P(A;OICI;FA;;;{user})(A;OICI;FA;;;{_SYSTEM})"
    with _freed() as descriptor:
        parse = _security.ConvertStringSecurityDescriptorToSecurityDescriptorW
        _check(parse(rules, _SDDL_REVISION, byref(descriptor), None))
        attributes = _Attributes(ctypes.sizeof(_Attributes), descriptor, False)
        _check(_kernel.CreateDirectoryW(str(path), byref(attributes)), path)


def is_private(path: Path) -> bool:
    """Checks the folder's rights and those that its files would inherit, as Windows lets anyone traverse a folder."""
    trusted = {_user(), *_TRUSTED}
    owner, entries = c_void_p(), ctypes.POINTER(_List)()
    with _freed() as descriptor:
        if code := _security.GetNamedSecurityInfoW(
            str(path), _FILE_OBJECT, _OWNER_AND_LIST, byref(owner), None, byref(entries), None, byref(descriptor)
        ):
            raise _error(code, path)
        if not owner or not entries or _name(owner) not in trusted:  # With no list, everyone may do everything.
            return False
        for index in range(entries.contents.count):
            entry = ctypes.POINTER(_Entry)()
            _check(_security.GetAce(entries, index, byref(entry)), path)
            kind, holder = entry.contents.kind, c_void_p(ctypes.addressof(entry.contents) + _Entry.holder.offset)
            if kind != _DENIES and (kind != _ALLOWS or _name(holder) not in trusted):
                return False
    return True


def _user() -> str:
    # The buffer holds a pointer to the SID, followed by room for the longest SID.
    found, size = (c_void_p * 32)(), wintypes.DWORD()
    _check(_security.GetTokenInformation(_OWN_TOKEN, _TOKEN_USER, found, ctypes.sizeof(found), byref(size)))
    return _name(c_void_p(found[0]))


def _name(sid: c_void_p) -> str:
    with _freed() as text:
        _check(_security.ConvertSidToStringSidW(sid, byref(text)))
        return ctypes.wstring_at(text)


@contextlib.contextmanager
def _freed() -> Iterator[c_void_p]:
    pointer = c_void_p()
    try:
        yield pointer
    finally:
        _kernel.LocalFree(pointer)


def _check(has_succeeded: int, path: Path | None = None) -> None:
    if not has_succeeded:
        raise _error(ctypes.get_last_error(), path)


def _error(code: int, path: Path | None) -> OSError:
    return OSError(None, ctypes.FormatError(code), path and str(path), code)
