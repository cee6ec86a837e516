import json
from pathlib import Path

import pytest
from pytest import approx

from core import Record, UserError, race
from core.racing import metrics
from tests.toy import made_up_record, wordy_pair


def test_figures_follow_their_definitions():
    record = made_up_record(plain_seconds=3.2, speculative_seconds=1.2)
    lanes = [record.speculative]
    assert record.speedup == approx(3.2 / 1.2)
    assert record.decode_speedup == approx(3)
    assert metrics.decode_rate(lanes) == approx(30)
    assert metrics.acceptance_rate(lanes) == metrics.alpha(lanes) == approx(2 / 3)
    assert metrics.tokens_per_pass(lanes) == approx(31 / 11)
    assert metrics.acceptance_by_position(record.speculative) == [(10, 10), (10, 10), (0, 10)]
    assert metrics.draft_cost([record.autoregressive], lanes) == approx(0.25 / 3)
    assert metrics.verify_cost([record.autoregressive], lanes) == approx(0.75)
    assert metrics.cache_bytes(record.speculative, 100, 1) == 36 * 100 + 35
    assert metrics.expected_speedup(0.5, 0.25, 2) == approx(1.75 / 1.5)
    assert metrics.expected_speedup(1, 0, 4) == 5


def padded(record, overhead):
    return record.model_copy(update={"setup": record.setup.model_copy(update={"exact_overhead": overhead})})


def test_figures_are_of_the_measured_times_whatever_exact_mode_cost():
    record = Record.from_json(padded(made_up_record(13.5, 8.1), 0.3).to_json())
    assert (record.speedup, record.decode_speedup) == approx((13.5 / 8.1, 13.3 / 7.9))


def test_alpha_ignores_guesses_after_the_first_wrong_one():
    lane = made_up_record(rounds=1).speculative
    step = lane.steps[1].model_copy(update={"kept": 1})
    lanes = [lane.model_copy(update={"steps": [step]})]
    assert (metrics.alpha(lanes), metrics.acceptance_rate(lanes)) == (1 / 2, 1 / 3)


def test_prompts_are_combined_by_dividing_sums():
    races = [(r.autoregressive, r.speculative) for r in (made_up_record(10, 1), made_up_record(2, 5))]
    assert metrics.speedup(races) == approx(2)


def test_undefined_figures_are_null():
    saved = json.loads(race(wordy_pair(), "x", max_new_tokens=1).to_json())
    assert (saved["decode_speedup"], saved["identical"], saved["speculative"]["drafted"]) == (None, True, 0)
    assert made_up_record().until(0).speedup is None


def test_a_stopped_race_is_compared_on_what_both_lanes_reached():
    record = made_up_record(3.2, 1.2).until(0.85)
    assert [len(lane.token_ids) for lane in (record.autoregressive, record.speculative)] == [7, 19]
    assert (record.stopped, record.identical, record.speedup) == (True, True, approx(0.8 / 0.4))


def test_a_record_survives_json_and_its_figures_cannot_be_forged():
    record = race(wordy_pair(), "é <b>", temperature=1)
    forged = json.loads(record.to_json()) | {"speedup": 99}
    assert Record.from_json(json.dumps(forged)) == record
    assert Record.from_json(record.to_json().encode("utf-16")).speedup == record.speedup


def holds_all_of(new, old):
    if isinstance(old, dict):
        return all(holds_all_of(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(holds_all_of, new, old)) if isinstance(old, list) else new == old


def test_a_stored_record_of_format_1_opens_whole():
    content = (Path(__file__).parent / "record-format-1.json").read_bytes()
    record = Record.from_json(content)
    assert holds_all_of(json.loads(record.to_json()), json.loads(content))
    assert (record.autoregressive.contender, record.speculative.contender) == ("plain", "speculative")
    assert [(message.role, message.content) for message in record.messages] == [("user", record.prompt)]
    assert all(step.depths == [*range(1, len(step.guesses) + 1)] for step in record.speculative.steps)


def damaged(change):
    saved = json.loads(made_up_record().to_json())
    change(saved)
    return json.dumps(saved)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\x89PNG\xff", "not JSON"),
        ("[" * 100_000, "not JSON"),
        (made_up_record().to_json()[:500], "cut short"),
        ("[1]", "no format number"),
        (damaged(lambda saved: saved.update(format=3)), "has format 3.*Update"),
        (damaged(lambda saved: saved.pop("speculative")), "damaged at speculative"),
        (damaged(lambda saved: saved["speculative"]["steps"][1].update(kept=9)), "disagree"),
        (damaged(lambda saved: saved["speculative"]["steps"][2].update(clock=0)), "runs backwards"),
        (damaged(lambda saved: saved["speculative"]["steps"][2].update(clock=float("nan"))), "damaged"),
        (damaged(lambda saved: saved.update(prompt="\ud800")), "damaged"),
        (damaged(lambda saved: saved["speculative"]["steps"][2]["tokens"][0].update(text="x")), "different texts"),
        (damaged(lambda saved: saved["speculative"].update(text="x")), "different texts"),
        (damaged(lambda saved: saved["speculative"]["steps"][0].update(clock=5e-324)), "so short a time"),
        (damaged(lambda saved: saved["speculative"]["steps"][1].update(target_seconds=5e-324)), "so short a time"),
        (damaged(lambda saved: saved["speculative"]["steps"][1].update(clock=0.2 + 1e-12)), "stands still"),
        (damaged(lambda saved: saved["speculative"]["steps"][1]["guesses"][2].update(parent=2)), "no tree"),
        (damaged(lambda saved: saved["speculative"]["steps"][1]["guesses"][1].update(parent=-1)), "no tree"),
        (damaged(lambda saved: saved["speculative"].update(contender="<b>")), "must be one of plain"),
        (damaged(lambda saved: saved["speculative"]["steps"].extend([{"kind": "prefill"}] * 999)), "more steps"),
        (damaged(lambda saved: saved["settings"].update(max_new_tokens=5)), "more steps"),
    ],
    ids=range(20),
)
def test_a_bad_file_gets_a_clear_message(content, message):
    with pytest.raises(UserError, match=message):
        Record.from_json(content)
