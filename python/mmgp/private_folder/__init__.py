"""Folders that are the user's alone, for sockets and for libraries that get run."""

import contextlib
import os
import stat
import sys
from pathlib import Path

if sys.platform == "win32":
    from mmgp.private_folder import windows_access


def make(path: Path) -> None:
    """Creates a private folder. An existing one is left as it is, so check `is_private` afterwards."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        if sys.platform == "win32":
            windows_access.make_private_folder(path)
        else:
            path.mkdir(mode=0o700)


def is_private(path: Path) -> bool:
    """Returns whether only this user has access. A link or a junction never counts. Raises OSError if it is missing."""
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode):
        return False
    if sys.platform == "win32":
        return status.st_reparse_tag != stat.IO_REPARSE_TAG_MOUNT_POINT and windows_access.is_private(path)
    else:
        return status.st_uid == os.geteuid() and not status.st_mode & 0o077
