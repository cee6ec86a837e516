"""What is in view at each size, and what axe-core finds."""

import os

import pytest
from playwright.sync_api import expect

from tests.browser import ended, open_app, run, texts
from tests.demo.page.helpers import ONE_SCREEN, PHONE, click, finish, out_of_view, points, rows
from tests.serving import ROOT, presenting, wait_until

AXE = ROOT / ".ci/node_modules/axe-core/axe.min.js"
COUNT_FRAMES = """
    const ask = requestAnimationFrame;
    window.framesAskedFor = 0;
    window.requestAnimationFrame = (callback) => (window.framesAskedFor++, ask(callback));
"""
TOO_SMALL = """() => [...document.querySelectorAll(".gradio-container *:not(.dr-player *)")].filter((part) => {
    if (!part.checkVisibility() || part.closest(".sr-only, [aria-hidden=true]")) return false;
    const hasText = [...part.childNodes].some((node) => node.nodeType === Node.TEXT_NODE && node.data.trim());
    const size = parseFloat(getComputedStyle(part).fontSize);
    return (hasText && size < 12) || (part.matches("button") && part.offsetHeight < 40);
}).map((part) => part.outerHTML.slice(0, 120))"""


def serious_violations(page, options):
    if not page.evaluate("Boolean(window.axe)"):
        page.add_script_tag(path=AXE)
    found = page.evaluate("options => axe.run(options)", options | {"resultTypes": ["violations"]})["violations"]
    serious = (violation for violation in found if violation["impact"] in ("serious", "critical"))
    return [f"{each['id']}: {node['html'][:160]}" for each in serious for node in each["nodes"]]


def in_both_themes(page):
    """A theme changes only the colours."""
    found = []
    page.add_style_tag(content="* { transition: none !important; }")
    for dark, options in ((False, {}), (True, {"runOnly": ["color-contrast", "link-in-text-block"]})):
        page.evaluate("dark => document.body.classList.toggle('dark', dark)", dark)
        found += [f"{'dark' if dark else 'light'} {violation}" for violation in serious_violations(page, options)]
    return found


def test_a_laptop_shows_the_whole_race_without_scrolling_and_at_rest_asks_for_no_frames(pages, server):
    page = pages(charts=True)
    page.add_init_script(COUNT_FRAMES)
    open_app(page, f"{server.url}?max_new_tokens=30")
    click(page, "Edit a passage")
    ended(page)
    for turn in (None, "And in French?"):
        if turn:
            page.fill("#dr-input textarea", turn)
            page.click("#dr-follow")
            finish(page, turn)
        for width, height in ((1366, 768), (1280, 720)):
            page.set_viewport_size({"width": width, "height": height})
            page.wait_for_timeout(200)  # the player measures its room on the next frame
            assert page.evaluate("scrollY") == 0 and not out_of_view(page, *ONE_SCREEN)
            assert page.locator(".dr-text").first.bounding_box()["height"] > 80
    assert min(points(page, "progress") + points(page, "rounds")) > 2

    def is_at_rest():
        before = page.evaluate("window.framesAskedFor")
        page.wait_for_timeout(300)
        return page.evaluate("window.framesAskedFor") == before > 0

    wait_until(is_at_rest, 20)


def test_a_phone_shows_both_lanes_in_mid_race(pages, server):
    page = open_app(pages(*PHONE, has_touch=True, is_mobile=True), f"{server.url}?max_new_tokens=1000")
    page.get_by_role("button", name="Math").tap()
    wait_until(lambda: all(texts(page)))
    assert not out_of_view(page, ".dr-pane", "#dr-prompt", "#dr-stop")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE[0]
    page.set_viewport_size({"width": 390, "height": 720})
    page.tap("#dr-stop")
    ended(page)
    expect(page.locator("#dr-follow")).to_be_visible()
    wait_until(lambda: not out_of_view(page, ".dr-verdict"), 20)
    page.tap("#dr-settings > button")
    expect(page.locator("#dr-reset")).to_be_visible()
    assert page.evaluate(TOO_SMALL) == []


@pytest.mark.slow
@pytest.mark.skipif(not AXE.exists() and "CI" not in os.environ, reason="Run npm install --prefix .ci")
def test_axe_finds_nothing_serious_on_any_tab_light_or_dark(pages, server):
    page = open_app(pages(charts=True), presenting(server, max_new_tokens=12))
    run(page, "x")
    rows(page, 1)
    page.fill("#dr-input textarea", "y")
    page.click("#dr-follow")
    rows(page, 2)
    for fold in ("#dr-settings > button", ".dr-earlier summary", "[data-opens=tree]", "[data-opens=statistics]"):
        page.click(fold)
    page.check(".dr-show-rejected")
    found = in_both_themes(page)

    page.get_by_role("tab", name="How it works").click()
    expect(page.locator("#dr-expected")).to_contain_text("Expected at")
    found += in_both_themes(page)

    page.get_by_role("tab", name="Lab").click()
    page.get_by_label("Prompts to use").fill("1")
    page.get_by_label("New tokens for each").fill("2")
    click(page, "Run experiment")
    expect(page.locator("#dr-lab-result .main-svg").first).to_be_visible()
    found += in_both_themes(page)

    page.goto(f"{server.url}watch")
    finish(page, "y")
    assert found + in_both_themes(page) == []
