"""Input that is too large, or that is built to cost far more than its size."""

import gzip
import pickle
import tracemalloc
from pathlib import Path

import pytest
from replay_inputs import alloc, free, replay, segment, snapshot

from isolation import ROOT, python
from mmgp.replay import limits, plain_pickle
from mmgp.sizes import GIB, MIB, in_words

NESTED = b")" + pickle.TUPLE1 * 500_000
DOUBLING = b")\x94" + b"".join(b"h%c\x86\x94" % level for level in range(100))  # Each tuple holds the previous twice.
ONE = [alloc(1, 10)]


def in_place_of_marker(content: bytes, opcodes: bytes) -> bytes:
    """Python's pickler cannot write these values, so their opcodes replace those of the number 0x7F7F7F7F."""
    assert b"J\x7f\x7f\x7f\x7f" in content
    return content.replace(b"J\x7f\x7f\x7f\x7f", opcodes)


def entry_with(key: str, opcodes: bytes) -> bytes:
    return in_place_of_marker(snapshot([{**alloc(1, 10), key: 0x7F7F7F7F}], protocol=2), opcodes)


HOSTILE = {
    "nested tuples": (lambda: b"\x80\x04" + NESTED + b".", "no memory snapshot"),
    "nested tuples as a key": (lambda: b"\x80\x04}" + NESTED + b"Ns.", "damaged"),
    "nested tuples in a set": (lambda: b"\x80\x04\x8f(" + NESTED + b"\x90.", "no memory snapshot"),
    "nested tuples as a pool": (lambda: entry_with("pool_id", NESTED), "no memory snapshot"),
    "nested tuples as a stream": (lambda: entry_with("stream", NESTED), "no memory snapshot"),
    "doubling tuples as a key": (lambda: b"\x80\x04}" + DOUBLING + b"Ns.", "damaged"),
    "a huge index into the memo": (lambda: b"\x80\x02Nr\xff\xff\xff\x7f.", "LONG_BINPUT"),
    "a huge string": (lambda: b"\x80\x04X\xff\xff\xff\x7fabc.", "too long"),
    "a huge number": (lambda: pickle.dumps({1 << 1000: 0}), "LONG1"),
    "shared entries": (lambda: snapshot(*[[alloc(1, 1), free(1, 1)] * 50_000] * 100), "5,000,000 entries"),
    "shared blocks": (lambda: snapshot(ONE, segments=[{**segment(1), "blocks": [{}] * 9999}] * 9999), "5,000,000"),
    "shared histories": (lambda: snapshot(*[ONE] * 9999), "128 GPUs"),
    "blank lines": (lambda: gzip.compress(b"\n" * MIB) * 4096, "50,000,000 lines"),
    "fewer blank lines": (lambda: gzip.compress(b"\n" * MIB) * 40, "100,000 blank lines"),
    "events": (lambda: gzip.compress(b"a 1 512 0\nf 1\n" * 75_000) * 4096, "50,000,000 lines"),
    "one enormous line": (lambda: gzip.compress(b"a" * MIB) * 64, "shorter than 4,096 characters"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_input_is_refused_with_its_reason(tmp_path: Path, name: str) -> None:
    make, named = HOSTILE[name]
    (path := tmp_path / "input").write_bytes(make())
    result = python("-m", "mmgp", "replay", path)  # A crash must not take the other tests with it.
    assert (result.returncode, result.stdout) == (2, "")
    assert named in result.stderr


def numbered(form: str) -> str:
    return "mmgp-trace 3\n" + "".join(form.format(number) for number in range(1, 11))


@pytest.mark.parametrize(
    ("limit", "needed", "content", "named"),
    [
        ("BYTES", 1000, gzip.compress(b" " * 1000), "999 bytes of content"),
        ("BYTES", len(snapshot(ONE)), gzip.compress(snapshot(ONE)), "bytes of content"),
        ("LINES", 10, "\n" * 10, "9 lines"),
        ("LINES", 10, "\r" * 10, "9 lines"),
        ("BLANK_LINES", 10, "a 1 1 0\n\nf 1\n\n" + "\n" * 10, "9 blank lines"),
        ("LIVE_ALLOCATIONS", 10, numbered("a {} 1 0\n"), "9 allocations"),
        ("STREAMS", 10, numbered("a 1 1 {}\nf 1\n"), "9 streams"),
        ("STREAMS", 10, numbered("s {} 0\n"), "9 streams"),
        ("POOLS", 10, numbered("a 1 1 0 {0}\nf 1\np {0}\n"), "9 pools"),
        ("DEVICES", 10, numbered("s 1 {}\n"), "9 GPUs"),
        ("SNAPSHOT_ENTRIES", 3, snapshot(ONE, segments=[segment(1)]), "2 entries"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isupper() else "",
)
def test_input_at_a_limit_is_read_and_input_past_it_is_not(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, limit: str, needed: int, content: str | bytes, named: str
) -> None:
    monkeypatch.setattr(limits, limit, needed)
    assert replay(tmp_path, content).status == 0
    monkeypatch.setattr(limits, limit, needed - 1)
    result = replay(tmp_path, content)
    assert (result.status, result.output, named in result.error) == (2, "", True)


def test_a_pickle_with_too_many_values_is_refused(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(limits, "PICKLED_VALUES", 1000)
    assert replay(tmp_path, snapshot(ONE)).status == 0
    assert "more than 1,000 values" in replay(tmp_path, snapshot(ONE, more=[{} for _ in range(1000)])).error


def test_paging_has_a_lower_limit_on_lines(tmp_path: Path) -> None:
    result = replay(tmp_path, gzip.compress(b"\n" * MIB) * 10, "--spill", "--vram", "1GiB")
    assert (result.status, "more than 10,000,000 lines" in result.error) == (2, True)


def test_the_manual_states_every_limit() -> None:
    manual = (ROOT / "docs/commands.md").read_text(encoding="utf-8")
    values = [value for name, value in vars(limits).items() if name.isupper() and name != "GIB"]
    stated = [in_words(value).replace(".00", "") if value >= GIB else f"{value:,}" for value in values]
    assert [each for each in stated if f"| {each}" not in manual] == []


def test_memory_does_not_grow_with_a_traces_length(tmp_path: Path) -> None:
    def peak(pairs: int) -> int:
        content = gzip.compress("".join(f"a {number} 512 0\nf {number}\n" for number in range(pairs)).encode())
        tracemalloc.start()
        try:
            assert replay(tmp_path, content, "--vram", "1GiB").status == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(20_000) - peak(2_000) < MIB  # Holding the events would take four times that.


def test_a_trace_can_come_through_a_pipe() -> None:
    result = python("-m", "mmgp", "replay", "/dev/stdin", "--vram", "50%", input=f"a 1 {8 * MIB} 0\n")
    assert (result.returncode, "does not fit in 4.00 MiB" in result.stdout) == (1, True)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_data_loads_as_python_loads_it(tmp_path: Path, protocol: int) -> None:
    numbers = [0, 255, 256, 65536, -1, 2**31, 2**64 - 1, 0.5, True, None]
    strings = ["é" * length for length in (*range(300), 40_000, 200_000)]
    data = {"rows": [{"numbers": [*numbers], "text": f"{row}{text}"} for row, text in enumerate(strings)] * 2}
    (path := tmp_path / "data").write_bytes(pickle.dumps(data | {"tuples": ((), (1,), (1, 2, 3, 4))}, protocol))
    with path.open("rb") as file:
        assert plain_pickle.load(file) == data | {"tuples": [[], [1], [1, 2, 3, 4]]}


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_gzipped_snapshot_gives_the_same_answer(tmp_path: Path, protocol: int) -> None:
    content = snapshot([alloc(1, 10), free(1, 10), alloc(2, 30)], segments=[segment(20)], protocol=protocol)
    plain = replay(tmp_path, content, "--json")
    assert (plain.answer["peak_live"], replay(tmp_path, gzip.compress(content), "--json")) == (50 * MIB, plain)
