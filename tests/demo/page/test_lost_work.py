"""What a person typed or raced survives a slow start, a reload and a restart, or the page says that it is gone."""

from contextlib import ExitStack
from functools import partial

import pytest
from playwright.sync_api import expect

from tests.browser import open_app, run, texts
from tests.demo.loaders import renamed_pair
from tests.demo.page.helpers import PHONE, choose, click, finish, open_record, rows, saved_record
from tests.serving import Visitor, free_port, presenting, toy_server, wait_until
from tests.toy import wordy_pair

BOX, PREDICTION, SETTINGS = "#dr-input textarea", "#dr-prediction textarea", "#dr-settings > button"


def test_a_race_that_starts_while_the_page_connects_is_an_ordinary_race(pages, server):
    page, held = pages(*PHONE), []
    arrival = next(each["id"] for each in Visitor(server.url).layout["dependencies"] if "hash" in (each["js"] or ""))

    def hold_arrival(route):
        if route.request.post_data_json["fn_index"] == arrival and not held:
            return held.append(route)
        return route.fallback()

    page.route("**/run/predict*", hold_arrival)
    page.goto(server.url)
    click(page, "Math")
    expect(page.locator("#dr-prompt")).to_contain_text("muffins")
    wait_until(lambda: all(texts(page)))
    held[0].fallback()
    page.click("#dr-stop")
    expect(page.locator("#dr-follow")).to_be_visible()
    page.reload()
    expect(page.locator("#dr-prompt")).to_contain_text("muffins")
    [row] = rows(page, 1)

    speedup = page.locator("#dr-table [role=gridcell]").nth(2)
    page.locator("#dr-table").scroll_into_view_if_needed()
    box = speedup.bounding_box()
    assert "×" in row[2] and box["x"] + box["width"] <= PHONE[0]
    speedup.click()
    expect(page.locator(".dr-player")).to_have_attribute("data-state", "ended")
    expect(page.locator(".dr-badge")).to_have_text("Replay")


def test_what_a_person_typed_stays(page, pages, server):
    open_app(page, f"{server.url}?max_new_tokens=4")
    page.click("#dr-predict")
    page.keyboard.type("my guess")
    run(page, "Mine")
    finish(page, "Mine")
    record = saved_record(page)
    page.fill(BOX, "Mine.")
    page.click(SETTINGS)
    page.get_by_label("System message").fill("Not raced yet")
    expect(page.locator(SETTINGS)).to_contain_text("2 changed")
    assert page.input_value(PREDICTION) == "my guess"

    page.reload()
    expect(page.locator(BOX)).to_have_value("Mine.")
    page.fill(BOX, "Mine!")
    expect(page.locator(SETTINGS)).to_contain_text("2 changed")
    assert page.input_value(PREDICTION) == "my guess"
    page.click("#dr-new")
    expect(page.locator(BOX)).to_be_empty()
    open_app(page, server.url)
    page.click(SETTINGS)
    expect(page.get_by_label("System message")).to_have_value("Not raced yet")
    assert page.input_value(BOX) == ""

    open_record(page, record)
    expect(page.get_by_label("System message")).to_be_empty()
    expect(page.locator(SETTINGS)).to_contain_text("1 changed")  # its length, and not its penalty of 1.0
    assert record.settings.repetition_penalty == 1


def test_stop_ends_a_race_that_is_measured_first(page, server):
    open_app(page, f"{server.url}?measure_first=true&max_new_tokens=1000")
    run(page, "While it is measured")
    expect(page.locator(".dr-status")).to_contain_text("Measuring first: ")
    wait_until(lambda: int(page.text_content(".dr-status").split()[2]) > 60)
    page.click("#dr-stop")
    expect(page.locator(".dr-headline")).to_contain_text("Stopped")

    open_app(page, f"{server.url}?measure_first=true&max_new_tokens=150")
    run(page, "While it plays")
    expect(page.locator("#dr-prompt")).to_have_text("While it plays")
    page.wait_for_function(
        """() => [...document.querySelectorAll(".dr-text")].every((pane) => pane.textContent)
            && !document.getElementById("dr-stop").click()"""
    )
    expect(page.locator(".dr-headline")).to_contain_text("Stopped")
    assert [row[1] for row in rows(page, 2) if "stopped" in row[2]] == ["While it plays", "While it is measured"]


@pytest.mark.slow
def test_open_pages_follow_a_switch_of_pairs_and_a_restart(page, pages):
    config = {"pairs": {"toy": partial(wordy_pair, seconds=0.01), "other": renamed_pair}, "port": free_port()}
    with ExitStack() as running:
        server = running.enter_context(toy_server(**config))
        idle = open_app(pages(), server.url)
        open_app(page, presenting(server, max_new_tokens=4))
        run(page, "one")
        finish(page, "one")
        choose(page, "Model pair", "other")
        for turn, summed in (("two", ""), ("three", "over 2 turns.")):
            page.fill(BOX, turn)
            page.click("#dr-follow")
            finish(page, turn)
            expect(page.locator("#dr-follow")).to_be_visible()
            rows(page, 3 if summed else 2)
            wait_until(lambda summed=summed: page.text_content(".dr-running").partition("× ")[2] == summed, 30)
        expect(idle.locator("#dr-engine")).to_contain_text("another-target")
        idle.close()

        running.close()
        running.enter_context(toy_server(**config))
        page.click("#dr-export")
        expect(page.locator("#dr-outcome")).to_contain_text("no longer has this race")
        page.locator(".dr-replay").dispatch_event("click")
        expect(page.locator(".dr-status")).to_contain_text("no longer has this race")
        running.close()
        running.enter_context(toy_server(**config | {"pairs": {}}, presenter_secret="another"))
        expect(page.locator("#dr-role summary")).to_have_text("Visitor: open the new secret link")
        wait_until(lambda: "Presenter" not in page.title(), 30)
