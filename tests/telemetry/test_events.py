import threading
import time

import pytest

from mmgp.allocator import events


@pytest.fixture
def cursor():
    events.start()
    yield events.since(0)[1]
    events.stop()


def test_an_event_has_the_time_the_memory_and_its_values(cursor):
    before = time.perf_counter()
    events.record("mark", "decode", step=3)
    (event,), after = events.since(cursor)
    assert (event["kind"], event["text"], event["step"]) == ("mark", "decode", 3)
    assert before <= event["t"] <= time.perf_counter()
    assert 0 < event["ram_private"] <= event["ram_resident"]
    assert "vram_allocated" not in event
    assert events.since(after) == ([], after)


def test_starts_nest_and_a_spare_stop_is_harmless():
    cursor = events.since(0)[1]
    events.stop()
    events.start()
    events.start()
    events.stop()
    events.record("mark", "kept")
    events.stop()
    events.record("mark", "dropped")
    assert [event["text"] for event in events.since(cursor)[0]] == ["kept"]


def test_readers_cannot_change_the_log(cursor):
    events.record("mark", "original")
    events.events[-1]["text"] = events.since(cursor)[0][0]["text"] = "changed"
    assert list(events.events)[-1]["text"] == "original"


def test_the_log_is_bounded_and_keeps_the_latest_in_order(cursor):
    def work():
        for _ in range(events.CAPACITY // 2 + 5):
            events.record("mark", "")

    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    kept, after = events.since(cursor)
    assert (len(kept), after - cursor) == (events.CAPACITY, events.CAPACITY + 10)
    times = [event["t"] for event in kept]
    assert times == sorted(times)
