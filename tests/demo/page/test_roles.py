"""What the presenter, a visitor and a watcher each see of one server."""

from playwright.sync_api import expect

from tests.browser import open_app, run, texts
from tests.demo.page.helpers import PHONE, finish
from tests.proxy import Proxy
from tests.serving import presenting, wait_until


def test_only_the_presenter_is_watched_and_new_conversation_clears_the_room(pages, server):
    presenter, visitor, watcher = pages(), pages(), pages(*PHONE)
    open_app(presenter, presenting(server, max_new_tokens=8))
    expect(presenter.get_by_role("tab", name="Lab")).to_be_visible()
    expect(presenter.locator("#dr-role summary")).to_have_text("Presenter")
    wait_until(lambda: presenter.title().startswith("Presenter · "))
    assert "presenter" not in presenter.url
    run(presenter, "On stage")
    watcher.goto(f"{server.url}watch")
    finish(watcher, "On stage")
    answer = texts(watcher)[0]

    with Proxy(server.config.port, announced=False) as proxy:
        open_app(visitor, f"{proxy.url}?max_new_tokens=8")
        visitor.get_by_text("Visitor", exact=True).click()
        expect(visitor.get_by_text("To present, open the secret link")).to_be_visible()
        run(visitor, "In private")
        finish(visitor, "In private")
        expect(visitor.get_by_role("tab", name="Lab")).to_be_hidden()
        visitor.click("#dr-new")
        expect(visitor.locator("#dr-prompt")).to_be_empty()
    assert server.service.room.on_air.job.record.prompt == watcher.text_content("#dr-prompt") == "On stage"

    presenter.click("#dr-new")
    expect(watcher.locator(".dr-status")).to_contain_text("Waiting for the presenter")
    assert "On stage" not in watcher.content() and answer not in watcher.text_content("main")
    assert texts(watcher) == ["", ""] and server.service.room.on_air is None
    run(presenter, "Next")
    finish(watcher, "Next")
