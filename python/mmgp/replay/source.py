"""Turns a file into a trace's text. It may be gzipped or not, a trace or a snapshot, and on a disk or in a pipe."""

import codecs
import contextlib
import functools
import gzip
import io
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmgp.replay import limits, plain_pickle, snapshot
from mmgp.replay.syntax import TraceError
from mmgp.sizes import MIB, in_words

_GZIP_MAGIC = b"\x1f"  # This is only its first byte, so that a file that was cut after that does not read as blank.


class Source:
    """A file that is within the limits on size, and whose lines can be read more than once."""

    def __init__(self, path: Path, file: Any, most_lines: int) -> None:
        self.path, self._file, self._most_lines = path, file, most_lines
        self._snapshot: list[str] | None = None
        try:
            if self._measure():
                self._snapshot = snapshot.lines_of(plain_pickle.load(self._content()))
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise TraceError(f"{path}: the gzip data is damaged or cut short ({error})") from None
        except ValueError as error:
            raise TraceError(f"{path}: {error}") from None

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yields the lines that are not blank, with their numbers. Raises EOFError where gzip data is cut short."""
        if self._snapshot is not None:
            yield from enumerate(self._snapshot)
            return
        try:
            content = self._content()
            is_wide = content.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = io.TextIOWrapper(content, "utf-16" if is_wide else "utf-8-sig", errors="replace")
            try:
                yield from self._without_blanks(iter(functools.partial(text.readline, limits.LINE_LENGTH), ""))
            finally:
                if not text.closed:
                    text.detach()  # Otherwise the wrapper would close the file.
        except (zlib.error, gzip.BadGzipFile, limits.LimitError) as error:
            raise TraceError(f"{self.path}: {error}") from None

    def _without_blanks(self, lines: Iterator[str]) -> Iterator[tuple[int, str]]:
        blanks = 0
        for number, line in enumerate(lines, 1):
            if number > self._most_lines:  # A job may still be writing the file.
                raise limits.LimitError(self._most_lines, "lines")
            if not line.isspace():
                yield number, line
            elif (blanks := blanks + 1) > limits.BLANK_LINES + number - blanks:
                raise limits.LimitError(limits.BLANK_LINES, "blank lines beyond one for each event")

    def _content(self) -> Any:
        """Returns the bytes from the start. It detects gzip by the content, not the name."""
        self._file.seek(0)
        is_gzipped = self._file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
        self._file.seek(0)
        return gzip.GzipFile(fileobj=self._file, mode="rb") if is_gzipped else self._file

    def _measure(self) -> bool:
        """Checks the size before anything is parsed, which would be far slower. Returns whether it is a snapshot."""
        is_snapshot, lines = False, 0
        with contextlib.suppress(EOFError):  # Whether the part before such an end can be used depends on its version.
            content = self._content()
            is_snapshot = content.peek(1).startswith(plain_pickle.MAGIC)
            for chunk in _chunks(content):
                lines += 0 if is_snapshot else chunk.count(b"\n") or chunk.count(b"\r")
                if lines > self._most_lines:
                    raise limits.LimitError(self._most_lines, "lines")
        return is_snapshot


@contextlib.contextmanager
def open_source(path: Path, most_lines: int) -> Iterator[Source]:
    """Raises TraceError for a file that is damaged or too large, and OSError for one that cannot be read."""
    with path.open("rb") as file:
        if file.seekable():
            yield Source(path, file, most_lines)
            return
        with tempfile.TemporaryFile() as copy:  # A pipe can be read only once.
            try:
                copy.writelines(_chunks(file))
            except limits.LimitError as error:
                raise TraceError(f"{path}: {error}") from None
            yield Source(path, copy, most_lines)


def _chunks(file: Any) -> Iterator[bytes]:
    total = 0
    while chunk := file.read(MIB):
        if (total := total + len(chunk)) > limits.BYTES:
            raise limits.LimitError(in_words(limits.BYTES), "of content")
        yield chunk
