"""Who is the presenter, and who is logged in."""

import re
from contextlib import closing
from dataclasses import replace

import httpx
import pytest
from gradio_client import Client
from gradio_client.exceptions import AppError

from core import UserError
from demo.cli.serve import print_links
from demo.server import access
from demo.server.access import LOGIN_COOKIE, Access
from demo.server.config import Config, Limits
from demo.server.jobs import Visit
from tests.proxy import Proxy
from tests.serving import SECRET, Visitor, free_port, toy_server, wait_until

AUTH = ("ada", "pw")


def watch_path_of(config):
    return replace(config, public_url="/").watch_url


def log_in(visitor):
    visitor.post("login", data={"username": "ada", "password": "pw"})
    return dict(visitor.cookies)


def test_the_first_address_printed_makes_the_presenter_and_nothing_else_does(capsys):
    with toy_server(pairs={}, presenter_secret="") as server, toy_server(pairs={}) as other:
        print_links(server.config, server)
        presenter = Visitor(re.search(r"http\S+", capsys.readouterr().out)[0])
        presenter.get(other.config.presenter_link(other.url))  # one browser, two servers on one machine
        assert presenter.is_presenter() and other.service.access.is_presenter(dict(presenter.cookies))
        with Proxy(server.config.port, announced=False) as proxy:
            for visitor in (Visitor(server.url), Visitor(proxy.url), Visitor(f"{server.url}?presenter={SECRET}")):
                assert not visitor.is_presenter()
            assert Visitor(server.config.presenter_link(proxy.url)).is_presenter()
        assert Visitor(server.url).get("/?presenter=").status_code == 403
    assert Config({}).presenter_secret != Config({}).presenter_secret


def test_a_booths_browser_is_a_visitor_and_only_its_loop_is_watched():
    with toy_server(loop=True) as server:
        room, booth, phone = server.service.room, Visitor(server.url, SECRET).wait_for_models(), Visitor(server.url)

        def play_next(visitor):
            job = server.service.history.get(visitor.press("dr-player", "idle")["value"]["job"])
            wait_until(lambda: job.events)
            server.service.queue.stop(job)
            return job

        play_next(phone)
        assert room.on_air is None
        looped = play_next(booth)
        assert booth.race("private", max_new_tokens=2)["type"] == "end"
        for button in ("dr-sample", "dr-tour-race", "dr-tour-next", "dr-new"):
            booth.press(button)
        assert room.on_air.job is looped and not looped.urgent
        assert not server.service.access.is_presenter(dict(booth.cookies))
        with pytest.raises(UserError, match="A booth has none"):
            server.service.require_presenter(Visit("booth"))
        assert "only the presenter may load" in booth.race(baseline="fp16")["message"]


def test_watch_only_visitors_can_do_nothing_else():
    with toy_server(watch_only=True, pairs={}) as server, Visitor(server.url) as visitor:
        assert visitor.get("/").headers["location"] == "watch"
        assert "watching only" in visitor.post("gradio_api/run/predict", json={}).json()["message"]
        assert visitor.post("gradio_api/queue/join", json={}).status_code == 403
        presenter = Visitor(server.url, SECRET)
        assert presenter.is_presenter()
        server.config.loop = True
        assert presenter.get("/").status_code == 200


def test_a_logout_ends_one_session_for_good_and_a_restart_none():
    secrets = {"auth": AUTH, "port": free_port(), "pairs": {}}
    with toy_server(**secrets) as server:
        presenter, visitor, watch_path = Visitor(server.url, SECRET), Visitor(server.url), watch_path_of(server.config)
        log_in(presenter)
        copied = log_in(visitor)
        assert visitor.get("config").status_code == 200
        visitor.get("logout")
        visitor.cookies.update(copied)
        assert (visitor.get("config").status_code, presenter.get("config").status_code) == (401, 200)
    with toy_server(**secrets):
        assert visitor.get("config").status_code == 401
        assert visitor.get(watch_path).status_code == 200 and presenter.is_presenter()
        assert "Scan the QR code again" in visitor.get("watch", headers={"accept": "text/html"}).text
    assert watch_path_of(Config({}, auth=("ada", "new"), presenter_secret=SECRET)) != watch_path


def test_logins_are_bounded_end_with_their_password_and_need_no_writable_cache(monkeypatch, tmp_path):
    def knows(access, session):
        return access.is_logged_in({LOGIN_COOKIE: session})

    monkeypatch.setattr(access, "MOST_LOGINS", 3)
    monkeypatch.setenv("DRAFTRACE_CACHE", str(tmp_path))
    config = Config({}, auth=AUTH, presenter_secret=SECRET)
    sessions = [Access(config)._begin_session() for _ in range(5)]
    assert sum(knows(Access(config), session) for session in sessions) == 3 and knows(Access(config), sessions[-1])
    assert not knows(Access(Config({}, auth=("ada", "new"), presenter_secret=SECRET)), sessions[-1])

    (tmp_path / "file").touch()
    monkeypatch.setenv("DRAFTRACE_CACHE", str(tmp_path / "file"))
    session = (running := Access(config))._begin_session()
    assert knows(running, session) and not knows(Access(config), session)


def test_a_presenters_program_works_behind_a_login():
    with toy_server(auth=AUTH, limits=Limits(seconds=0.01)) as server:
        with httpx.Client(base_url=server.url) as session:
            session.get("/", params={"presenter": SECRET})
            session.post("/login", data={"username": "ada", "password": "pw"})
        with closing(Client(server.url, httpx_kwargs={"cookies": session.cookies}, verbose=False)) as client:
            assert client.predict("x", {"max_new_tokens": 9}, api_name="/race")["identical"]
        with (
            closing(Client(server.url, auth=AUTH, verbose=False)) as client,
            pytest.raises(AppError, match="cut short"),
        ):
            client.predict("x", {"max_new_tokens": 9}, api_name="/race")


def test_auth_covers_every_route_and_the_watch_token_opens_nothing_else():
    with toy_server(auth=AUTH) as server, Visitor(server.url) as visitor:
        token = {"token": server.config.token("watch")}
        paths = ["config", "gradio_api/info", "gradio_api/queue/join", "gradio_api/queue/data", "gradio_api/cancel"]
        for path in paths + [f"draftrace/{name}" for name in ("follow", "replay", "plotly.js", "qr.svg")]:
            assert {visitor.request(method, path, params=token).status_code for method in ("GET", "POST")} == {401}
        assert visitor.get("watch").status_code == visitor.get("watch/events?token=guess").status_code == 401
        for path in ("watch", "watch/"):
            assert visitor.get(path, params=token, follow_redirects=True).raise_for_status().url.path == "/watch"
        assert "Paper setting" not in visitor.get("/").text
        log_in(visitor)
        assert visitor.race(max_new_tokens=2)["type"] == "end"
