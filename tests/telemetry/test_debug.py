import json
import os
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch

import mmgp
from isolation import in_child, python
from jobs import Outer
from mmgp._telemetry.census import CENSUS
from mmgp._telemetry.recorder import VRAM
from mmgp.agent import messages
from mmgp.allocator import debug, ram_debug
from mmgp.sizes import MIB
from tensors import empty

STORED = Path(__file__).with_name("stored")


def report_of(mode=debug):
    with tempfile.TemporaryDirectory() as folder:
        returned = mode.report(f"{folder}/new/report.json")
        assert json.loads(Path(folder, "new/report.json").read_text()) == returned
        return returned | {"markdown": Path(folder, "new/report.md").read_text()}


def held(report, moment, *keys):
    origins = {each["id"]: each for each in report["origins"]}
    return [(group["bytes"] // MIB, *(origins[group["origin"]][key] for key in keys)) for group in moment["groups"]]


@in_child(both_bindings=True)
def test_peaks_failures_and_what_is_live_have_owners():
    mmgp.install(vram_limit=400 * MIB)
    debug.start()
    debug.name_models({"dit": (model := Outer())})
    debug.mark("denoise")
    with debug.tag("step"), debug.tag("<b>|cond"):
        kept, passing = model(20, 100)
    small = empty(3)
    time.sleep(0.07)  # Ages come from a clock that may tick only every 16 ms.
    del passing
    debug.mark("decode")
    frames = Outer()(40)
    with pytest.raises(torch.OutOfMemoryError):
        empty(500)
    del frames
    report = report_of()

    phases = {each["name"]: each for each in report["phases"]}
    tags = ["step", "<b>|cond"]
    assert held(report, phases["denoise"], "model", "module", "tags") == [
        (100, "dit", "blocks.1", tags),
        (20, "dit", "blocks.0", tags),
    ]
    assert (phases["denoise"]["total"], phases["denoise"]["unlisted"]) == (123 * MIB, small.nbytes)
    assert held(report, phases["decode"], "model", "class") == [(40, "Outer", "Keeper"), (20, "dit", "Keeper")]
    (failure,) = report["failures"]
    assert (failure["requested"], failure["phase"], held(report, failure)) == (500 * MIB, "decode", [(40,), (20,)])
    ((_, line, stack),) = held(report, report["live"][0], "line", "stack")
    assert line.endswith(f"tensors.py:{empty.__code__.co_firstlineno + 1} in empty")
    assert any("test_debug.py" in frame and "test_peaks_failures" in frame for frame in stack)
    assert report["largest_live"][0]["bytes"] == kept.nbytes
    assert report["largest_live"][0]["age_s"] >= 0.05
    totals = {each["bytes"] // MIB: each for each in report["origins"]}
    assert (totals[100]["mean_lifetime_s"] >= 0.05, totals[20]["mean_lifetime_s"]) == (True, None)
    assert [each["kind"] for each in report["events"]] == ["mark", "mark", "oom"]
    assert r"step \> \<b\>\|cond" in report["markdown"]
    assert report_of()["events"] == []


@in_child()
def test_large_allocations_have_owners_unasked_and_stop_and_reset_hold():
    mmgp.install()
    tensors = [*Outer()(4, 1)]
    assert held(report := report_of(), report["live"][0], "model") == [(4, "Outer")]
    debug.start(min_mb=0.5)
    tensors.append(empty(1))
    empty(50)
    debug.stop()
    tensors.append(empty(30))
    assert held(report := report_of(), report["phases"][0]) == [(50,), (4,), (1,), (1,)]
    debug.reset()
    assert held(report := report_of(), report["phases"][0]) == [(30,), (4,)]
    assert not any(each["allocations"] for each in report["origins"])


@in_child()
def test_an_origin_is_described_anew_once_its_model_is_found():
    mmgp.install()
    model = Outer()
    _kept = model(20)
    ((_, moment),) = VRAM.findings().live
    assert [each.module for each in VRAM.describe(moment.origins()).values()] == ["Keeper"]
    assert CENSUS.take_if_affordable()
    assert [each.module for each in VRAM.describe(moment.origins()).values()] == ["blocks.0"]
    assert not CENSUS.take_if_affordable()


@in_child()
def test_a_model_keeps_its_name_when_the_next_has_its_address():
    mmgp.install()
    for number in range(6):
        model = Outer()
        kept = model(4)
        debug.name_models({f"m{number}": model})
        debug.mark(os.fsdecode(b"\xe9%d" % number))
        model(20)
        del model, kept
        debug.mark("between")
    report = report_of()
    phases = [each for each in report["phases"] if each["name"].startswith("?")]
    assert [held(report, each, "model") for each in phases] == [[(20, f"m{n}"), (4, f"m{n}")] for n in range(6)]


@in_child()
def test_a_function_that_is_defined_again_has_its_new_line():
    mmgp.install()
    kept = []
    for number in range(6):
        exec("\n" * number + "def make(mib): return torch.empty(mib << 18, device='cuda')", names := {"torch": torch})
        kept.append(names.pop("make")(20 - number))
    lines = held(report := report_of(), report["live"][0], "line")
    assert lines == [(20 - number, f"<string>:{number + 1} in make") for number in range(6)]


@in_child("simulated")
def test_a_dashboards_switch_and_a_fork_leave_the_programs_reports_alone():
    mmgp.install()
    debug.start()
    messages.set_debugging(True), messages.set_debugging(False)
    kept = [empty(30), empty(3), mmgp.pinned.empty(4)]
    assert held(report := report_of(), report["live"][0]) == [(len(kept[0]) // MIB,)]
    mmgp.pinned.set_cap(MIB)
    with pytest.raises(mmgp.errors.RamShortError):
        mmgp.pinned.empty(8 * MIB, torch.uint8)
    assert report_of(ram_debug)["failures"][0]["requested"] == 8 * MIB
    if (child := os.fork()) == 0:
        debug.mark("child")
        os._exit(bool(report_of()["live"] or report_of(ram_debug)["process"]["pinned"]))
    assert os.waitpid(child, 0)[1] == 0


@in_child()
def test_tags_belong_to_their_thread():
    mmgp.install()
    tensors = []
    with debug.tag("main"):
        thread = threading.Thread(target=lambda: tensors.append(empty(8)))
        thread.start(), thread.join()
        tensors.append(empty(4))
    assert held(report := report_of(), report["live"][0], "tags") == [(8, []), (4, ["main"])]


@in_child("simulated")
def test_a_notebooks_cells_appear_by_name():
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    mmgp.install()
    with tempfile.TemporaryDirectory() as folder:
        # IPython would write its history at exit, when the folder is gone.
        shell = InteractiveShell.instance(ipython_dir=folder, config=Config(HistoryManager={"enabled": False}))
        for name in "abc":
            cell = f"import torch\n{name} = torch.empty({ord(name)} << 20, dtype=torch.uint8, device='cuda')"
            shell.run_cell(cell, store_history=True).raise_error()
        lines = held(report := report_of(), report["live"][0], "line")
    assert lines == [(96 + cell, f"Cell In[{cell}]:2 in <module>") for cell in (3, 2, 1)]


@in_child("any")
def test_ram_has_owners_and_is_split():
    ram_debug.start(min_mb=8)
    ram_debug.mark("decode")
    model = Outer()
    kept, passing = model(16, 32, device="cpu")
    kept.fill_(1), passing.fill_(1), empty(2, "cpu")
    del passing
    report = report_of(ram_debug)
    assert held(report, report["phases"][0], "module") == [(32, "blocks.1"), (16, "blocks.0")]
    split = report["process"]
    assert (split["tensors"], split["cache"] >= 32 * MIB) == (16 * MIB, True)
    assert split["resident"] == split["tensors"] + split["cache"] + split["rest"]
    assert 16 * MIB < ram_debug.counters()["private"] <= ram_debug.counters()["resident"]
    if (child := os.fork()) == 0:
        os._exit(len(empty(20, "cpu")) != 20 * MIB or len(report_of(ram_debug)["live"][0]["groups"]) != 1)
    assert os.waitpid(child, 0)[1] == 0


@in_child("any")
def test_bad_arguments_and_a_missing_allocator_are_named():
    for call, error in (
        (lambda: debug.start("big"), "min_mb"),
        (lambda: debug.mark(3), "must be text"),
        (lambda: debug.name_models([Outer()]), "dict"),
        (lambda: debug.report("report.md"), "report.json"),
    ):
        with pytest.raises((ValueError, TypeError), match=error):
            call()
    with pytest.warns(RuntimeWarning, match="sees no tensor"):
        debug.start()
    with debug.tag("harmless"):
        assert report_of()["phases"] == []


def command(*arguments):
    return python("-m", "mmgp.allocator.debug", *arguments)


def test_summary_and_diff_read_stored_reports(tmp_path):
    stored = STORED / "vram-1.json"
    summary = command("summary", stored).stdout
    assert "## Out of memory in decode on GPU 0, asking for 500.00 MiB" in summary
    assert r"| dit | blocks.\* | 120.00 MiB |" in summary
    assert "| tensors | 16.00 MiB |" in command("summary", STORED / "ram-1.json").stdout
    grown = json.loads(stored.read_text())
    grown["live"][0]["groups"][0]["bytes"] += MIB
    grown["live"][0]["total"] += MIB
    (tmp_path / "grown.json").write_text(json.dumps(grown), encoding="utf-16")
    changes = command("diff", stored, tmp_path / "grown.json").stdout
    assert "| +1.00 MiB | 20.00 MiB | 21.00 MiB | dit | blocks.0 |" in changes
    assert changes.count("(+0 bytes)") == 2


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda text: text[:100], "not a whole JSON file"),
        (lambda text: "[]", "not a report"),
        (lambda text: text.replace('"version": 1', '"version": 9'), "version 9"),
        (lambda text: text.replace('"origins"', '"sources"'), "damaged"),
        (lambda text: text.replace('"vram"', '"ram"'), "one report is of VRAM"),
    ],
)
def test_a_bad_report_is_named(tmp_path, spoil, named):
    (tmp_path / "bad.json").write_text(spoil((STORED / "vram-1.json").read_text()))
    result = command("diff", STORED / "vram-1.json", tmp_path / "bad.json")
    assert (result.returncode, named in result.stderr, "Traceback" in result.stderr) == (2, True, False)


def test_stacks_are_read_as_python_sees_them():
    result = python(Path(__file__).with_name("stacks.py"))
    assert result.stdout == "The stacks are right.\n", result.stderr
