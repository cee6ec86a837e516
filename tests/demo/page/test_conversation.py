"""A conversation, the table of races, and a race's files and links."""

import json
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from core import Settings
from core.prompts import Prompt
from demo import assets
from demo.server.jobs import Visit
from tests.browser import open_app, texts
from tests.demo.page.helpers import (
    HOSTILE,
    PHONE,
    changed,
    click,
    download,
    finish,
    is_unharmed,
    open_record,
    out_of_view,
    rows,
    saved_record,
    upload,
)
from tests.serving import wait_until
from tests.toy import made_up_record

BOX, PREDICTION = "#dr-input textarea", "#dr-prediction textarea"
CHOSEN = {"max_new_tokens": 12, "temperature": 0.5, "seed": 7, "k": 2, "system": f"Be brief. {HOSTILE}"}


def follow_up(page, text):
    page.fill(BOX, text)
    page.click("#dr-follow")


def enter(page, text):
    """The record of the race that Enter starts."""
    page.fill(BOX, text)
    page.press(BOX, "Enter")
    finish(page, text)
    return saved_record(page)


def seconds(record):
    return [lane.steps[-1].clock for lane in (record.autoregressive, record.speculative)]


def said(record):
    return [message.content for message in record.messages]


def goes_on(record, earlier):
    assert said(record)[:-1] == [*said(earlier), earlier.speculative.text]
    assert record.settings == earlier.settings
    return record


def copy_link(page):
    page.click("#dr-link")
    return page.text_content(".dr-address")


def test_a_reload_a_row_a_file_and_a_link_each_restore_all_of_a_conversation(page, pages, server, tmp_path):
    open_app(page, f"{server.url}?{urlencode(CHOSEN)}")
    for absent in ("#dr-follow", "#dr-stop", "#dr-new", "#dr-download", "#dr-prediction"):
        expect(page.locator(absent)).to_be_hidden()
    expect(page.locator("#dr-settings > button")).to_contain_text("5 changed")
    first = enter(page, HOSTILE)
    assert first.settings == Settings(**CHOSEN, repetition_penalty=1)
    page.fill(BOX, "And then?")
    page.dblclick("#dr-follow", delay=100)
    finish(page, "And then?")
    second = goes_on(saved_record(page), first)
    plain, speculative = map(sum, zip(seconds(first), seconds(second), strict=True))
    running = f"{plain / speculative:.2f}× over 2 turns."
    expect(page.locator(".dr-running")).to_have_text(running)

    page.reload()
    finish(page, "And then?")
    expect(page.locator(".dr-running")).to_have_text(running)
    assert [row[1] for row in rows(page, 2)] == ["Turn 2: And then?", HOSTILE[:79] + "…"]
    for text, problem in (("x" * 7990, "start a new one"), (" ", "Turn 3 is empty")):
        follow_up(page, text)
        expect(page.locator(".dr-status.dr-error")).to_contain_text(problem)
    third = goes_on(enter(page, "Why?"), second)
    shown = [CHOSEN["system"], *said(third)[:-1]]
    assert page.locator(".dr-earlier dd").all_text_contents() == shown and is_unharmed(page)
    link = copy_link(page)
    download(page, "#dr-export").save_as(tmp_path / "race.html")

    page.click("#dr-new")
    expect(page.locator("#dr-follow")).to_be_hidden()
    open_app(page, server.url)
    rows(page, 3)
    assert page.text_content("#dr-prompt") == ""
    expect(page.locator("#dr-settings > button")).to_contain_text("5 changed")
    page.click("#dr-settings > button")
    page.click("#dr-reset")
    expect(page.locator("#dr-settings > button")).not_to_contain_text("changed")
    page.click("#dr-settings > button")
    page.locator("#dr-table [role=gridcell]").nth(1).click()
    finish(page, "Why?")
    page.locator("#dr-table [role=gridcell]").nth(9).click()
    assert saved_record(page) == second  # at once, while the screen still has the third
    goes_on(enter(page, "From a row"), second)

    other = open_app(pages(), server.url)
    assert other.text_content("#dr-prompt") == "" and other.locator("#dr-table").is_hidden()
    open_record(other, third)
    finish(other, "Why?")
    other.reload()
    finish(other, "Why?")
    goes_on(enter(other, "From a file"), third)

    open_app(other, link)
    expect(other.locator("#dr-continuing p:not(.dr-aside)")).to_have_text(shown)
    expect(other.locator(BOX)).to_have_value("Why?")
    again = enter(other, "Why?")
    assert (said(again), again.settings) == (said(third), third.settings) and is_unharmed(other)

    open_app(other, f"{server.url}?prompt=Afresh&k=99&max_new_tokens=3")
    expect(other.locator("#dr-notice")).to_contain_text("can't use the link's “K,")
    afresh = enter(other, "Afresh")
    assert said(afresh) == ["Afresh"] and afresh.settings == Settings(max_new_tokens=3, repetition_penalty=1)

    other.context.set_offline(True)
    other.goto((tmp_path / "race.html").as_uri())
    finish(other, "Why?")
    assert other.locator(".dr-earlier dd").all_text_contents() == shown and is_unharmed(other)


@pytest.mark.slow
def test_a_turn_that_got_no_answer_is_sent_again_and_a_prediction_stays_with_its_turn(page, server):
    open_app(page, f"{server.url}?max_new_tokens=6")
    click(page, "Edit code")
    expect(page.locator(PREDICTION)).to_be_visible()
    prompt = page.input_value(BOX)
    finish(page, prompt)
    first = saved_record(page)
    assert first.settings.prediction == page.input_value(PREDICTION) and first.settings.prediction in prompt
    link = copy_link(page)

    busy = server.service.experiment(Visit("stage", presenter=True), "sweep", [Prompt("x")] * 100, 1024)
    try:
        follow_up(page, "Waiting")
        expect(page.locator(PREDICTION)).to_be_hidden()
        page.click("#dr-stop")
        expect(page.locator(BOX)).to_have_value("Waiting")
        page.press(BOX, "Enter")
        expect(page.locator("#dr-stop")).to_be_visible()
        page.reload()
        page.click("#dr-stop")  # the place in the queue was kept
        expect(page.locator(BOX)).to_have_value("Waiting")
        page.reload()
        expect(page.locator("#dr-notice")).to_contain_text("its prompt is back in the box")
        expect(page.locator(BOX)).to_have_value("Waiting")
    finally:
        server.service.queue.stop(busy)
    second = enter(page, "Waiting")
    assert said(second) == [prompt, first.speculative.text, "Waiting"] and not second.settings.prediction
    assert [row[0] for row in rows(page, 2)] == ["2", "1"]

    open_app(page, link)
    expect(page.locator(PREDICTION)).to_have_value(first.settings.prediction)
    page.fill(BOX, long := "語" * 1200)
    expect(page.locator(PREDICTION)).to_be_hidden()
    page.click("#dr-predict")
    page.keyboard.type("mine")
    assert enter(page, long).settings.prediction == "mine"
    link = copy_link(page)
    page.click("#dr-new")
    expect(page.locator(BOX)).to_be_empty()
    page.goto(link)  # too long for a proxy, so all in the fragment
    expect(page.locator(BOX)).to_have_value(long)
    assert link.startswith(f"{server.url}#") and page.input_value(PREDICTION) == "mine"


@pytest.mark.slow
def test_on_a_phone_files_and_their_faults_appear_where_the_visitor_looks(pages, server, tmp_path):
    page = open_app(pages(*PHONE), server.url)
    page.click("#dr-sample")
    expect(page.locator("#dr-prompt")).to_have_text(json.loads(assets.read("sample-race.json"))["prompt"])
    assert not out_of_view(page, ".dr-pane", ".dr-badge")

    record = made_up_record(0.6, 0.4, rounds=2, prompt=HOSTILE, word=HOSTILE)
    system = {"role": "system", "content": "From the file"}
    record = changed(
        record, lambda saved: saved["messages"].insert(0, system) or saved["settings"].update(max_new_tokens=5000)
    )
    open_record(page, record)
    finish(page, HOSTILE)
    expect(page.locator("#dr-notice")).to_contain_text("can't use the file's “Max new tokens”")
    assert texts(page) == [HOSTILE * 7] * 2 and not out_of_view(page, ".dr-pane")
    page.locator(".dr-token").last.hover()
    expect(page.locator(".dr-inspector")).to_contain_text("<img src=x")
    assert is_unharmed(page) and saved_record(page) == record
    assert "system=From+the+file" in copy_link(page)

    content = record.to_json().encode()
    newer = json.dumps(json.loads(content) | {"format": 99}).encode()
    for bad, message in ((content[:99], "cut short"), (newer, "Update Draftrace")):
        open_record(page, bad)
        expect(page.locator("#dr-outcome")).to_contain_text(message)
        wait_until(lambda: not out_of_view(page, "#dr-outcome"), 10)
    (tmp_path / "large.json").write_bytes(b" " * 9_000_000)
    upload(page, "#dr-open", tmp_path / "large.json")
    expect(page.locator(".toast-body")).to_contain_text("maximum allowed size")
    assert texts(page) == [HOSTILE * 7] * 2
