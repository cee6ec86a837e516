"""The server under visitors, a presenter and bad input."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import takewhile
from types import SimpleNamespace

import gradio as gr
import httpx
import psutil
import pytest
from gradio_client import Client
from gradio_client.exceptions import AppError

from core import Record, Settings, UserError, race
from core.prompts import Prompt
from demo.server import job_queue
from demo.server.config import Limits
from demo.server.jobs import Visit
from demo.ui.lab import LabTab
from tests.demo.loaders import renamed_pair
from tests.serving import ROOT, Visitor, toy_server, until_event, wait_until
from tests.toy import made_up_record, wordy_pair

LIMITS = Limits(prompt_characters=100, new_tokens=4000, request_bytes=4000, upload_bytes=50_000, queue=4)
TALK = [{"role": role, "content": text} for role, text in [("user", "one"), ("assistant", "three"), ("user", "two")]]
LONG = {"max_new_tokens": 4000}  # a race that outlasts any test


@pytest.fixture(scope="module")
def server():
    pairs = {"toy": partial(wordy_pair, seconds=0.01), "other": renamed_pair}
    with toy_server(pairs=pairs, limits=LIMITS) as running:
        yield running


@pytest.fixture
def visit(server):
    visitors = []

    def new(secret=None):
        visitors.append(Visitor(server.url, secret).wait_for_models())
        return visitors[-1]

    yield new
    for visitor in visitors:
        visitor.stop()
        visitor.close()


def text_of(end):
    return end["record"]["speculative"]["text"]


def switch(visitor, pair):
    visitor.props["dr-pair"]["value"] = pair
    visitor.press("dr-pair", "input")
    return visitor.props["dr-engine"]["value"]


def expected(prompt, tokens):
    return race(wordy_pair(), prompt, max_new_tokens=tokens).speculative.text


def test_each_step_is_sent_once_and_two_tabs_are_both_right(visit):
    with ThreadPoolExecutor(2) as pool:
        races = list(pool.map(lambda prompt: list(visit().start(prompt, max_new_tokens=20)), ["one", "two"]))
    for prompt, events in zip(["one", "two"], races, strict=True):
        steps = [event["step"] for event in events if event.get("lane") == "speculative"]
        streamed = "".join(token["text"] for step in steps for token in step.get("tokens", []))
        assert streamed == text_of(events[-1]) == expected(prompt, 20)
        assert "steps" not in events[-1]["record"]["speculative"]


def test_the_queue_tells_places_is_bounded_and_gives_a_visit_one_place(visit):
    first, second, third = visit(), visit(), visit()
    running = first.start(**LONG)
    until_event(running, "step")
    replaced, waiting = second.start("old"), third.start("third", max_new_tokens=5)
    assert "number 1 in the queue" in next(replaced)["message"]
    assert "number 2 in the queue" in next(waiting)["message"]
    others = [visit().start(max_new_tokens=1) for _ in range(2)]
    assert [next(events)["type"] for events in others] == ["waiting"] * 2
    assert "queue is full" in visit().race()["message"]
    again = second.start("new", max_new_tokens=5)
    assert "number 4 in the queue" in next(again)["message"]
    assert list(replaced)[-1]["type"] == "cancelled"
    first.stop()
    assert list(running)[-1]["record"]["autoregressive"]["finish_reason"] == "stopped"
    assert [text_of(list(events)[-1]) for events in (waiting, again)] == [expected("third", 5), expected("new", 5)]


def test_a_closed_tab_frees_the_engine_unless_the_room_is_watching(visit):
    for secret in (None, "s3cret"):
        tab = visit(secret)
        events = tab.start(max_new_tokens=100 if secret else 4000)
        until_event(events, "step")
        tab.leave()
        assert list(events)[-1]["record"]["autoregressive"]["finish_reason"] == ("length" if secret else "stopped")


def test_a_reloaded_tab_keeps_its_place_holds_nobody_up_and_can_stop_its_race(server, visit):
    first, reloading, behind = visit(), visit(), visit()
    until_event(running := first.start(**LONG), "step")
    job = server.service.history.get(reloading.run("mine", **LONG)["value"]["job"])
    next(later := behind.start("behind", max_new_tokens=2))
    reloading.leave()
    wait_until(lambda: job.tab_closed)
    first.stop()
    assert list(running)[-1]["type"] == list(later)[-1]["type"] == "end" and not job.events
    events = reloading.follow(reloading.load("dr-player")["job"])
    assert until_event(events, "start")["prompt"] == "mine"
    assert reloading.race("again", max_new_tokens=2)["type"] == "end" and job.record.stopped


def test_the_presenter_interrupts_and_only_the_presenter_is_watched(visit):
    presenter = visit("s3cret")
    presenter.race("earlier", max_new_tokens=2)
    with closing(visit().events("watch/events")) as watching:
        assert until_event(watching, "end")["record"]["prompt"] == "earlier"
        private = visit().start("private", **LONG)
        until_event(private, "step")
        queued = visit().start("queued", **LONG)
        next(queued)
        assert text_of(presenter.race("on stage", max_new_tokens=5)) == expected("on stage", 5)
        assert "presenter" in until_event(private, "notice")["message"]
        assert next(watching)["prompt"] == "on stage"


def test_a_dead_engine_restarts_and_the_queue_keeps_its_places(server, visit):
    running, waiting = visit().start(**LONG), visit().start("next", max_new_tokens=5)
    until_event(running, "step")
    next(waiting)
    psutil.Process(server.service.queue._child.pid).kill()
    assert "worker process died" in list(running)[-1]["message"]
    assert text_of(list(waiting)[-1]) == expected("next", 5)


def test_only_the_presenter_switches_pairs_or_starts_experiments(server, visit):
    service, visitor, presenter, old = server.service, visit("wrong"), visit("s3cret"), server.service.queue._child.pid
    assert "Only the presenter" in switch(visitor, "other") and "offers only" in switch(presenter, "someone/model")
    with pytest.raises(UserError, match="open the secret link"):
        service.experiment(Visit("visitor"), "sweep", [Prompt("x")], 8)
    switch(presenter, "other")
    assert "another-target" in presenter.wait_for_models().header() and not psutil.pid_exists(old)
    assert visitor.race(max_new_tokens=2)["type"] == "end"


def test_an_experiment_can_be_stopped(server):
    job = server.service.experiment(Visit("lab", presenter=True), "sweep", [Prompt("x")], 4000)
    wait_until(lambda: job.events)
    server.service.queue.stop(job)
    assert wait_until(lambda: job.done) and job.problem == "The experiment was stopped."


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ("", {}, "prompt is empty"),
        (7, {}, "as text"),
        ("x" * 101, {}, "101 characters"),
        ("x" * 5000, {}, "more than the 4 kB"),
        ("x", {"max_new_tokens": 4001}, "at most 4,000"),
        ("x", {"prediction": "y" * 101}, "prediction has 101 characters"),
        ("x", {"schema": {"description": "y" * 100}}, "schema has 119 characters"),
        ("x", {"schema": "[1]"}, "schema must be"),
        ("x", {"schema": {"$ref": "other.json"}}, "nothing is fetched"),
        ("x", {"schema": '{"const": {"path": "app.py", "meta": {"_type": "gradio.FileData"}}}'}, "for a file"),
        ("x", {"prompt_logprobs": 20}, "Leave out prompt_logprobs"),
        ("x", {"logit_bias": {"1": 101}}, "logit_bias must be"),
        ("x", {"logit_bias": {"99999": 1}}, "logit_bias"),
        ("x", {"seed": None}, "seed must be"),
        ([], {}, "conversation is empty"),
        ([{"role": "robot", "content": "x"}], {}, "urn 1"),
        (
            TALK,
            {"system": "s" * 50, "stop": ["z" * 40]},
            "conversation, with its system message and stop texts, has 101",
        ),
        ("x", {"\ud800": 1}, "valid text"),
        ("x", {"target": "someone/model"}, "not a setting"),
    ],
)
def test_bad_input_is_refused_and_the_next_race_works(visit, prompt, settings, message):
    visitor = visit()
    assert message in visitor.call(prompt, settings)
    assert visitor.race(max_new_tokens=2)["type"] == "end"


def test_bodies_are_capped_even_without_a_length(visit):
    visitor = visit()
    assert visitor.post("gradio_api/queue/join", content=iter([b"x" * 2500] * 2)).status_code == 413
    assert all("more than the 50 kB" in visitor.open_file(b"x" * size) for size in (50_001, 60_000))
    assert visitor.open_file(made_up_record().to_json())["job"]


def test_routes_that_read_files_or_fetch_urls_are_shut(server, visit):
    visitor = visit()
    for path in ("file=app.py", f"file={ROOT}/app.py", f"file={server.url}", f"proxy={server.url}", "file/app.py"):
        assert visitor.get(f"gradio_api/{path}").status_code == 404
    assert visitor.post("gradio_api/call/race").status_code == 404
    file = {"path": f"{server.url}theme.css", "meta": {"_type": "gradio.FileData"}}
    joined = visitor.post("gradio_api/queue/join", json={"data": [file], "fn_index": 0, "session_hash": "a"})
    assert "no files or URLs" in joined.json()["message"]


def test_gradio_client_gets_the_record_under_the_same_limits(server):
    with closing(Client(server.url, verbose=False)) as client:
        record = Record.from_json(json.dumps(client.predict("hello", {"max_new_tokens": 9}, api_name="/race")))
        assert record.speculative.text == expected("hello", 9)
        with pytest.raises(AppError, match="101 characters"):
            client.predict("x" * 101, api_name="/race")
        assert list(client.view_api(return_format="dict")["named_endpoints"]) == ["/race"]


def test_a_schema_may_have_a_property_called_path(visit):
    schema = {"properties": {"path": {"enum": ["a", "b"]}}, "required": ["path"]}
    record = visit().call("x", {"schema": schema})
    assert record["settings"]["schema"] == schema and record["identical"]
    assert json.loads(record["speculative"]["text"])["path"] in ("a", "b")


def test_a_files_settings_that_have_no_control_are_named(visit):
    visitor, settings = visit(), Settings(min_p=0.1, logprobs=2)
    visitor.open_file(made_up_record().model_copy(update={"settings": settings}).to_json())
    assert "file&#x27;s min_p, and" in visitor.props["dr-notice"]["value"]


def test_four_calls_of_one_client_give_four_records_and_an_interrupted_call_says_so(server, visit):
    with closing(Client(server.url, verbose=False)) as client:
        calls = [client.submit(prompt, {"max_new_tokens": 9}, api_name="/race") for prompt in "abc"]
        calls.append(client.submit(TALK, {"max_new_tokens": 9}, "paper", "lookup", api_name="/race"))
        *records, duel = (call.result() for call in calls)
        assert [record["speculative"]["text"] for record in records] == [expected(prompt, 9) for prompt in "abc"]
        assert (duel["messages"], duel["speculative"]["text"]) == (TALK, expected(TALK, 9))
        assert (duel["autoregressive"]["contender"], duel["speculative"]["contender"]) == ("paper", "lookup")
        call = client.submit("long", LONG, api_name="/race")
        wait_until(lambda: server.service.queue._running)
        visit("s3cret").race(max_new_tokens=2)
        with pytest.raises(AppError, match="presenter started a race"):
            call.result()


def test_a_follow_up_reuses_its_own_visitors_cache_until_they_leave(server, visit, monkeypatch):
    talk = [{"role": "system", "content": "Long enough to fill a block of the cache."}, *TALK]

    def reused(visitor):
        record = visitor.call(talk, {"max_new_tokens": 3})
        assert record["speculative"]["text"] == expected(talk, 3)
        return record["autoregressive"]["reused"], record["speculative"]["reused"]

    ada, other, presenter = visit(), visit(), visit("s3cret")
    presenter.cookies["draftrace-browser"] = name = ada.cookies["draftrace-browser"]
    assert reused(ada) == reused(other) == reused(presenter) == (0, 0)
    assert reused(ada) == (32, 32)
    monkeypatch.setattr(job_queue, "RELOAD_SECONDS", 0)
    server.service.leave(Visit(ada.tab, browser=name))
    wait_until(lambda: Visit(ada.tab, browser=name).owner not in server.service.queue._cached)
    assert reused(ada) == (0, 0) and min(reused(other)) > 0


def test_costly_contenders_are_for_the_presenter(visit):
    visitor, uncached = visit(), {"baseline": "no-cache", "challenger": "plain"}
    assert "only the presenter may load" in visitor.race(baseline="fp16")["message"]
    assert "No contender is called" in visitor.call("x", {}, None, "magic")
    assert "may take 256 tokens" in visitor.race(**uncached, max_new_tokens=256)["message"]
    assert visitor.race(**uncached, max_new_tokens=3)["type"] == "end"
    with closing(visit("s3cret").start(**uncached, max_new_tokens=256)) as events:
        assert next(event for event in events if event["type"] != "waiting")["type"] == "start"


@pytest.mark.parametrize("tokens", [4000, 30], ids=["while it runs", "when the engine has run ahead to the end"])
def test_stop_gives_the_room_one_verdict(server, visit, tokens):
    presenter = visit("s3cret")
    events = presenter.start(max_new_tokens=tokens)
    seen = next(event["step"]["clock"] for event in events if event["type"] == "step" and event["step"]["clock"] > 0.1)
    if tokens == 30:
        list(events)
    with closing(visit().events("watch/events")) as watching:
        until_event(watching, "step")
        job = server.service.history.get(presenter.props["dr-player"]["value"]["job"])
        asyncio.run(server.service.stop(job, seen))
        stopped = json.loads(job.events[-1])
        assert next(event for event in watching if "until" in event) == stopped
    assert 0 < len(stopped["record"]["autoregressive"]["token_ids"]) < 30


def test_a_watcher_resumes_where_the_connection_broke(visit):
    visit("s3cret").race(max_new_tokens=9)

    def watch(**query):
        with closing(visit().events("watch/events", **query)) as events:
            return list(takewhile(lambda event: event["type"] != "end", events))

    start, *steps = watch()
    assert watch(broadcast=start["broadcast"], **{"from": 3}) == steps[2:]
    assert watch(broadcast="an earlier race", **{"from": 3})[0]["elapsed"] > start["elapsed"] > 0


def test_only_the_presenters_replay_reaches_the_room(server, visit):
    visitor, presenter = visit(), visit("s3cret")
    visitor.race("private", max_new_tokens=2)
    presenter.race("on stage", max_new_tokens=2)
    with closing(visit().events("watch/events")) as watching:
        assert not until_event(watching, "start")["replay"]
        for tab in (visitor, presenter):
            shown = server.service.room.on_air
            tab.post("draftrace/replay", params={"job": tab.props["dr-player"]["value"]["job"]})
            assert (server.service.room.on_air is shown) == (tab is visitor)
        again = until_event(watching, "start")
        assert (again["prompt"], again["replay"]) == ("on stage", True)


def test_a_wrong_link_gets_a_page_that_says_what_to_do(visit):
    for path, status, advice in [("/?presenter=old", 403, "printed at start"), ("/wach", 404, "Check the link")]:
        page = visit().get(path, headers={"accept": "text/html"})
        assert (page.status_code, page.headers["content-type"][:9]) == (status, "text/html") and advice in page.text


def test_the_lab_keeps_the_operators_settings(server, monkeypatch):
    given = Settings(system="Be brief.", raw=True, temperature=0.5, stop=["z"], seed=3, think=True, exact=False)
    monkeypatch.setattr(server.config, "defaults", given)
    job = server.service.experiment(Visit("lab", presenter=True), "sweep", [Prompt("x")], 8)
    server.service.queue.stop(job)
    assert job.request.settings == given.but(max_new_tokens=8)


def test_a_labs_result_keeps_the_names_of_its_own_models_after_a_switch_of_pairs(server, visit):
    presenter = visit("s3cret")
    request = SimpleNamespace(cookies=presenter.cookies, session_hash="tab")
    with gr.Blocks() as page, gr.Tabs():
        lab = LabTab(page, server.service)

    def heading():
        wait_until(lambda: lab.experiments[-1].job.done)
        return asyncio.run(lab.resume(request))[lab.heading]

    assert "has changed the prompts" in asyncio.run(lab.run("sweep", "gone.csv", "", 1, 2, request))[lab.refusal]
    names = {"toy": "toy-target", "other": "another-target"}
    for _ in names:
        (old, new) = sorted(names, key=lambda pair: pair != server.service.pair)
        asyncio.run(lab.run("sweep", lab.source, "", 1, 2, request))
        assert names[old] in heading()
        switch(presenter, new)
        assert names[new] in presenter.wait_for_models().header()
        assert names[old] in heading() and names[new] not in heading()


def test_a_program_is_a_visitor_unless_it_brings_the_presenters_cookie(server, monkeypatch):
    monkeypatch.setattr(server.config, "limits", Limits(seconds=0.01))
    link = server.config.presenter_link(server.url)
    with closing(Client(link, verbose=False)) as client, pytest.raises(AppError, match="cut short"):
        client.predict("x", {"max_new_tokens": 9}, api_name="/race")
    with closing(Client(server.url, httpx_kwargs={"cookies": httpx.get(link).cookies}, verbose=False)) as client:
        assert client.predict("x", {"max_new_tokens": 9}, api_name="/race")["identical"]


def test_new_conversation_clears_the_room_and_keeps_a_waiting_race_off_the_air(server, visit):
    service = server.service
    tab, reloaded = (Visit(name, presenter=True, browser="same") for name in ("tab", "reloaded"))
    visit("s3cret").race("on stage", max_new_tokens=2)
    with closing(visit().events("watch/events")) as watching:
        shown = until_event(watching, "start")["broadcast"]
        until_event(watching, "end")
        asyncio.run(service.start_over(Visit("visitor")))
        assert service.room.on_air
        job = service.race(tab, "not yet begun", LONG)
        asyncio.run(service.start_over(reloaded))
        assert until_event(watching, "cleared")
    wait_until(lambda: job.done)
    with closing(visit().events("watch/events", broadcast=shown)) as was_asleep:
        assert next(was_asleep) == {"type": "cleared"}
    assert service.room.on_air is None
