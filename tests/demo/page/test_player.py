"""The player alone, as an exported file has it: the clock, the time axis, the tree and the inspector."""

from dataclasses import replace

import pytest
from playwright.sync_api import expect

from core import Record, race
from core.backends.base import MAX_WIDTH
from core.models.costs import Costs
from demo import assets
from demo.view.standalone import export_html
from tests.browser import ended, texts
from tests.demo.page.helpers import HOSTILE, PHONE, changed, is_unharmed, open_panels, out_of_view, points
from tests.serving import wait_until
from tests.toy import ToyModel, long_memory, made_up_record, reciting, toy_pair, wordy_pair


def play(page, folder, *records):
    """Without Plotly's megabytes: the recorded tour's test draws with them."""
    whole = export_html(list(records))
    (folder / "race.html").write_text(whole.replace(assets.plotly_script(), ""), encoding="utf-8")
    page.goto((folder / "race.html").as_uri())


def forked_record():
    """In the first round, the second choice is the one that is kept."""

    def fork(saved):
        guesses = saved["speculative"]["steps"][1]["guesses"]
        guesses += [{"id": 9, "text": "first", "source": "model", "parent": -1}]
        guesses += [{"id": 10, "text": "deeper", "source": "lookup", "parent": 3}]
        for guess, chance in zip(guesses, (0.3, 0.9, 0.5, 0.6, 0.8), strict=True):
            guess["chance"] = chance

    return changed(made_up_record(0.6, 0.4), fork)


def chips(page):
    """Each visible guess of the stepper's tree: its words, its fate, its column and its row."""
    script = """all => all.map(chip => {
        const {dataset, style} = chip.parentNode;
        return [chip.textContent, dataset.fate, Number(style.gridColumnStart), Number(style.gridRowStart)];
    })"""
    return sorted(map(tuple, page.locator(".dr-stepper .dr-chip:visible").evaluate_all(script)))


def test_lanes_finish_in_the_ratio_of_their_clocks_on_one_time_axis(page, tmp_path):
    page.clock.install()
    play(page, tmp_path, made_up_record(plain_seconds=3, speculative_seconds=1))
    page.clock.run_for(4000)
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)
    open_panels(page, "playback", "timeline", "statistics")
    page.select_option(".dr-rate", "0.5")
    page.click(".dr-replay")
    finished = {}
    for fifths in range(1, 33):
        page.clock.run_for(200)
        for lane in page.locator(".dr-pane[data-phase=ended]").evaluate_all("all => all.map(p => p.dataset.lane)"):
            finished.setdefault(lane, fifths / 5)
    assert finished == pytest.approx({"speculative": 2, "autoregressive": 6}, abs=0.25)
    expect(page.locator(".dr-headline")).to_contain_text("Speculative decoding wins: 3.00×")

    axis = page.locator(".dr-track").first.bounding_box()
    for lane, passes, bricks, share in (("autoregressive", 30, 1, 1), ("speculative", 10, 3, 1 / 3)):
        drawn = page.locator(f".dr-track[data-lane={lane}] [data-round]")
        assert (drawn.count(), drawn.last.locator("i").count()) == (passes, bricks)
        last = drawn.last.bounding_box()
        assert (last["x"] + last["width"] - axis["x"]) / axis["width"] == pytest.approx(share, abs=0.01)
    expect(page.locator(".dr-lanes")).to_contain_text("CPU-seconds per token")
    page.clock.resume()
    wait_until(lambda: points(page, "time") == [4, 4] and points(page, "positions"))


def test_the_verdict_agrees_with_the_panes_and_a_token_leads_to_its_round(page, tmp_path):
    play(page, tmp_path, changed(made_up_record(1.35, 0.81), lambda saved: saved["setup"].update(exact_overhead=0.3)))
    ended(page)
    assert page.locator(".dr-pane dl div:first-child dd").all_text_contents() == ["1.4", "0.81"]
    expect(page.locator(".dr-headline")).to_contain_text("wins: 1.67×")
    expect(page.locator(".dr-caveat:visible")).to_contain_text("slows plain decoding by about 30%")
    open_panels(page, "tree")
    page.locator("[data-lane=speculative] .dr-token").nth(1 + 3 * 6).click()
    expect(page.locator(".dr-round-name")).to_contain_text("Round 7")


def test_a_token_from_the_grammar_has_its_own_colour_and_explanation(page, tmp_path):
    schema = {"type": "object", "properties": {"name": {"enum": ["ann", "tom"]}}, "required": ["name"]}
    record = race(wordy_pair(), "x", schema=schema | {"additionalProperties": False}, max_new_tokens=40)
    assert Record.from_json(record.to_json()).settings.schema["required"] == ["name"] and record.identical
    play(page, tmp_path, record)
    ended(page)
    expect(page.locator("[data-lane=speculative] .dr-legend")).to_contain_text("grammar")
    page.locator(".dr-token[data-origin=grammar]").first.hover()
    expect(page.locator(".dr-why")).to_contain_text("The grammar")
    names = ["grammar", "model", "lookup", "prediction", "correction", "bonus", "other"]
    colours = "(token, names) => names.map(name => getComputedStyle(token).getPropertyValue(`--dr-${name}`))"
    for dark in (False, True):
        page.evaluate("dark => document.body.classList.toggle('dark', dark)", dark)
        used, *palette = page.locator(".dr-token[data-origin=grammar]").first.evaluate(colours, ["origin", *names])
        assert used == palette[0] and len(set(palette)) == len(names)


def buttons(page):
    return page.locator(".dr-player :is(button, select):visible").evaluate_all(
        "all => all.map(each => each.ariaLabel ?? each.textContent)"
    )


def test_the_first_screen_is_calm_and_what_is_opened_stays_open(page, tmp_path):
    page.clock.install()
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)
    play(page, tmp_path, made_up_record(0.8, 0.4), made_up_record(0.8, 0.4, prompt="Again"))
    assert buttons(page) == ["Time axis", "Tree of guesses", "Playback"]
    page.clock.run_for(1000)
    assert buttons(page) == ["Why?", "Time axis", "Tree of guesses", "Statistics", "Playback"]
    sentence = "Speculative decoding wins: 2.00× as fast as plain decoding, with the same text."
    assert page.inner_text(".dr-verdict").split("\n\n") == [sentence, "Why?"]
    assert page.locator("[data-panel]:visible").count() == 0

    open_panels(page, "reasons", "playback", "timeline", "statistics", "statistics")
    assert buttons(page)[-2:] == ["Replay", "Playing speed"]
    for leave in (page.locator("#dr-races button").last.click, page.reload):
        leave()
        assert "Pause" in buttons(page)
        page.clock.run_for(1000)
        shown = page.locator("[data-panel]:visible").evaluate_all("all => all.map(each => each.dataset.panel)")
        assert shown == ["reasons", "playback", "timeline"]


def test_a_colour_says_who_wrote_a_token_and_the_legend_names_only_those_who_did(page, tmp_path):
    colours = "all => [...new Set(all.map(each => getComputedStyle(each).backgroundColor))]"
    alone = race(wordy_pair(), "x", drafter="none", max_new_tokens=8)
    play(page, tmp_path, alone, made_up_record(0.6, 0.4))
    ended(page)
    assert page.locator(".dr-legend").all_text_contents() == ["", ""]
    (grey,) = page.locator(".dr-pass i").evaluate_all(colours)
    page.locator("#dr-races button").last.click()
    ended(page)
    assert page.locator(".dr-legend span").all_text_contents() == ["draft model", "correction"]
    (blue,) = page.locator("[data-brick=model]:empty:not(div)").evaluate_all(colours)
    assert blue != grey


def test_the_system_message_is_shown_with_the_turns_as_text(page, tmp_path):
    turns = [{"role": role, "content": role} for role in ("user", "assistant", "user")]
    records = [race(long_memory(), prompt, system=HOSTILE, max_new_tokens=2) for prompt in ("x", turns)]
    play(page, tmp_path, *records)
    for button, said in zip(page.locator("#dr-races button").all(), ([], ["user", "assistant"]), strict=True):
        button.click()
        assert page.inner_text(".dr-earlier summary").strip().startswith(f"System message: {HOSTILE[:60]}")
        assert page.locator(".dr-earlier dd").all_text_contents() == [HOSTILE, *said] and is_unharmed(page)


def test_a_prediction_s_kept_spans_show_in_code_and_its_long_chains_stay_legible(page, tmp_path):
    lines = [f"    {name} = {' + '.join(name * 2 + str(n) for n in range(14))}\n" for name in "abc"]
    predicted = "def f():\n" + "".join(lines)
    answer = predicted.replace("bb7", "bb#")
    costs = Costs(by_width=tuple(1 + extra / 100 for extra in range(MAX_WIDTH)))
    pair = replace(toy_pair(ToyModel(reciting(answer.encode(), 1)), None), costs=costs)
    record = race(pair, "x", prediction=predicted, drafter="prediction", max_new_tokens=300)
    lane = record.speculative
    play(page, tmp_path, record)
    ended(page)
    assert texts(page) == [answer] * 2
    spans = page.locator(".dr-text [data-origin=prediction]")
    assert spans.count() == lane.accepted > 200
    assert page.locator(".dr-text [data-origin=correction]").all_text_contents() == ["#"]
    legend = page.locator(".dr-legend [data-origin=prediction]")
    expect(legend).to_have_text(f"prediction: {lane.accepted} kept, {lane.drafted - lane.accepted} rejected")
    spans.nth(20).hover()
    expect(page.locator(".dr-inspector")).to_contain_text("The prediction had")
    line = page.locator(".dr-text > div").nth(1).locator("span")
    lefts = line.evaluate_all("all => all.map(each => each.offsetLeft)")
    assert lefts[-1] < max(lefts) and min(lefts[5:]) > lefts[4]  # it wraps, and not into its indentation

    open_panels(page, "timeline", "tree")
    rounds = [step for step in lane.steps if step.kind == "round"]
    widest = max(rounds, key=lambda step: len(step.guesses))
    page.locator(f".dr-track[data-lane=speculative] [data-round='{rounds.index(widest)}']").dispatch_event("click")
    notes = page.locator(".dr-node:not([data-fate=own]) small").all_text_contents()
    assert len(notes) < 12 and sum(int(note.split()[0]) if "guesses" in note else 1 for note in notes) == 63
    assert page.locator(".dr-tree").evaluate("tree => tree.scrollWidth <= tree.clientWidth")
    track = page.locator(".dr-track[data-lane=speculative]")
    tops = track.locator("i").evaluate_all("all => all.map(each => each.getBoundingClientRect().top)")
    assert min(tops) == pytest.approx(track.bounding_box()["y"], abs=2)


def test_on_a_phone_the_verdict_comes_into_view_and_nothing_is_too_small(pages, tmp_path):
    page = pages(320, 400, has_touch=True, is_mobile=True, charts=True)
    (tmp_path / "race.html").write_text(export_html([forked_record()] * 2), encoding="utf-8")
    page.goto((tmp_path / "race.html").as_uri())
    ended(page)
    assert page.evaluate("scrollY") > 0 and not out_of_view(page, ".dr-verdict")
    open_panels(page, "reasons", "timeline", "tree", "statistics", "playback")
    page.wait_for_selector("[data-chart=time] .legendtext")
    too_small = """all => all.filter(each => each.checkVisibility() && (
        [...each.childNodes].some(node => node.nodeValue?.trim()) && parseFloat(getComputedStyle(each).fontSize) < 12 ||
        each.matches("button, select, summary") && each.offsetHeight < 40
    )).map(each => each.outerHTML.slice(0, 100))"""
    assert page.locator("header *, main *").evaluate_all(too_small) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_the_stepper_walks_a_tree_by_mouse_and_keyboard(page, tmp_path):
    play(page, tmp_path, forked_record())
    ended(page)
    open_panels(page, "tree")
    expect(page.locator(".dr-round-name")).to_have_text("Round 1 · kept 2 of 5 guesses")
    page.keyboard.press("ArrowDown")
    expect(page.locator(".dr-inspector")).to_contain_text("“first”")
    page.keyboard.press("Escape")
    open_panels(page, "tree", "timeline")
    page.locator(".dr-track[data-lane=speculative] [data-round='0']").click()
    dropped = [("deeper80%", "dropped", 3, 1), ("first60%", "dropped", 2, 1), ("wrong50%", "dropped", 4, 2)]
    kept, own = [("word30%", "kept", 2, 2), ("word90%", "kept", 3, 2)], [("wordtarget's", "own", 4, 3)]
    seen = []
    for advance in [lambda: page.click(".dr-next"), lambda: page.keyboard.press("ArrowRight")] * 2:
        names = [".dr-stages [aria-current]", "output[data-cache=target]", "output[data-cache=draft]"]
        seen.append((*(page.text_content(name) for name in names), chips(page)))
        advance()
    assert seen == [
        ("Propose", "5 tokens", "8 tokens", sorted(dropped + kept)),
        ("Verify", "11 tokens", "8 tokens", sorted(dropped + kept)),
        ("Keep", "11 tokens", "8 tokens", sorted(dropped + kept + own)),
        ("Roll back", "8 tokens", "8 tokens", sorted(kept + own)),
    ]
    expect(page.locator(".dr-round-name")).to_have_text("Round 2")
    assert {row for *_, row in chips(page)} == {1}  # a chain


def test_the_stepper_follows_a_swipe_and_tells_the_truth_about_the_stateful_path(pages, tmp_path):
    page = pages(*PHONE, has_touch=True)
    stateful = changed(made_up_record(0.6, 0.4), lambda saved: saved["setup"]["target"].update(kernels="stateful"))
    play(page, tmp_path, stateful)
    ended(page)
    page.tap("[data-opens=tree]")
    page.get_by_role("button", name="Propose").tap()
    page.locator(".dr-told").scroll_into_view_if_needed()
    y, screen = page.locator(".dr-told").bounding_box()["y"] + 10, page.context.new_cdp_session(page)
    for stage in ("Verify", "Keep", "Roll back"):
        for kind, xs in (("touchStart", [300]), ("touchMove", [200]), ("touchMove", [100]), ("touchEnd", [])):
            screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y} for x in xs]})
        expect(page.locator(".dr-stages [aria-current]")).to_have_text(stage)
    expect(page.locator(".dr-told")).to_contain_text("stateful path")
    expect(page.locator(".dr-told")).not_to_contain_text("Nothing is copied")


def test_the_inspector_answers_to_mouse_and_keyboard(page, tmp_path):
    record = race(wordy_pair(), "x", k=3, drafter="model", max_new_tokens=30)
    play(page, tmp_path, record)
    ended(page)
    number, step = next((n, s) for n, s in enumerate(record.speculative.steps) if s.kept < len(s.guesses))
    rejected, card = page.locator(".dr-rejected").first, page.locator(".dr-inspector")
    expect(rejected).to_be_hidden()
    open_panels(page, "tree")
    page.check(".dr-show-rejected")
    rejected.hover()
    guess = step.guesses[step.kept]
    for fact in (f"Draft: {guess.draft.probability:.1%}", "so it was rejected", "Target: "):
        expect(card).to_contain_text(fact)
    expect(card).to_contain_text(f"round {sum(s.kind == 'round' for s in record.speculative.steps[: number + 1])}")
    assert card.locator("li").count() == 6
    page.mouse.move(0, 0)
    page.locator(".dr-text").last.focus()
    page.keyboard.press("ArrowRight")
    expect(card).to_contain_text("first token")
    page.keyboard.press("ArrowRight")
    expect(card).to_contain_text("round 1")
    page.keyboard.press("Escape")
    expect(card).to_be_hidden()


def test_two_races_on_one_prompt_are_told_apart(page, tmp_path):
    play(page, tmp_path, *(race(wordy_pair(), "The same", max_new_tokens=5, k=k) for k in (2, 3)))
    buttons = page.locator("#dr-races button")
    assert buttons.all_text_contents() == ["1. The same", "2. The same"]
    expect(page.locator("#dr-note")).to_contain_text("K 2")
    buttons.last.click()
    expect(page.locator("#dr-note")).to_contain_text("K 3")
