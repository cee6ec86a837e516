"""Each way of serving, from the projector to a phone, in Chromium. Every other host is blocked."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

import psutil
import pytest
from playwright.sync_api import expect

from demo.server.config import Limits
from tests.browser import ended, open_app, run, texts
from tests.cli import draftrace
from tests.demo.page.helpers import PHONE, finish
from tests.proxy import Proxy, faked_tunnel
from tests.serving import Visitor, free_port, program, public, toy_server, until_event, wait_until

PROMPT = "Who is <b>there</b>?"
TITLE = "Our <i>booth</i>"
# As in a private window, a frame on another site gets no storage. Gradio's BrowserState throws, and the page must work.
EXCUSE_STORAGE = """for (const kind of ["error", "unhandledrejection"])
    addEventListener(kind, (event) => /localStorage/.test(event.error ?? event.reason) && event.preventDefault())"""
SHORT = {"limits": Limits(new_tokens=12), "title": TITLE}


# Each way opens the presenter's page on the projector, and yields that page and the link that a phone is given.


@contextmanager
def share_with_auth(projector, _):
    with faked_tunnel() as tunnel, toy_server(share=True, auth=("ada", "pw"), **SHORT) as server:
        projector.goto(server.config.presenter_link(tunnel.url))
        projector.get_by_label("username").fill("ada")
        projector.get_by_label("password").fill("pw")
        projector.get_by_role("button", name="Login").click()
        assert server.config.watch_url.startswith(tunnel.url)
        yield projector, server.config.watch_url
        projector.click("#dr-log-out")
        expect(projector.get_by_label("password")).to_be_visible()


@contextmanager
def watch_only_under_a_prefix(projector, _):
    with (
        Proxy(free_port(), "/talks/race") as proxy,
        toy_server(port=proxy.upstream, public_url=proxy.url, watch_only=True, **SHORT) as server,
    ):
        projector.goto(server.config.presenter_link(proxy.url))
        assert server.config.watch_url == f"{proxy.url}watch"
        yield projector, proxy.url


@contextmanager
def space(projector, request):
    """The dry run's folder, with a Space's variables. The presenter has it framed by another site, as on the Hub."""
    folder, tiny = request.getfixturevalue("tmp_path"), request.getfixturevalue("tiny")
    (folder / "mine.txt").write_text("My own example")
    flags = ["--publish-models", "--title", TITLE, "--examples", folder / "mine.txt"]
    assert draftrace("deploy", "me/race", "--dry-run", folder / "space", *flags).code == 0
    env = {"SYSTEM": "spaces", "SPACE_ID": "me/race", "SPACE_HOST": "me-race.example.invalid", "CPU_CORES": "1"}
    variables = {"TARGET": tiny["target"], "DRAFT": tiny["draft"], "LIMIT_TOKENS": "12", "PRESENTER_SECRET": "s"}
    env |= {"GRADIO_SERVER_NAME": "127.0.0.1"} | {f"DRAFTRACE_{name}": value for name, value in variables.items()}
    with (
        program(command=[sys.executable, "app.py"], cwd=folder / "space", env=env) as (_, link),
        Visitor(url := public(link)) as visitor,
    ):
        hub = url.replace("127.0.0.1", "localhost") + "hub"
        projector.add_init_script(EXCUSE_STORAGE)
        projector.goto(hub)
        projector.set_content(f'<iframe name="app" src="{link}" width="1300" height="740"></iframe>')
        expect(projector.frame("app").get_by_role("button", name="My own example")).to_be_visible()
        yield projector.frame("app"), f"{url}watch"
        assert "https://me-race.example.invalid/watch" in visitor.load("dr-invitation-holder")
        assert not visitor.is_presenter() and "1 thread" in visitor.header()


@pytest.mark.slow
@pytest.mark.parametrize("way", [share_with_auth, watch_only_under_a_prefix, space])
def test_the_page_opens_races_and_is_watched(pages, request, way):
    projector, phone = pages(charts=way is watch_only_under_a_prefix), pages(*PHONE, charts=way is share_with_auth)
    with way(projector, request) as (page, link):
        page.wait_for_selector("#dr-engine [data-state=ready]", state="attached", timeout=300_000)
        phone.goto(link)
        run(page, PROMPT)
        for screen in (page, phone):
            expect(screen.locator("#dr-prompt")).to_have_text(PROMPT)
            ended(screen)
            expect(screen.locator("h1")).to_have_text(TITLE)
            expect(screen.locator(".dr-about")).to_contain_text("target")
            expect(screen.locator(".dr-badge")).to_have_text("Ended")
        if way is not space:  # Plotly is found under a prefix, and with the watch link's token
            expect((phone if way is share_with_auth else page).locator(".js-plotly-plot").first).to_be_attached()
        assert len({*texts(page), *texts(phone)}) == 1 and len(texts(phone)[0]) >= 12
        assert verdict(phone) == verdict(page) and "identical" in verdict(page)


def verdict(page):
    return page.locator(".dr-headline").text_content() + page.locator(".dr-sameness").text_content()


def shown(page):
    return len(texts(page)[0])


@pytest.fixture(scope="module")
def room():
    """A shared server that can be restarted as an operator would, with the same secrets."""
    config = {"share": True, "port": free_port(), "presenter_secret": "s", "limits": Limits(new_tokens=4000)}
    with faked_tunnel() as tunnel, ExitStack() as running:

        def restart(**changes):
            running.close()
            room.server = running.enter_context(toy_server(**config | changes))

        room = SimpleNamespace(tunnel=tunnel, restart=restart, watch_url=f"{tunnel.url}watch")
        restart()
        yield room


def presenter_of(room):
    return closing(Visitor(room.server.url, "s").wait_for_models())


@pytest.mark.slow
def test_projector_and_phone_come_back_from_a_tunnels_502s_and_stop_on_one_verdict(pages, room):
    projector, phone = screens = pages(), pages(*PHONE)
    projector.goto(f"{room.tunnel.url}?presenter=s&max_new_tokens=4000")
    projector.wait_for_selector("#dr-engine [data-state=ready]", state="attached")
    phone.goto(room.watch_url)
    run(projector, PROMPT)
    wait_until(lambda: shown(phone))
    with room.tunnel.outage() as refused:
        expect(phone.locator(".dr-status")).to_contain_text("Trying again")
        wait_until(lambda: all(route in "".join(refused) for route in ("/watch/events", "/draftrace/follow")))
    for page, before in [(page, shown(page)) for page in screens]:
        wait_until(lambda page=page, before=before: shown(page) > before + 50, 30)
    expect(phone.locator(".dr-status")).not_to_contain_text("Trying again")
    projector.click("#dr-stop")
    for page in screens:
        ended(page)
    assert (verdict(phone), texts(phone)) == (verdict(projector), texts(projector))


def test_a_late_phone_joins_where_the_room_is_and_is_told_when_the_engine_dies(pages, room):
    phone = pages(*PHONE)
    with presenter_of(room) as presenter, closing(presenter.start("late", max_new_tokens=4000)) as events:
        until_event(events, "start")
        began = time.monotonic()
        # By then the room, at half speed and a second behind, has seen the lanes' first second.
        first_second = 0
        for event in events:
            if event.get("lane") == "autoregressive" and event["step"]["clock"] < 1:
                first_second += len(event["step"].get("tokens", []))
            if time.monotonic() - began > 4:
                break
        phone.add_init_script("window.setInterval = () => 0")  # it doesn't play, so it shows where it joined
        phone.goto(room.watch_url)
        expect(phone.locator(".dr-badge")).to_have_text("Live")
        assert shown(phone) >= first_second > 0
        psutil.Process(room.server.service.queue._child.pid).kill()
        expect(phone.locator(".dr-status")).to_contain_text("worker process died")
        expect(phone.locator(".dr-status")).to_be_in_viewport()
        expect(phone.locator(".dr-headline")).to_contain_text("broken off")


def test_a_queued_phone_sees_its_place_and_keeps_it_over_a_reload(pages, room):
    phone = open_app(pages(*PHONE), f"{room.tunnel.url}?max_new_tokens=4")
    run(phone, "earlier")
    finish(phone, "earlier")
    with presenter_of(room) as presenter, closing(Visitor(room.tunnel.url)) as other:
        presenter.run("on stage", max_new_tokens=4000)
        run(phone, "mine")
        expect(phone.locator(".dr-queued .dr-status")).to_contain_text("number 1 in the queue")
        expect(phone.locator(".dr-status")).to_be_in_viewport()
        assert texts(phone) == ["", ""]
        with ThreadPoolExecutor(1) as pool:
            behind = pool.submit(other.race, max_new_tokens=2)
            wait_until(lambda: len(room.server.service.queue._waiting) == 2)
            phone.reload()
            expect(phone.locator(".dr-queued .dr-status")).to_contain_text("number 1 in the queue")
            presenter.stop()
            finish(phone, "mine")
            assert behind.result()["type"] == "end" and not phone.locator(".dr-queued").count()


def test_phones_that_nobody_touches_follow_a_restart_as_watch_only_and_a_replay(pages, room):
    watcher, visitor = phones = pages(*PHONE), open_app(pages(*PHONE), room.tunnel.url)
    watcher.goto(f"{room.watch_url}/")
    with presenter_of(room) as presenter:
        presenter.race("before", max_new_tokens=5)
    finish(watcher, "before")
    room.restart(watch_only=True)
    expect(watcher.locator(".dr-status")).to_contain_text("server was restarted")
    expect(visitor).to_have_url(room.watch_url)
    projector = open_app(pages(), f"{room.tunnel.url}?presenter=s&max_new_tokens=40")
    run(projector, "after")
    for page in (projector, *phones):
        finish(page, "after")
    projector.locator(".dr-replay").dispatch_event("click")
    for phone in phones:
        expect(phone.locator(".dr-badge")).to_have_text("Replay")
        ended(phone)
        assert texts(phone) == texts(projector)
