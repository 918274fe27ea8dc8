"""`mmgp replay --spill`, and the lines of a trace that tell of uses."""

import gzip
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from isolation import python
from mmgp.cli import main
from mmgp.sizes import MIB

Replay = Callable[..., tuple[int, str, str]]
LAYERS, SIZE = 16, 32 * MIB
HALF = ("--spill", "--vram", "50%")


def job(passes: int = 4) -> str:
    """Makes each layer's weights, and then reads them in turn, in operators of half a millisecond."""
    lines = ["mmgp-trace 3"]
    for number in range(LAYERS * (passes + 1)):
        layer = number % LAYERS
        makes = [f"o {number} 0 1 0 0", f"a {layer} {SIZE} 0", f"u {layer} 65536 4"]
        lines += makes if number < LAYERS else [f"o {number} 0 2 0 0", f"u {layer} 0 0"]
        lines += [f"e {number}", f"t {number} 20000 0 500000 0"]
    return "\n".join(lines) + "\n"


@pytest.fixture
def replay(tmp_path: Path, capsys: pytest.CaptureFixture[str]) -> Replay:
    def run(content: str | bytes, *options: str) -> tuple[int, str, str]:
        (path := tmp_path / "job.trace").write_bytes(content if isinstance(content, bytes) else content.encode())
        try:
            status = main(["replay", str(path), *options])
        except SystemExit as error:
            status = error.code
        return status, *capsys.readouterr()

    return run


def estimate(replay: Replay, vram: str, *options: str, content: str | bytes = job()) -> dict[str, Any]:
    status, output, error = replay(content, "--spill", "--json", "--vram", vram, *options)
    assert (status, error) == (0, "")
    return json.loads(output)


def test_the_answer_is_labelled_as_simulated(replay: Replay) -> None:
    answer = estimate(replay, "50%")
    assert (answer["simulated"], answer["vram"], answer["peak_live"]) == (True, LAYERS * SIZE // 2, LAYERS * SIZE)
    assert f"takes {answer['slowdown']:.2f} times as long. That is simulated" in replay(job(), *HALF)[1]


def test_less_vram_or_a_slower_bus_is_slower(replay: Replay) -> None:
    roomy, tight, tighter = (estimate(replay, vram, "--bus", "10") for vram in ("200%", "75%", "35%"))
    assert (roomy["slowdown"], roomy["moved_in"], roomy["ram"]) == (pytest.approx(1, abs=0.02), 0, 0)
    assert roomy["slowdown"] < tight["slowdown"] < tighter["slowdown"]
    assert estimate(replay, "35%")["slowdown"] < tighter["slowdown"]
    assert estimate(replay, "35%", "--bus", "10GB/s") == tighter
    assert tighter["seconds"] >= tighter["moved_in"] / 10e9 > 0


@pytest.mark.parametrize(
    "content",
    [job().replace("\n", "\r\n"), job().encode("utf-16"), gzip.compress(job().encode())],
    ids=["CRLF", "UTF-16", "gzip"],
)
def test_every_spelling_gives_the_same_estimate(replay: Replay, content: str | bytes) -> None:
    assert estimate(replay, "50%", content=content) == estimate(replay, "50%")


def test_uses_change_nothing_without_spill(replay: Replay) -> None:
    plain = "".join(line for line in job().splitlines(keepends=True) if line.startswith("a"))
    assert replay(job(), "--json") == replay(plain, "--json")
    assert (replay(job(), "--vram", "101%")[0], replay(job(), "--vram", "50%")[0]) == (0, 1)


@pytest.mark.parametrize("header", ["", "mmgp-trace 1\n", "mmgp-trace 2\n", "mmgp-trace 3\n"])
def test_a_trace_without_uses_opens_but_gives_no_estimate(replay: Replay, header: str) -> None:
    content = f"{header}a 1 {SIZE} 0\nf 1\n"
    assert json.loads(replay(content, "--json")[1])["peak_live"] == SIZE
    status, output, error = replay(content, *HALF)
    assert (status, output, "Record one with `mmgp run --record`" in error) == (2, "", True)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--spill"], "--spill needs --vram"),
        (["--vram", "50%", "--bus", "25"], "--bus needs --spill"),
        ([*HALF, "--bus", "fast"], "--bus"),
        *((["--spill", "--vram", size], "give a unit") for size in ("12", "0", "0%")),
        *(([*HALF, f"--bus={rate}"], "a rate from") for rate in ("0", "-1", "nan", "inf", "25e9")),
    ],
)
def test_a_mistake_in_the_options_is_named(replay: Replay, options: list[str], named: str) -> None:
    status, output, error = replay(job(), *options)
    assert (status, output, named in error.splitlines()[-1]) == (2, "", True)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("o 99 0 2", "expected `o NUMBER DEVICE OPERATOR KIND SKIPPED`"),
        ("u 1 0", "expected `u ID SLOT FLAGS`"),
        ("x", "expected `x ID`"),
        ("e 1 2", "expected `e NUMBER`"),
        ("t 1 2 3", "expected `t NUMBER CPU GAP BUSY IDLE`"),
        ("t 1 2 3 4.5 0", "whole numbers"),
        ("u 1 -1 0", "whole numbers"),
        ("u 77 0 0", "allocation 77 is not live"),
        ("x 77", "allocation 77 is not live"),
        ("o 99 0 2 4 0", "KIND is at most 3"),
        (f"o 99 0 {2**32} 0 0", "OPERATOR is at most"),
        ("u 1 0 8", "FLAGS is at most 7"),
        (f"t 1 {2**64} 0 0 0", "CPU is at most"),
    ],
)
def test_a_malformed_line_is_named(replay: Replay, line: str, named: str) -> None:
    status, output, error = replay(f"{job()}{line}", *HALF)
    assert (status, output) == (2, "")
    assert f"line {len(job().splitlines()) + 1}: " in error
    assert named in error


def test_an_older_version_cannot_have_uses(replay: Replay) -> None:
    status, _, error = replay(job().replace("mmgp-trace 3", "mmgp-trace 2"), *HALF)
    assert (status, "line 2: " in error) == (2, True)


@pytest.mark.parametrize("lost", [1, 2, 3])
def test_a_recording_that_ends_inside_an_operator_gives_an_estimate(replay: Replay, lost: int) -> None:
    found = estimate(replay, "50%", content="\n".join(job().splitlines()[:-lost]))
    assert found["slowdown"] == pytest.approx(estimate(replay, "50%")["slowdown"], rel=0.1)


def test_a_trace_with_no_times_gives_no_estimate(replay: Replay) -> None:
    status, output, error = replay("".join(line for line in job().splitlines(True) if line[0] != "t"), *HALF)
    assert (status, output, "how long" in error) == (2, "", True)


@pytest.mark.parametrize("tail", ["u 1 0 0\nx 1", "e 5\ne 5", "o 90 0 1 0 0\no 90 0 1 0 0\nu 1 0 0\nf 1\ne 7"])
def test_lines_out_of_their_order_do_no_harm(replay: Replay, tail: str) -> None:
    assert estimate(replay, "50%", content=job() + tail)["slowdown"] >= 1


def test_a_bundled_job_gives_an_estimate_with_no_torch() -> None:
    arguments = ["replay", "resnet_train", *HALF]
    script = f"import sys; sys.modules['torch'] = None; from mmgp.cli import main; main({arguments})"
    assert python("-c", script).stdout.startswith("With paging in")
