"""Who is the presenter, and who is logged in."""

import re

import pytest

from core import UserError
from demo.cli.serve import print_links
from demo.server import logins
from demo.server.config import Config
from demo.server.jobs import Visit
from demo.server.logins import Logins
from demo.server.quota import Quota
from tests.proxy import Proxy
from tests.serving import SECRET, Visitor, free_port, toy_server, wait_until

AUTH = ("ada", "pw")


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
        presenter, visitor, watch_path = Visitor(server.url, SECRET), Visitor(server.url), server.config.watch_path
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
    assert Config({}, auth=("ada", "new"), presenter_secret=SECRET).watch_path != watch_path


def test_logins_are_bounded_end_with_their_password_and_need_no_writable_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(logins, "SESSIONS", Quota(3))
    monkeypatch.setenv("DRAFTRACE_CACHE", str(tmp_path))
    config = Config({}, auth=AUTH, presenter_secret=SECRET)
    sessions = [Logins(config).begin() for _ in range(5)]
    assert sum(session in Logins(config) for session in sessions) == 3 and sessions[-1] in Logins(config)
    assert sessions[-1] not in Logins(Config({}, auth=("ada", "new"), presenter_secret=SECRET))

    (tmp_path / "file").touch()
    monkeypatch.setenv("DRAFTRACE_CACHE", str(tmp_path / "file"))
    session = (running := Logins(config)).begin()
    assert session in running and session not in Logins(config)


def test_auth_covers_every_route_and_the_watch_token_opens_nothing_else():
    with toy_server(auth=AUTH) as server, Visitor(server.url) as visitor:
        token = {"token": server.config.watch_token}
        paths = ["config", "gradio_api/info", "gradio_api/queue/join", "gradio_api/queue/data", "gradio_api/cancel"]
        for path in paths + [f"draftrace/{name}" for name in ("follow", "replay", "plotly.js", "qr.svg")]:
            assert {visitor.request(method, path, params=token).status_code for method in ("GET", "POST")} == {401}
        assert visitor.get("watch").status_code == visitor.get("watch/events?token=guess").status_code == 401
        for path in ("watch", "watch/"):
            assert visitor.get(path, params=token, follow_redirects=True).raise_for_status().url.path == "/watch"
        assert "Paper setting" not in visitor.get("/").text
        log_in(visitor)
        assert visitor.race(max_new_tokens=2)["type"] == "end"
