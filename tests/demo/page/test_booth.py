"""An operator's own page, left unattended."""

import pytest
from playwright.sync_api import expect

from core import Settings
from core.prompts import Prompt
from demo.ui import booth
from tests.browser import ended, open_app, run, texts
from tests.demo.page.helpers import HOSTILE, finish, is_unharmed, rows
from tests.serving import presenting, toy_server, wait_until


@pytest.mark.slow
def test_the_booth_plays_for_the_room_gives_way_to_a_visitor_and_forgets(page, pages, monkeypatch):
    monkeypatch.setattr(booth, "PAUSE_SECONDS", 600)
    examples = [Prompt(HOSTILE, HOSTILE), *(Prompt(f"Example {number}") for number in range(2, 8))]
    options = {"title": HOSTILE, "examples": examples, "defaults": Settings(max_new_tokens=8)}
    with toy_server(loop=True, **options) as server:
        wait_until(lambda: server.service.status.state == "ready")
        phone = open_app(pages(), server.url)
        page.clock.install()
        open_app(page, presenting(server))
        expect(page.locator("#dr-prompt")).to_have_text(HOSTILE)
        ended(page)
        page.clock.fast_forward(1000 * (booth.PAUSE_SECONDS + 1))
        expect(page.locator("#dr-prompt")).to_have_text("Example 2")
        expect(page.locator("#dr-unattended")).to_be_visible()
        banner, header = (page.locator(part).bounding_box() for part in ("#dr-unattended", "#dr-header"))
        assert banner["y"] >= header["y"] + header["height"]
        assert page.text_content("h1") == HOSTILE and page.title() == HOSTILE
        assert page.locator("#dr-examples > button").first.inner_text().strip() == HOSTILE[:23] + "…"

        page.click("#dr-settings > button")
        expect(page.locator("#dr-unattended")).to_be_hidden()
        page.get_by_label("System message").fill("My own rule")
        page.get_by_label("All examples").fill("Example 7")
        page.keyboard.press("Enter")
        finish(page, "Example 7")
        run(page, "My secret")
        finish(page, "My secret")
        page.fill("#dr-input textarea", "More of it")
        page.click("#dr-follow")
        finish(page, "More of it")
        rows(page, 3)
        assert server.service.room.on_air.job.request.messages[0].content == "Example 2"
        expect(page.get_by_role("tab", name="Lab")).to_be_hidden()
        page.fill("#dr-input textarea", "Half a thought")
        page.get_by_role("tab", name="How it works").click()
        page.clock.fast_forward(1000 * (booth.LEAVE_SECONDS - 30))
        assert page.text_content("#dr-prompt") == "More of it" and is_unharmed(page)

        def left_nothing():
            expect(page.locator("#dr-prompt")).to_contain_text("Example")
            expect(page.locator("#dr-unattended")).to_be_visible()
            expect(page.locator("#dr-table")).to_be_hidden()
            page.focus("#dr-input textarea")
            page.evaluate("document.execCommand('undo')")
            boxes = page.locator("textarea, input").evaluate_all("all => all.map(box => box.value).join()")
            for trace in ("My secret", "More of it", "My own rule", "Half a thought"):
                assert trace not in page.text_content("body") + boxes
            assert page.locator("body.dark, body.dr-stage, #dr-done:visible").count() == 0

        first = server.service.room.on_air.job.visit.owner
        with page.expect_navigation():
            page.clock.fast_forward(32_000)
        left_nothing()
        second = server.service.room.on_air.job.visit.owner

        page.click("#dr-theme")
        page.click("#dr-large")
        run(page, "My secret")
        finish(page, "My secret")
        with page.expect_navigation():
            page.click("#dr-done")
        left_nothing()
        assert len({first, second, server.service.room.on_air.job.visit.owner}) == 3
        assert texts(phone) == ["", ""] and phone.is_hidden("#dr-done")  # only the page that has the secret loops
        expect(phone.locator("#dr-role")).to_contain_text("For the booth's own screen")
