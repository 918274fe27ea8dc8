"""What the server says of the moments and the jobs that it no longer keeps."""

import random

import pytest

from mmgp._analysis.moments import Failure, Moment, Situation, compress
from mmgp.sizes import MIB
from mmgp_dashboard import scenes, views
from mmgp_dashboard.hub import Hub
from mmgp_dashboard.process import Process


def test_a_range_never_gets_a_moment_of_another_size_from_outside_it():
    process, chance = Process("job"), random.Random(0)
    for t in range(4 * 3600):
        total = 2048 * MIB if t % 120 == 60 else 500 * MIB + chance.randrange(MIB)
        process.holdings.add_moment("gpu0", Moment(t, t, total, "", compress(b"")))
        process.history.add({"t": t, "gpu0.live": total, "gpu0.peak": total})
    process.holdings.archives["gpu0"].shrink_to(MIB)
    seen = set()
    for start in range(10, 4 * 3600, 360):
        for when in ("peak", "now"):
            scene = scenes.compose(process, scenes.Choice(start=start, end=start + 20, when=when))
            assert scene.view is None or scene.view.total < 502 * MIB
            assert scene.view is None or scene.is_nearby or start <= scene.view.time_s <= start + 20
            seen.add(scene.is_nearby)
    assert seen == {True, False}


@pytest.mark.parametrize(
    ("mib", "end", "opening"), [(300, 20, "This fits"), (950, 12, "This fits"), (950, 20, "The job needs")]
)
def test_the_page_and_the_report_give_a_peak_the_same_advice(mib, end, opening):
    process = Process("job")
    for t in range(21):
        total = (mib if t == 11 else 100) * MIB
        process.holdings.add_moment("gpu0", Moment(t, t, total, "", compress(b"")))
        process.history.add({"t": t, "gpu0.live": total, "gpu0.total": 1024 * MIB, "gpu0.limit": 1024 * MIB})
    at_the_failure = Moment(14, 14, 1000 * MIB, "", compress(b""))
    process.holdings.add_failure(Failure(0, at_the_failure, 200 * MIB, None, Situation(1024 * MIB, 1024 * MIB)))
    shown = scenes.compose(process, scenes.Choice(start=10, end=end, when="peak")).view.advice
    assert shown.text.startswith(opening)
    assert views.report_at(process, "vram", 10, end)["phases"][0]["advice"]["text"] == shown.text


def test_jobs_that_end_well_do_not_push_out_one_that_ran_out_of_memory(tmp_path):
    hub = Hub(tmp_path)
    hub.processes = {str(number): Process(str(number)) for number in range(50)}
    hub.processes["0"].holdings.add_failure(Failure(0, Moment(1, 1, 0, "", compress(b"")), MIB))
    hub._forget_old_ones()
    assert list(hub.processes) == ["0", *map(str, range(18, 50))]
