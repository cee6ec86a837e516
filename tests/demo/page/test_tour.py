"""The tour, live and recorded, and the How it works tab."""

from itertools import combinations

import pytest
from playwright.sync_api import expect

from core.racing import metrics
from demo.view import tour
from demo.view.standalone import tour_html
from tests.browser import open_app, run
from tests.demo.page.helpers import PHONE, click, finish, out_of_view
from tests.fused_toy import fused_pair
from tests.serving import presenting, toy_server, wait_until


def rates(record):
    return pytest.approx([metrics.decode_rate([lane]) for lane in record.lanes])


def bars(page):
    """For each step, the tokens a second without its idea and with it."""
    without, with_it = page.locator("[data-chart=finale]").evaluate("node => node.data.map(({x}) => x)")
    return [*map(list, zip(without, with_it, strict=True))]


def overlapping(labels):
    def are_apart(one, other):
        return any(
            one[at] + one[size] <= other[at] or other[at] + other[size] <= one[at]
            for at, size in (("x", "width"), ("y", "height"))
        )

    return [pair for pair in combinations([label.bounding_box() for label in labels.all()], 2) if not are_apart(*pair)]


def expect_idea(page, duel, state):
    expect(page.locator(".dr-player")).to_have_attribute("data-state", state)
    expect(page.locator(".dr-idea")).to_have_text(f"{duel.title} {duel.idea}")
    wait_until(lambda: not out_of_view(page, ".dr-idea"), 20)


def race_step(page, duel, badge):
    expect_idea(page, duel, "chart")
    click(page, "Race it")
    expect(page.locator(".dr-badge")).to_have_text(badge)
    expect_idea(page, duel, "racing")
    assert page.locator(".dr-pane .dr-name").all_text_contents() == list(duel.lanes)
    expect(page.get_by_role("radio", name=duel.title)).to_be_checked()


def is_verdict_clear_of_the_bar(page):
    verdict, bar = (page.locator(part).bounding_box() for part in (".dr-verdict", "#dr-tour-moves"))
    return verdict["y"] >= 0 and verdict["y"] + verdict["height"] <= bar["y"]


def go_to(page, step):
    page.locator("#dr-tour-steps").get_by_text(step).click()


@pytest.mark.slow
def test_the_tour_keeps_its_idea_on_a_phone_and_sums_up_what_was_last_played(pages, server):
    page, watcher = pages(390, 720), pages(*PHONE)
    watcher.goto(f"{server.url}watch")
    open_app(page, presenting(server))
    cache, quantization, paper, ours, fused = tour.LESSONS
    click(page, "Take the tour")
    expect_idea(page, cache, "chart")
    page.dblclick("#dr-tour-next")
    expect_idea(page, quantization, "chart")
    page.reload()
    race_step(page, quantization, "Recording")  # the toy models aren't quantized
    click(page, "Stop")
    expect_idea(page, quantization, "ended")
    live = {}
    for duel in (paper, ours):
        click(page, "Next")
        race_step(page, duel, "Live")
        for each in (page, watcher):
            expect_idea(each, duel, "ended")
            expect(each.locator(".dr-headline")).to_contain_text(duel.subject)
        wait_until(lambda: not out_of_view(page, ".dr-idea", "#dr-tour-next") and is_verdict_clear_of_the_bar(page), 20)
        live[duel] = server.service.room.on_air.job.record

    page.reload()
    expect_idea(page, ours, "ended")
    click(page, "Back")
    race_step(page, paper, "Live")
    click(page, "Stop")
    expect(page.locator(".dr-headline")).to_contain_text("Stopped")
    click(page, "Next")
    expect_idea(page, ours, "chart")
    click(page, "Back")
    page.get_by_label("Recorded").check()
    race_step(page, paper, "Recording")
    page.reload()
    expect_idea(page, paper, "ended")
    go_to(page, "Sum up")
    for each in (page, watcher):
        expect(each.locator(".dr-idea")).to_contain_text("different runs")
        wait_until(lambda each=each: len(bars(each)) == 5)
        assert bars(each) == [
            *(rates(tour.recording(duel)) for duel in (cache, quantization, paper)),
            rates(live[ours]),
            rates(tour.recording(fused)),
        ]
    expect(page.locator(".dr-finale")).to_contain_text("Raced here with toy-target (CPU: toy, 1 thread): step 4")
    expect(page.locator("#dr-tour-next")).to_be_disabled()
    click(page, "Leave the tour")
    expect(page.locator("#dr-run")).to_be_visible()
    expect(page.locator(".dr-idea")).to_be_hidden()
    assert open_app(page, server.url).evaluate("draftraceTour.resume().tour") is None
    expect(page.locator("#dr-run")).to_be_visible()


@pytest.mark.slow
def test_on_a_fused_target_a_step_that_would_change_the_kernels_too_plays_its_recording(pages):
    with toy_server(pairs={"fused": fused_pair}) as server:
        for url in (server.url, presenting(server)):
            page = open_app(pages(), url)
            click(page, "Take the tour")
            for lesson in tour.LESSONS[2:]:
                go_to(page, lesson.title)
                race_step(page, lesson, "Recording")


def test_the_recorded_tour_needs_no_server_and_its_labels_keep_apart(pages, tmp_path):
    page = pages(320, 480, charts=True)
    (tmp_path / "index.html").write_text(tour_html(), encoding="utf-8")
    page.context.set_offline(True)
    page.goto((tmp_path / "index.html").as_uri())
    for duel in tour.LESSONS:
        expect_idea(page, duel, "racing")
        page.locator("#dr-moves").get_by_text("Next").click()
    expect(page.locator(".dr-finale .annotation-text")).to_have_count(5)
    assert bars(page) == [rates(tour.recording(duel)) for duel in tour.LESSONS]
    assert not overlapping(page.locator(".dr-finale :is(.annotation-text, .xtick text, .xtitle, figcaption)"))


@pytest.mark.slow
def test_how_it_works_follows_the_last_race_and_plays_one_that_loses(pages, server, capfd):
    page = open_app(pages(*PHONE), presenting(server, max_new_tokens=150, k=3))
    chart = page.locator("#dr-expected")
    page.get_by_role("tab", name="How it works").click()
    for words in ("arXiv:2211.17192", "arXiv:2302.01318", "arXiv:2311.04951"):
        expect(page.locator(".dr-how").first).to_contain_text(words)
    expect(page.locator("#dr-acceptance")).to_contain_text("Residual")
    expect(page.locator("#dr-measured")).to_contain_text("Timed for the recordings")  # the toys are never timed
    expect(page.locator("#dr-passes")).to_contain_text("Measured")
    for typed, shown in (("17", 16), ("", 1), ("4", 4)):
        page.get_by_label("number input for K", exact=True).fill(typed)
        expect(chart).to_contain_text(f"Expected at K = {shown}:")
    expect(chart).to_contain_text("1.69×")  # 3.05 tokens, for 4 × 0.1 + 1.4 passes
    page.get_by_label("number input for Batch size").fill("32")
    expect(chart).to_contain_text("0.67×")  # the check is now 16.9 passes, against plain decoding's 4.1
    assert "Your last race" not in chart.text_content() and page.locator(".toast-body").count() == 0
    page.reload()
    page.get_by_role("tab", name="How it works").click()
    expect(page.get_by_label("number input for Batch size")).to_have_value("32")
    assert "Traceback" not in capfd.readouterr().err

    page.click("#dr-loss")
    expect_idea(page, tour.LOSS, "racing")
    run(page, "x")
    page.get_by_role("tab", name="How it works").click()
    finish(page, "x")
    record = server.service.room.on_air.job.record
    expect(chart).to_contain_text(f"Your last race: {record.decode_speedup:.2f}×")
    labels = chart.locator(".legendtext, .modebar:visible")
    assert labels.count() == 2 and not overlapping(labels)
    page.get_by_label("number input for K", exact=True).fill("9")
    expect(chart).to_contain_text("Expected at K = 9:")
    for name in ("Race", "How it works"):
        page.get_by_role("tab", name=name, exact=True).click()
    page.wait_for_timeout(500)  # for the tab's answer, which must change nothing
    expect(chart).to_contain_text("Expected at K = 9:")
