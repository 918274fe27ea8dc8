import gzip
import json

import pytest

from isolation import python
from mmgp.cli import main
from mmgp.replay import bundled_traces, read_trace, simulate

MIB = 1 << 20
TRACE = f"a 1 {8 * MIB} 0\na 2 {8 * MIB - 1} 7\na 3 0 0\nf 1\na 1 {4 * MIB} 0\nf 3\n"


@pytest.fixture
def replay(tmp_path, capsys):
    def run(content, *options):
        path = tmp_path / "job.trace"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return main(["replay", str(path), *options]), *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "content",
    [
        TRACE,
        TRACE.strip(),
        TRACE.replace("\n", "\r\n"),
        TRACE.replace("\n", " \n\n \t\n"),
        TRACE.replace(" ", "\t"),
        "\ufeff" + TRACE,
        TRACE.encode("utf-16"),
        gzip.compress(("\ufeff" + TRACE.replace("\n", "\r\n")).encode(), mtime=0),
    ],
    ids=["plain", "no last newline", "CRLF", "blank lines", "tabs", "BOM", "UTF-16", "gzip"],
)
def test_every_spelling_gives_the_same_answer(replay, content):
    status, output, _ = replay(content, "--json")
    answer = json.loads(output)
    assert (status, answer["fits"], answer["peak_live"], answer["peak_reserved"]) == (0, True, 16 * MIB - 1, 16 * MIB)
    assert answer["driver_calls"] > 0
    assert answer["driver_ms"] > 0


@pytest.mark.parametrize(("vram", "status"), [("16MiB", 0), ("101%", 0), ("15 mb", 1), ("0", 1), ("9999TiB", 0)])
def test_the_exit_status_says_whether_it_fits(replay, vram, status):
    result, output, _ = replay(TRACE, "--vram", vram)
    assert result == status
    assert ("does not fit" in output) == bool(status)
    assert "CUDA context needs more on top" in output


def test_a_job_that_does_not_fit_still_has_its_whole_peak(replay):
    answer = json.loads(replay(TRACE, "--vram", "4MiB", "--json")[1])
    assert (answer["fits"], answer["failed_line"], answer["peak_live"]) == (False, 1, 16 * MIB - 1)


@pytest.mark.parametrize(("vram", "is_said"), [("100%", True), ("15MiB", False)])
def test_it_says_why_a_job_fails_in_a_gpu_as_large_as_its_peak(replay, vram, is_said):
    status, output, _ = replay(TRACE, "--vram", vram)
    assert (status, "The tensors alone would fit" in output) == (1, is_said)


def test_an_empty_trace_fits_with_a_warning(replay):
    status, _, error = replay("\n")
    assert (status, "has no events" in error) == (0, True)


@pytest.mark.parametrize(
    "line",
    [
        "x 1",
        "a 9 10",
        "a 9 10 0 0",
        "a 9 -1 0",
        "a 9 1e3 0",
        "a 9 1_0 0",
        f"a 9 {2**64} 0",
        "a 2 1 0",
        "f 3",
        "f",
        "\0" * 9999,
    ],
    ids=lambda line: ascii(line[:12]),
)
def test_a_malformed_line_is_named_even_after_a_shortage(replay, line):
    status, output, error = replay(f"{TRACE}\n{line}\n", "--vram", "2MiB", "--json")
    assert (status, output) == (2, "")
    assert "line 8" in error


def test_damaged_or_missing_files_and_bad_sizes_get_status_2(replay, tmp_path):
    status, _, error = replay(gzip.compress(TRACE.encode())[:-9])
    assert (status, "cut short" in error) == (2, True)
    assert replay(b"\xff\x00\x80")[0] == main(["replay", str(tmp_path)]) == main(["replay", "no-such-file"]) == 2
    with pytest.raises(SystemExit, match="2"):
        replay(TRACE, "--vram", "much")


def test_it_needs_no_torch():
    script = "import sys; sys.modules['torch'] = None; from mmgp.cli import main; main(['replay', 'resnet_train'])"
    assert python("-c", script).stdout.startswith("The job fits")


@pytest.mark.parametrize("name", ["llama_finetune", "llama_generate", "resnet_train", "sdxl_images", "wan_video"])
def test_a_bundled_trace_needs_its_live_peak_and_no_more_than_it_held(name):
    trace = read_trace(bundled_traces()[name])
    roomy = simulate(trace)
    assert roomy.fits
    assert simulate(trace, roomy.peak_reserved * 101 // 100).fits
    assert not simulate(trace, trace.peak_live - 1).fits
