"""Running and stopping races."""

from functools import partial

from playwright.sync_api import expect

from tests.browser import ended, open_app, run, texts
from tests.demo.loaders import gated_pair, renamed_pair
from tests.demo.page.helpers import PHONE, choose, click, finish, points, rows, saved_record
from tests.serving import presenting, toy_server, wait_until
from tests.toy import made_up_record


def test_a_race_streams_and_stops_and_every_race_that_was_measured_is_kept(page, server):
    open_app(page, presenting(server, max_new_tokens=1000, k=3))
    run(page, "first")
    expect(page.locator(".dr-badge")).to_have_text("Live")
    expect(page.locator(".dr-status")).to_contain_text("half speed")
    page.click("[data-opens=playback]")
    assert page.locator("[data-panel=playback] > :visible").all_text_contents() == ["Pause"]
    early = wait_until(lambda: all(now := texts(page)) and now)
    wait_until(lambda: all(len(now) > len(then) + 20 for now, then in zip(texts(page), early, strict=True)))
    wait_until(lambda: min(points(page, "progress") + points(page, "rounds"), default=0) > 2)
    assert page.locator(".dr-pane[data-phase=decode]").count() == 2
    assert page.locator(".dr-stepper .dr-chip").count() > 1
    page.click("#dr-stop")
    expect(page.locator(".dr-headline")).to_contain_text("Stopped")
    expect(page.locator(".dr-sameness")).to_contain_text("identical")
    record = saved_record(page)
    assert texts(page) == [record.autoregressive.text, record.speculative.text]

    run(page, "second")
    expect(page.locator("#dr-prompt")).to_have_text("second")
    wait_until(lambda: all(texts(page)))
    page.fill("#dr-input textarea", "third")
    page.evaluate("['stop', 'run'].forEach(name => document.getElementById(`dr-${name}`).click())")
    expect(page.locator("#dr-prompt")).to_have_text("third")
    wait_until(lambda: all(texts(page)))
    click(page, "Math")
    expect(page.locator("#dr-prompt")).to_contain_text("muffins")
    assert [row[1] for row in rows(page, 3) if "stopped" in row[2]] == ["third", "second", "first"]
    wait_until(lambda: all(texts(page)))
    page.click("#dr-stop")
    rows(page, 4)


def test_before_the_first_token_a_recording_keeps_its_label_and_stop_makes_no_claim(page, pages, tmp_path):
    pairs = {"a pair with a name that is far too long for a narrow box": partial(gated_pair, tmp_path / "go")}
    with toy_server(pairs=pairs | {"other": renamed_pair}) as server:
        open_app(page, presenting(server), "loading")
        expect(page.locator(".dr-badge")).to_have_text("Recording")
        assert page.is_hidden("#dr-stop") and page.is_hidden("#dr-follow")
        click(page, "Code")
        expect(page.locator(".dr-status")).to_contain_text("when the models are ready")
        expect(page.locator(".dr-badge")).to_have_text("Recording")
        expect(page.locator(".dr-about")).to_contain_text("A recording from")

        (tmp_path / "go").touch()
        expect(page.locator(".dr-badge")).to_have_text("Live")
        page.click("#dr-stop")
        expect(page.locator(".dr-sameness")).to_have_text("No tokens to compare yet")
        expect(page.locator("#dr-new")).to_be_visible()
        assert page.is_hidden("#dr-table") and page.is_hidden("#dr-follow")

        picker = page.get_by_label("Model pair")
        expect(picker).to_have_value(next(iter(pairs)))
        assert picker.evaluate("box => box.scrollWidth <= box.clientWidth")
        name, arrow = picker.bounding_box(), page.locator("#dr-pair .icon-wrap").bounding_box()
        assert name["x"] + name["width"] <= arrow["x"]

        visitor = open_app(pages(), f"{server.url}?max_new_tokens=1000")
        choose(page, "Model pair", "other")
        wait_until(lambda: server.service.pair == "other")
        run(visitor, "x")
        expect(visitor.locator("#dr-engine")).to_contain_text("another-target")
        assert visitor.is_visible("#dr-stop")


def test_settings_reach_the_race_and_bad_input_is_explained(page, server):
    open_app(page, f"{server.url}?prompt=x&earlier=[%7B")
    expect(page.locator("#dr-notice")).to_contain_text("earlier turns are damaged")
    open_app(page, f"{server.url}?max_new_tokens=20")
    run(page, " ")
    expect(page.locator(".dr-status.dr-error")).to_contain_text("prompt is empty")
    run(page, "x" * 5000)
    expect(page.locator(".dr-status.dr-error")).to_contain_text("4,096")

    page.click("#dr-large")
    page.click("#dr-settings > button")
    choose(page, "K, guesses in a round", "2")
    page.click("#dr-paper")
    expect(page.get_by_label("Acceptance rule")).to_have_value("rejection")
    page.get_by_label("Measure first").check()
    run(page, "x")
    assert "drafter model, K 5, rejection, T 1" in rows(page, 1)[0][6]
    expect(page.locator(".dr-badge")).to_have_text("Replay")
    expect(page.locator(".dr-rate")).to_have_value("1")

    click(page, "Undo the paper setting")
    expect(page.get_by_label("K, guesses in a round")).to_have_value("2")
    choose(page, "Baseline", "Uncached decoding")
    choose(page, "Challenger", "Prompt lookup")
    page.get_by_label("System message").fill("Be brief.")
    page.get_by_label("Stop texts").fill("zz\n\\n\\n")
    page.get_by_label("Thinking").check()
    run(page, "y")
    finish(page, "y")
    assert page.locator(".dr-pane .dr-name").all_text_contents() == ["Uncached decoding", "Prompt lookup"]
    given = saved_record(page).settings
    assert (given.k, given.temperature, given.rule) == (2, 0, "coupled")
    assert (given.system, given.stop, given.think) == ("Be brief.", ("zz", "\n\n"), True)


def test_replay_offers_no_race_pauses_and_lets_a_reader_scroll(page, pages):
    with toy_server(pairs={}, recording=made_up_record(4, 3, rounds=60, word="line\n")) as server:
        open_app(page, server.url, "replay")
        plain, speculative = page.locator(".dr-text").all()
        page.click("[data-opens=playback]")
        wait_until(lambda: speculative.evaluate("node => node.scrollTop") > 100)
        page.click(".dr-pause")
        paused = texts(page)
        speculative.evaluate("node => node.scrollTo(0, 0)")
        for absent in ("#dr-run", "#dr-input", "#dr-examples button", "#dr-settings", "#dr-link"):
            expect(page.locator(absent).first).to_be_hidden()
        page.wait_for_timeout(200)
        assert texts(page) == paused
        page.click(".dr-pause")
        ended(page)
        assert speculative.evaluate("node => node.scrollTop") == 0
        assert plain.evaluate("node => node.scrollHeight - node.scrollTop - node.clientHeight") < 2
        phone = pages(*PHONE)
        phone.goto(f"{server.url}watch")
        ended(phone)
        expect(phone.locator(".dr-badge")).to_have_text("Recording")
        assert (texts(phone), phone.text_content(".dr-headline")) == (texts(page), page.text_content(".dr-headline"))
        page.click("#dr-take-tour")
        page.click("#dr-tour-race")
        expect(page.locator(".dr-name").first).to_have_text("No cache")
