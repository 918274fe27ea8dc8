"""What the server says of the moments and the jobs that it no longer keeps."""

import random

from mmgp._analysis.moments import Failure, Moment, compress
from mmgp.sizes import MIB
from mmgp_dashboard import scenes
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


def test_jobs_that_end_well_do_not_push_out_one_that_ran_out_of_memory(tmp_path):
    hub = Hub(tmp_path)
    hub.processes = {str(number): Process(str(number)) for number in range(50)}
    hub.processes["0"].holdings.add_failure(Failure(0, Moment(1, 1, 0, "", compress(b"")), MIB))
    hub._forget_old_ones()
    assert list(hub.processes) == ["0", *map(str, range(18, 50))]
