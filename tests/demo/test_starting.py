"""Starting on any network, and saying truly why the models didn't load."""

import os
import sys
from contextlib import closing
from functools import partial

import pytest

from core import UserError
from core.models.loading import load_spec
from core.models.spec import PairSpec
from demo.labels import for_page
from demo.launch import Server
from demo.server import network
from demo.server.config import Config
from demo.server.job_queue import JobQueue
from demo.server.worker import why_not_loaded
from tests.cli import draftrace
from tests.demo.loaders import fail, tell_proxies
from tests.model_hub import ModelHub
from tests.proxy import Proxy
from tests.serving import SECRET, Visitor, free_port, toy_server, wait_until


def test_it_starts_behind_a_proxy_which_downloads_still_use(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with Proxy(free_port()) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("ALL_PROXY", proxy.url.replace("http", "socks5"))
        before = dict(os.environ)
        with toy_server(pairs={"toy": tell_proxies}) as server:
            assert f"{proxy.url}, except for None" in Visitor(server.url, SECRET).wait_for_models().header()
    assert {name for name in os.environ.keys() - before.keys() if "proxy" in name.lower()} == set()


@pytest.mark.skipif(not network.can_listen_on("::1"), reason="needs IPv6")
@pytest.mark.parametrize(("host", "reached"), [("::1", ["[::1]"]), ("[::]", ["[::1]", "127.0.0.1"])])
def test_it_serves_on_ipv6_and_on_every_address_means_ipv4_too(monkeypatch, host, reached):
    monkeypatch.setattr(network, "_default_route", lambda: None)
    with toy_server(host=host, pairs={}) as server:
        assert Visitor(server.config.presenter_link(server.url)).is_presenter()
        for address in reached:
            assert Visitor(f"http://{address}:{server.config.port}/").get("/").status_code == 200


def test_an_unknown_model_is_explained_to_the_presenter_alone_and_a_bad_address_in_the_terminal():
    with toy_server(pairs={"bad": partial(load_spec, PairSpec("./no such model"))}) as server:
        presenter, visitor = Visitor(server.url, SECRET).wait_for_models(), Visitor(server.url)
        for said in (presenter.header(), presenter.race()["message"]):
            assert "neither a folder nor a Hub id" in said
        for said in (visitor.header(), visitor.race()["message"], visitor.call("x")):
            assert "could not be loaded" in said and "no such model" not in said
        with pytest.raises(UserError, match="Choose another --port"):
            Server(Config({}, port=server.config.port))
    with pytest.raises(UserError, match="Choose another --host"):
        Server(Config({}, host="192.0.2.1"))  # only bound, which fails: nothing is sent


def test_a_mistyped_offer_fails_at_the_start(monkeypatch, tmp_path):
    served = []
    monkeypatch.setattr("demo.cli.serve._serve", served.append)
    with ModelHub().replacing_the_real_one(tmp_path / "downloads"):
        for offer in (f"{tmp_path / 'nowhere'}+none", "quick,me/mistyped+none"):
            ran = draftrace("--offer", offer)
            assert ran.code and f"--offer {offer.removeprefix('quick,')}: " in ran.err and not served
    assert draftrace("--offer", "quick, gpt2").code == 0 and list(served[0].pairs) == ["default", "quick", "gpt2"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize(
    ("how", "said"),
    [
        ("raises", "RuntimeError: the line dropped"),
        ("exits", "exit code 3"),
        ("SIGTERM", "Terminated"),
        ("SIGKILL", "lack of memory"),
    ],
)
def test_a_failed_load_is_blamed_on_memory_only_with_a_sign_of_it(capfd, how, said):
    with closing(JobQueue(partial(fail, how), 1, lambda _: None, None)) as engine:
        wait_until(lambda: engine.status.state == "failed")
    message = for_page(engine.status.message)
    assert said in message and ("memory" in message) == ("--pair quick" in message) == (how == "SIGKILL")
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize(
    "error", [MemoryError(), RuntimeError("std::bad_alloc"), OSError(12, "Cannot allocate memory")]
)
def test_a_lack_of_memory_is_named(error):
    assert "isn't enough memory" in why_not_loaded(error)
