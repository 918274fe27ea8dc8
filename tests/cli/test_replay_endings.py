"""Traces that stop before the job's end, because it ran out of memory or the recording was cut off."""

import gzip
from pathlib import Path

import pytest
from replay_inputs import Entry, alloc, free, oom, replay, snapshot

from mmgp.replay import bundled_traces, estimate, read_trace, simulate
from mmgp.replay.trace import bundled_traces_with_uses
from mmgp.sizes import GIB, MIB

ALLOCATIONS = "".join(f"a {number} {100 * MIB} 0\n" for number in range(4))
WHOLE = f"mmgp-trace 4\n{ALLOCATIONS}end\n"
USES = f"mmgp-trace 4\no 1 0 1 0 0\na 1 {32 * MIB} 0\nu 1 65536 4\ne 1\nt 1 20000 0 500000 0\n"


@pytest.mark.parametrize("unwinding", [[], [free(1, 500)]], ids=["at once", "after the frees"])
def test_the_request_that_a_job_died_of_is_counted(tmp_path: Path, unwinding: list[Entry]) -> None:
    content = snapshot([alloc(1, 500), oom(800), *unwinding])
    result = replay(tmp_path, content, "--vram", "1GiB", "--json")
    assert (result.status, result.answer["fits"], result.answer["failed_bytes"]) == (1, False, 800 * MIB)
    assert result.answer["peak_live"] == 1300 * MIB
    assert result.answer["fatal_ooms"] == [{"line": 3, "device": 0, "size": 800 * MIB, "live": 500 * MIB}]
    assert "got no further: it asked for 800.00 MiB with 500.00 MiB in use" in replay(tmp_path, content).output


def test_room_for_the_fatal_request_is_no_promise_for_the_rest_of_the_job(tmp_path: Path) -> None:
    content = snapshot([alloc(1, 500), oom(800)])
    result = replay(tmp_path, content, "--vram", "2GiB", "--json")
    assert (result.status, result.answer["fits"], result.answer["peak_reserved"]) == (2, None, 1300 * MIB)
    assert replay(tmp_path, content, "--vram", "2GiB").output.startswith("It is not known whether the whole job fits")
    trace = read_trace(tmp_path / "input")
    assert [event.size for event in trace.events] == [500 * MIB, 800 * MIB]
    assert (simulate(trace, GIB).fits, simulate(trace, 2 * GIB).fits) == (False, None)


def test_errors_that_the_job_caught_are_told_of_but_not_counted(tmp_path: Path) -> None:
    result = replay(tmp_path, snapshot([alloc(1, 500), oom(1600), oom(800), alloc(2, 400)]), "--vram", "1GiB", "--json")
    assert (result.status, result.answer["peak_live"], result.answer["complete"]) == (0, 900 * MIB, True)
    assert "caught 2 out-of-memory errors and went on" in result.answer["note"]
    assert "largest was for 1.56 GiB, with 500.00 MiB in use" in result.answer["note"]


def test_of_several_tries_only_the_last_is_fatal(tmp_path: Path) -> None:
    answer = replay(tmp_path, snapshot([alloc(1, 500), alloc(2, 50), oom(800), free(2, 50), oom(700)]), "--json").answer
    assert (answer["peak_live"], answer["peak_reserved"], answer["caught_ooms"]) == (1200 * MIB, 1200 * MIB, 1)


def test_each_gpu_has_its_own_fatal_request(tmp_path: Path) -> None:
    content = snapshot([alloc(1, 100), oom(800)], [alloc(2, 600)], [oom(1000)])
    answer = replay(tmp_path, content, "--vram", "950MiB", "--json").answer
    assert [(each["device"], each["live"]) for each in answer["fatal_ooms"]] == [(0, 100 * MIB), (2, 0)]
    assert (answer["peak_live"], answer["failed_bytes"]) == (1000 * MIB, 1000 * MIB)
    assert replay(tmp_path, content, "--vram", "1GiB").status == 2


def test_a_request_beyond_any_card_does_not_fit(tmp_path: Path) -> None:
    result = replay(tmp_path, snapshot([oom(1 << 43)]))
    assert (result.status, "got no further" in result.output) == (1, True)


@pytest.mark.parametrize("ending", ["end\n", "end", "end \r\n\n"])
def test_a_trace_with_its_end_mark_is_complete(tmp_path: Path, ending: str) -> None:
    result = replay(tmp_path, WHOLE.replace("end\n", ending), "--json")
    assert (result.status, result.answer["fits"], result.answer["complete"], result.error) == (0, True, True, "")


def test_a_trace_that_is_cut_anywhere_gives_its_whole_lines_and_no_promise(tmp_path: Path) -> None:
    for length in range(len("mmgp-trace 4"), len(WHOLE) - 1):
        result = replay(tmp_path, WHOLE[:length], "--vram", "1GiB", "--json")
        assert (result.status, result.answer["fits"], result.answer["ends_early"]) == (2, None, True)
        assert result.answer["peak_live"] == WHOLE[:length].count(" 0\n") * 100 * MIB


def test_a_gzipped_trace_that_is_cut_anywhere_gives_no_promise(tmp_path: Path) -> None:
    members = [gzip.compress(line.encode()) for line in WHOLE.splitlines(keepends=True)]
    content = b"".join(members)
    assert {replay(tmp_path, content[:length]).status for length in range(1, len(content))} == {2}
    answer = replay(tmp_path, content[: sum(map(len, members[:3])) + 12], "--json").answer
    assert (answer["peak_live"], answer["ends_early"]) == (200 * MIB, True)


def test_a_part_that_does_not_fit_settles_the_question(tmp_path: Path) -> None:
    result = replay(tmp_path, WHOLE.removesuffix("end\n"), "--vram", "150MiB")
    assert (result.status, "does not fit" in result.output, "The trace ends early" in result.output) == (1, True, True)


def test_an_estimate_of_paging_says_that_it_is_for_a_part(tmp_path: Path) -> None:
    whole, part = (replay(tmp_path, USES + end, "--spill", "--vram", "1GiB") for end in ("end\n", ""))
    assert (whole.status, part.status, "the recorded part of the job takes" in part.output) == (0, 2, True)
    died = replay(tmp_path, f"{USES}oom {2 * GIB} 0\nend\n", "--spill", "--vram", "1GiB", "--json")
    assert (died.status, died.answer["ram"] >= GIB) == (2, True)


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (WHOLE + "f 1\n", "line 7: the trace goes on after its `end`"),
        ("mmgp-trace 4\noom 5\n", "expected `oom BYTES DEVICE`"),
        ("mmgp-trace 3\nend\n", "line 2: expected"),
    ],
)
def test_a_misplaced_or_malformed_mark_is_named(tmp_path: Path, content: str, named: str) -> None:
    result = replay(tmp_path, content)
    assert (result.status, result.output, named in result.error) == (2, "", True)


@pytest.mark.parametrize("header", ["", "mmgp-trace 1\n", "mmgp-trace 2\n", "mmgp-trace 3\n"])
def test_an_earlier_version_needs_neither_an_end_mark_nor_a_last_newline(tmp_path: Path, header: str) -> None:
    result = replay(tmp_path, header + ALLOCATIONS.strip(), "--json")
    assert (result.status, result.answer["fits"], result.answer["peak_live"]) == (0, True, 400 * MIB)


def test_a_trace_in_memory_gives_the_answers_of_its_file(tmp_path: Path) -> None:
    plain, with_uses = bundled_traces()["resnet_train"], bundled_traces_with_uses()["resnet_train"]
    outcome = simulate(read_trace(plain))
    assert vars(outcome).items() <= replay(tmp_path, plain.read_bytes(), "--json").answer.items()
    slowdown = estimate(read_trace(with_uses), 4 * GIB)
    answer = replay(tmp_path, with_uses.read_bytes(), "--json", "--spill", "--vram", "4GiB").answer
    assert vars(slowdown).items() <= answer.items()
