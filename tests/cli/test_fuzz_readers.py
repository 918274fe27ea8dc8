"""Whatever a file holds, its reader gives a result, or status 2 with a message.

The damage is seeded. For a longer run, set FUZZ_ROUNDS, and FUZZ_SEED for other inputs. The input that made a test fail
stays in that test's temporary folder.
"""

import copy
import gzip
import json
import os
import pickle
import random
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import pytest
from replay_inputs import alloc, free, oom, replay, segment, snapshot

from isolation import ROOT
from mmgp._reports import report_files
from mmgp.allocator.debug.__main__ import main as read_reports
from mmgp.replay import read_trace
from mmgp.sizes import MIB

ROUNDS, SEED = int(os.environ.get("FUZZ_ROUNDS", "500")), int(os.environ.get("FUZZ_SEED", "0"))
NUMBERS = [0, 1, 2, 3, 7, -1, MIB + 1, 2**31, 2**32 - 1, 2**32, 2**60, 2**63, 2**64, 10**400]
VALUES = [*NUMBERS, None, True, 0.5, float("nan"), float("inf"), "", "oom", "é|\n", "\ud800", [], {}, [[]], [0, 0]]
VERSION_1 = f"a 1 {8 * MIB} 0\na 2 100 7\nf 1\na 1 {30 * MIB} 0\nf 2\n"
VERSION_2 = f"{VERSION_1}s 2 1\na 3 {4 * MIB} 2\na 4 {6 * MIB} 0 1\nr 1 7\nf 4\np 1\n"
VERSION_3 = VERSION_2 + "".join(
    f"o {n} 0 5 {n % 4} 0\nu 1 0 1\na {n} {16 * MIB} 0\nu {n} 1 4\n{'x 1' * (n == 13)}\ne {n}\nt {n} 9000 0 50000 0\n"
    for n in range(10, 14)
)
TRACES = [
    VERSION_1,
    f"mmgp-trace 2\n{VERSION_2}",
    f"mmgp-trace 3\n{VERSION_3}",
    f"mmgp-trace 4\noom {MIB} 0\n{VERSION_3}end\n",
    f"mmgp-trace 4\n{VERSION_3}oom {MIB} 1\nend\n",
]
SNAPSHOT = pickle.loads(
    snapshot(
        [
            {**each, "frames": each["frames"][:1]}
            for each in (free(5, 2), alloc(1, 10), oom(90), {**alloc(2, 4), "pool_id": (0, 1)}, free(1, 10))
        ],
        [{**alloc(3, 6), "frames": []}],
        segments=[segment(20)],
    )
)
REPORTS = sorted((ROOT / "tests/telemetry/stored").glob("*ram-*.json"))


def with_damaged_bytes(chance: random.Random, content: bytes) -> bytes:
    for _ in range(chance.randint(1, 3)):
        start, other = chance.randint(0, len(content)), chance.randint(0, len(content))
        end = chance.choice([start, start + 1, start + 1, start + 8, len(content)])
        content = (
            content[:start] + chance.choice([b"", chance.randbytes(1), content[other : other + 20]]) + content[end:]
        )
    return content


def with_damaged_lines(chance: random.Random, trace: str) -> bytes:
    lines = trace.splitlines(keepends=True)
    for _ in range(chance.randint(1, 4)):
        place = chance.randrange(len(lines))
        if chance.random() < 0.6:
            lines[place] = re.sub(
                r"\d+", lambda old: str(chance.choice(NUMBERS)) if chance.random() < 0.3 else old[0], lines[place]
            )
        else:
            lines.insert(chance.randrange(len(lines)), lines.pop(place) if chance.random() < 0.5 else lines[place])
    return "".join(lines).encode()


def with_damaged_values(chance: random.Random, data: Any) -> Any:
    def places(node: Any) -> list[tuple[Any, Any]]:
        keys = list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else []
        return [place for key in keys for place in [(node, key), *places(node[key])]]

    data = copy.deepcopy(data)
    for _ in range(chance.randint(1, 2)):
        if found := places(data):
            (node, key), (other, other_key) = chance.choices(found, k=2)
            node[key] = copy.deepcopy(chance.choice([*VALUES, *[other[other_key]] * 5]))
            if chance.random() < 0.15:
                del node[key]
    return data


def packed(chance: random.Random, content: bytes) -> bytes:
    gzipped = gzip.compress(content, mtime=0)
    return chance.choice([*[content] * 6, gzipped, with_damaged_bytes(chance, gzipped)])


def check_replay(folder: Path, content: bytes, *options: str) -> int:
    result = replay(folder, content, "--json", *options)
    if result.status == 2:
        assert result.error.startswith("mmgp replay: ")
        assert not result.output or not result.answer["complete"]
    elif result.status == 1:  # The file must then be a sound one, of a job that is too large.
        assert read_trace(folder / "input").peak_live > 32 * MIB
        assert "even with paging" in result.error or result.answer["failed_bytes"] > 0
    else:
        assert (result.status, result.answer["complete"], result.answer.get("fits", True)) == (0, True, True)
    return result.status


def test_damaged_traces(tmp_path: Path) -> None:
    chance, statuses = random.Random(SEED), Counter[int]()
    for _ in range(ROUNDS):
        trace = chance.choice(TRACES)
        content = (
            with_damaged_lines(chance, trace) if chance.random() < 0.7 else with_damaged_bytes(chance, trace.encode())
        )
        options = chance.choice([["--vram", "1GiB"], ["--spill", "--vram", "64MiB"]])
        statuses[check_replay(tmp_path, packed(chance, content), *options)] += 1
    assert statuses.keys() == {0, 1, 2}


def test_damaged_snapshots(tmp_path: Path) -> None:
    chance, statuses = random.Random(SEED), Counter[int]()
    for _ in range(ROUNDS):
        protocol = chance.choice([2, 4])
        if chance.random() < 0.5:
            content = pickle.dumps(with_damaged_values(chance, SNAPSHOT), protocol)
        else:
            content = with_damaged_bytes(chance, pickle.dumps(SNAPSHOT, protocol))
        statuses[check_replay(tmp_path, packed(chance, content), "--vram", "1GiB")] += 1
    assert statuses.keys() >= {0, 2}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"min_bytes": 10**400}, "is too large"),
        ({"simulated": 2**31}, "must be true or false"),
        ({"note": " " * 10_000}, "the limit for a report"),
    ],
)
def test_a_report_that_would_overflow_is_refused(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, changes: dict[str, object], named: str
) -> None:
    monkeypatch.setattr(report_files, "_MOST_BYTES", 10_000)
    sample = json.loads(REPORTS[0].read_bytes())
    (path := tmp_path / "input").write_text(json.dumps(sample))
    assert report_files.read(path) == sample
    path.write_text(json.dumps(sample | changes))
    with pytest.raises(ValueError, match=named):
        report_files.read(path)


def test_damaged_reports(tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]) -> None:
    chance, statuses, path = random.Random(SEED), Counter[int](), tmp_path / "input"
    for _ in range(ROUNDS):
        sample = chance.choice(REPORTS)
        if chance.random() < 0.8:
            path.write_text(json.dumps(with_damaged_values(chance, json.loads(sample.read_bytes()))))
        else:
            path.write_bytes(with_damaged_bytes(chance, sample.read_bytes()))
        arguments = chance.choice([["summary", path], ["diff", sample, path], ["diff", path, sample]])
        monkeypatch.setattr(sys, "argv", ["debug", *map(str, arguments)])
        try:
            status = read_reports()
        except SystemExit as error:
            status = error.code
        output, message = capsys.readouterr()
        assert (status, bool(output), bool(message)) in [(0, True, False), (2, False, True)]
        statuses[status] += 1
    assert statuses.keys() == {0, 2}
