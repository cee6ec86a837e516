"""The presenter never waits for a visitor, and the server never waits for the engine."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import psutil
import pytest

from core import Settings, UserError
from core.conversation import as_messages
from core.prompts import Prompt
from demo.server import files, history, job_queue, routes
from demo.server.config import Limits
from demo.server.file_worker import MOST_PENDING, FileWorker
from demo.server.files import Files
from demo.server.job_queue import JobQueue
from demo.server.jobs import BusyError, Job, RaceRequest, Visit
from tests.demo.loaders import endlessly_loading_fp16
from tests.serving import Visitor, toy_server, until_event, wait_until
from tests.toy import made_up_record

LONG = {"max_new_tokens": 4000}  # a race that outlasts any test


@pytest.fixture(scope="module")
def server():
    with toy_server(limits=Limits(new_tokens=4000, queue=2)) as running:
        yield running


@pytest.fixture
def visit(server):
    with ExitStack() as visitors:

        def new(secret=None):
            visitor = visitors.enter_context(closing(Visitor(server.url, secret)))
            visitors.callback(visitor.stop)
            return visitor.wait_for_models()

        yield new


def test_a_visitors_race_has_a_time_limit_and_the_presenters_none(server, visit, monkeypatch):
    monkeypatch.setattr(server.config, "limits", Limits(new_tokens=4000, seconds=0.2))
    events = list(visit().start(**LONG))
    assert "gives a race 0.2 s," in events[-2]["message"]
    assert events[-1]["record"]["autoregressive"]["finish_reason"] == "stopped"
    assert visit("s3cret").race(max_new_tokens=40)["record"]["autoregressive"]["finish_reason"] == "length"


def test_unread_races_lose_their_places_and_read_ones_keep_theirs(server, visit, monkeypatch):
    reader, asleep, queued = visit(), visit(), visit()
    with ThreadPoolExecutor(2) as pool:
        reading = pool.submit(reader.race, **LONG)
        wait_until(lambda: server.service.queue._running)
        monkeypatch.setattr(routes, "QUEUED_STREAM_SECONDS", 0.2)
        waiting = pool.submit(queued.race, max_new_tokens=2)
        wait_until(lambda: server.service.queue._waiting)
        job = server.service.history.get(asleep.run(**LONG)["value"]["job"])
        with asleep.stream("GET", "draftrace/follow", params={"job": job.id}):  # open, and never read
            assert "queue is full, with 2 races waiting" in visit().race()["message"]
            monkeypatch.setattr(job_queue, "UNREAD_SECONDS", 2)
            monkeypatch.setattr(job_queue, "RELOAD_SECONDS", 0.5)
            wait_until(lambda: job.done, 30)
        assert "Nobody was reading" in job.problem and not reading.done()
        reader.stop()
        assert waiting.result()["type"] == "end"


def test_gradio_drops_the_calls_of_a_client_that_never_reads(server, visit, monkeypatch):
    monkeypatch.setattr(job_queue, "UNREAD_SECONDS", 1)
    client = visit()
    race = next(event["id"] for event in client.layout["dependencies"] if event["api_name"] == "race")
    call = {"fn_index": race, "data": ["x", LONG, None, None], "session_hash": client.tab}
    client.post("gradio_api/queue/join", json=call)
    job = wait_until(lambda: server.service.queue._running)
    wait_until(lambda: job.done, 30)
    assert job.record.stopped and client.tab not in server._page._queue.pending_messages_per_session


def experiment(server, name, prompts):
    return server.service.experiment(Visit("lab", presenter=True), name, [Prompt(text) for text in prompts], 8)


def test_the_lab_gets_into_a_full_queue_and_the_presenters_race_waits_for_it(server, visit):
    presenter, running, waiting = visit("s3cret"), visit().start(**LONG), [visit().start(**LONG) for _ in range(2)]
    until_event(running, "step")
    assert [next(events)["type"] for events in waiting] == ["waiting"] * 2
    job = experiment(server, "paper", ["one"])
    wait_until(lambda: job.events)
    race = presenter.start(max_new_tokens=2)
    assert "An experiment is running" in next(race)["message"]
    assert list(race)[-1]["type"] == "end" and job.result
    assert "presenter started an experiment" in until_event(running, "notice")["message"]


def test_a_frozen_engine_blocks_no_route_and_is_restarted(server, visit, monkeypatch):
    presenter, frozen = visit("s3cret"), psutil.Process(server.service.queue._child.pid)
    frozen.suspend()
    job = experiment(server, "sweep", [f"{number} {'x' * 100_000}" for number in range(4)])  # more than a pipe holds
    assert server.service.queue._running is job and "ready" in presenter.header()
    monkeypatch.setattr(server.service.queue, "_silence_limit", 0)
    assert wait_until(lambda: job.done) and "stopped answering" in job.problem
    assert presenter.race(max_new_tokens=2)["type"] == "end" and not frozen.is_running()


def test_the_presenter_races_and_opens_files_while_a_visitors_file_never_ends(server, visit):
    service, presenter, record = server.service, visit("s3cret"), made_up_record().to_json()
    loop = server._uvicorn.servers[0].get_loop()
    stuck = [service.offload(Visit("visitor"), partial(time.sleep, 600)) for _ in range(MOST_PENDING)]
    orders = [asyncio.run_coroutine_threadsafe(order, loop) for order in stuck]
    assert "busy with other files" in visit().open_file(record)
    assert list(presenter.follow(presenter.open_file(record)["job"]))[-1]["type"] == "end"
    assert presenter.race(max_new_tokens=2)["type"] == "end" and not any(order.done() for order in orders)
    service.leave(Visit("visitor"))
    assert all("connection was lost" in str(order.exception(30)) for order in orders)
    assert visit().open_file(record)["job"]


def test_a_file_worker_ends_work_that_takes_too_long_and_refuses_a_pile_of_it():
    async def main():
        pid = await worker.run(Visit("a"), os.getpid)
        worker._seconds = 0.05
        orders = [worker.run(Visit("a"), partial(time.sleep, 600)) for _ in range(MOST_PENDING + 1)]
        return pid, await asyncio.gather(*orders, return_exceptions=True)

    with closing(FileWorker(60, low_priority=True)) as worker:
        pid, outcomes = asyncio.run(main())
    assert [type(outcome) for outcome in outcomes] == [UserError] * MOST_PENDING + [BusyError]
    assert "0.05 s " in str(outcomes[0])
    wait_until(lambda: not psutil.pid_exists(pid), 30)


def test_a_broken_terminal_holds_up_no_race_and_stop_ends_a_duels_conversion():
    def announce(_):
        raise BrokenPipeError

    def job(name):
        asked = RaceRequest(as_messages("x"), Settings(max_new_tokens=2), name, "speculative", trusted={name})
        return Job(Visit(name), asked, urgent=name == "fp16")

    loading, race = job("fp16"), job("plain")
    with closing(JobQueue(endlessly_loading_fp16, 2, announce, None)) as running:
        running.submit(loading)
        wait_until(lambda: loading.events)
        running.submit(race)
        running.stop(loading)
        wait_until(lambda: race.done)
    assert loading.problem == "Stopped before it began." and race.record.identical


def test_visitors_cannot_push_out_the_presenters_files_or_races(monkeypatch):
    monkeypatch.setattr(files, "MOST_FILES", 5)
    monkeypatch.setattr(history, "MOST_BYTES", 5 * history.LEAST_BYTES)
    store, recent = Files(100), history.History()

    def add(presenter):
        job = Job(Visit("a", presenter), done=True, record_json="x" * 10)
        return store.save("../race.json", b"{}", presenter), recent.add(job)

    (own_file, own_job), theirs = add(presenter=True), [add(presenter=False) for _ in range(20)]
    assert store.read(own_file) == b"{}" and recent.get(own_job.id)
    assert 0 < sum(file.exists() for file, _ in theirs) <= 5
    assert 0 < sum(bool(recent.get(job.id)) for _, job in theirs) <= 6
