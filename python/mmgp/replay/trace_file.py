"""Reads a trace without holding it: once to check it and sum it up, and again for each replay."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from mmgp.replay import limits, syntax
from mmgp.replay.history import History
from mmgp.replay.source import Source, open_source
from mmgp.replay.syntax import END, FIRST_VERSION_WITH_AN_END, HEADER, OUT_OF_MEMORY, Line, TraceError

_CHARACTERS_SHOWN = 60


class TraceFile:
    """A trace that has been checked. `peak_live`, `devices` and `caveats` are as in `Trace`."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._version = 1
        self._last_line = -1
        self._is_cut_short = False
        history = History()
        for number, text in self._texts():
            try:
                history.add(number, *syntax.parse(text, self._version))
            except ValueError as error:
                raise self._error(number, text, error) from None
            self._last_line = number
        has_no_end = self._version >= FIRST_VERSION_WITH_AN_END and not history.has_ended
        self.caveats = history.caveats(ends_early=has_no_end or self._is_cut_short)
        self.peak_live = history.peak_live()
        self.has_events, self.has_times = history.has_events, history.has_times
        self.operator_devices = history.operator_devices
        self.devices = history.devices | {_unused_number(each.device): each.device for each in self.caveats.fatal_ooms}

    def lines(self) -> Iterator[Line]:
        """Yields what a replay carries out. A fatal request is an allocation here, and a caught one is left out."""
        fatal = {each.line for each in self.caveats.fatal_ooms}
        last_streams: dict[int, int] = {}  # A trace does not give a failed request's stream.
        for number, text in self._texts():
            if number > self._last_line:  # A job that is still running has added this since the check.
                return
            try:
                kind, numbers = syntax.parse(text, self._version)
            except ValueError as error:
                raise self._error(number, text, error) from None
            if kind == "a" and fatal:
                last_streams[self.devices.get(numbers[2], 0)] = numbers[2]
            if kind == OUT_OF_MEMORY and number in fatal:
                size, device = numbers
                yield number, "a", (_unused_number(device), size, last_streams.get(device, _unused_number(device)))
            elif kind not in (OUT_OF_MEMORY, END, "s"):
                yield number, kind, numbers

    def _texts(self) -> Iterator[tuple[int, str]]:
        """Yields the lines after the header. Where a trace has an end mark, a last line that was cut off is dropped."""
        number = 0
        try:
            for index, (number, text) in enumerate(self._source.lines()):
                if index == 0 and text.split()[0] == HEADER:
                    self._read_header(number, text)
                elif text[-1] == "\n" or self._is_whole(text):
                    yield number, text
        except EOFError as error:
            if self._version < FIRST_VERSION_WITH_AN_END:
                place = f"{self._source.path}, line {number + 1}"
                raise TraceError(f"{place}: the gzip data is damaged or cut short ({error})") from None
            self._is_cut_short = True

    def _is_whole(self, unterminated: str) -> bool:
        is_too_long = len(unterminated) >= limits.LINE_LENGTH
        return self._version < FIRST_VERSION_WITH_AN_END or is_too_long or unterminated.strip() == END

    def _read_header(self, number: int, text: str) -> None:
        try:
            self._version = syntax.version_in(text)
        except ValueError as error:
            raise self._error(number, text, error) from None

    def _error(self, number: int, text: str, reason: ValueError) -> TraceError:
        return TraceError(f"{self._source.path}, line {number}: {reason}: {text.strip()[:_CHARACTERS_SHOWN]!r}")


@contextlib.contextmanager
def open_trace(path: Path, most_lines: int | None = None) -> Iterator[TraceFile]:
    """Raises TraceError, with the line, for an impossible history, and OSError if there is no file."""
    with open_source(path, most_lines or limits.LINES) as source:
        yield TraceFile(source)


def _unused_number(device: int) -> int:
    """Returns an ID, or a stream, for a device's fatal request. A trace's own numbers are never negative."""
    return -1 - device
