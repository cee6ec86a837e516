import pytest

from demo.server import history
from demo.server.history import History
from demo.server.jobs import Job, Visit


@pytest.fixture(autouse=True)
def no_least_size(monkeypatch):
    monkeypatch.setattr(history, "LEAST_BYTES", 0)


def ran(races, visit, size=10, follows=None, listed=True):
    end = {"record": {"autoregressive": {"token_ids": [1]}}}
    return races.add(Job(visit, "a request", record_json="x" * size, done=True, end=end, follows=follows), listed)


def test_a_crowd_pushes_out_its_own_oldest_races_and_never_the_presenters(monkeypatch):
    monkeypatch.setattr(history, "MOST_BYTES", 100)
    races, presenter, crowd = History(), Visit("stage", presenter=True), [Visit(f"seat {n}") for n in range(6)]
    kept = ran(races, presenter, 90)
    for visit in crowd:
        ran(races, visit, 30)
    assert races.of(presenter) == [kept]
    assert [len(races.of(visit)) for visit in crowd] == [0, 0, 0, 1, 1, 1]


def test_whoever_holds_the_most_gives_way(monkeypatch):
    monkeypatch.setattr(history, "MOST_BYTES", 100)
    races, modest, greedy = History(), Visit("modest"), Visit("greedy")
    kept = ran(races, modest)
    for _ in range(5):
        last = ran(races, greedy, 60)
    assert (races.of(modest), races.of(greedy)) == ([kept], [last])


def test_a_long_conversation_lets_go_of_the_turns_that_left_the_table(monkeypatch):
    monkeypatch.setattr(history, "MOST_ROWS", 3)
    races, visit, last = History(), Visit("tab"), None
    for _ in range(5):
        last = ran(races, visit, follows=last)
    assert races.of(visit) == [last, last.follows, last.follows.follows] and not last.follows.follows.follows
    assert [job.number for job in races.of(visit)] == [5, 4, 3]


def test_recordings_push_out_no_row_and_nothing_pushes_out_a_race_that_is_waiting(monkeypatch):
    monkeypatch.setattr(history, "MOST_ROWS", 2)
    races, visit = History(), Visit("tab")
    waiting = races.add(Job(visit))
    rows = [ran(races, visit) for _ in range(3)]
    for _ in range(20):
        ran(races, visit, listed=False)
    assert races.rows(visit) == rows[:0:-1] and races.current(visit) is rows[-1] and races.get(waiting.id)
    assert len(races.of(visit)) == 3 + history.MOST_UNLISTED


def test_a_browsers_name_finds_its_races_but_not_the_presenters():
    races = History()
    job = ran(races, Visit("tab", presenter=True, browser="name"))
    assert races.find(Visit("reloaded", presenter=True, browser="name"), job.id) is job
    assert races.find(Visit("tab", browser="name"), job.id) is None
