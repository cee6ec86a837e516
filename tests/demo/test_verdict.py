import json
from dataclasses import replace
from itertools import product

import pytest

from core import Record, race
from core.models.costs import Costs
from core.racing.contenders import CONTENDERS
from demo.view.events import start_event
from demo.view.verdict import verdict
from tests.fused_toy import fused_pair, with_fused_variant
from tests.toy import SETUP, made_up_record, wordy_pair


def edited(record, settings=(), setup=(), baseline=(), challenger=()):
    saved = json.loads(record.to_json())
    changes = {"settings": settings, "setup": setup, "autoregressive": baseline, "speculative": challenger}
    return Record.from_json(json.dumps(saved | {name: saved[name] | dict(new) for name, new in changes.items()}))


def without_guesses(seconds, contender="speculative", **lane):
    """The challenger steps as a plain lane does, and ends after `seconds` to the baseline's 4."""
    steps = made_up_record(seconds).autoregressive.model_dump()["steps"]
    return edited(made_up_record(), challenger={"contender": contender, "steps": steps, **lane})


@pytest.mark.parametrize(
    ("seconds", "outcome", "headline"),
    [
        (2, "won", "Speculative decoding wins: 2.00× as fast as plain decoding"),
        (4.05, "tied", "A tie: speculative decoding ran 0.99× as fast as plain decoding"),
        (8, "lost", "Speculative decoding loses: 0.50× as fast as plain decoding"),
    ],
)
def test_a_loss_is_called_a_loss_with_what_to_change(seconds, outcome, headline):
    result = verdict(edited(made_up_record(4, seconds), {"k": 3}))
    assert (result.outcome, result.headline) == (outcome, headline)
    assert "20 of 30 from the draft model" in result.explanation and "(alpha 67%)" in result.explanation
    assert ("Set K to auto" in result.explanation) == (outcome != "won")


def test_there_is_no_winner_without_a_kept_guess_but_a_loss_stands():
    result = verdict(without_guesses(4 / 1.12))
    assert (result.outcome, result.headline) == (
        "tied",
        "No winner, as the difference is noise: speculative decoding ran 1.12× as fast as plain decoding",
    )
    assert "No accepted guess" in result.explanation and "Nothing was drafted" in result.explanation
    assert verdict(without_guesses(5)).outcome == "lost"


def test_guesses_kept_after_the_compared_tokens_win_nothing():
    record = made_up_record()
    first = record.autoregressive.steps[0].model_dump() | {"clock": 0.3}
    stopped = edited(record, baseline={"steps": [first], "finish_reason": "stopped", "text": "word "})
    assert (stopped.speedup, verdict(stopped).outcome) == (pytest.approx(1.5), "tied")


@pytest.mark.parametrize(("exact", "cost", "said"), [(True, 0.02, False), (True, 0.3, True), (False, 0.3, False)])
def test_what_exact_mode_costs_the_plain_lane_is_said_beside_the_measured_ratio(exact, cost, said):
    result = verdict(edited(made_up_record(5.5, 4.3), {"exact": exact}, {"exact_overhead": cost}))
    assert result.headline.startswith("Speculative decoding wins: 1.28×")
    assert "slows plain decoding by about 30%" in result.caveat if said else not result.caveat


def test_lanes_of_different_lengths_say_which_times_are_compared():
    result = verdict(made_up_record(3.2, 1.2).until(0.85))
    assert "2.00×" in result.headline
    assert result.caveat == "That is for the 7 tokens that both lanes reached: 0.80 s against 0.40 s."


@pytest.mark.parametrize(
    ("baseline", "stalled"), [("plain", 9), ("plain", 0), ("paper", 5)], ids=["plain", "reading", "drafting"]
)
def test_a_stall_in_the_baseline_wins_nothing(baseline, stalled):
    record = made_up_record(4, 4)
    steps = (record.autoregressive if baseline == "plain" else record.speculative).model_dump()["steps"]
    steps[stalled]["target_seconds"] += 1
    for step in steps[stalled:]:
        step["clock"] += 1
    result = verdict(edited(record, baseline={"contender": baseline, "steps": steps}))
    assert (
        result.headline.startswith("No winner, as the timings were too noisy: speculative decoding ran 1.25×")
        and "within noise" in result.explanation
    )


def test_a_single_round_says_nothing_of_the_noise_and_wins_nothing():
    result = verdict(made_up_record(4, 2, rounds=1))
    assert result.outcome == "tied" and "too few passes" in result.explanation
    assert result.headline.startswith("No winner, as the race was too short to judge: speculative decoding ran 2.00×")


def test_a_race_stopped_before_the_first_token_claims_nothing():
    result = verdict(made_up_record().until(0.1))
    assert (result.outcome, result.identical) == ("none", None)
    assert not {"×", "identical"} & {*result.headline, *result.sameness.split(), *result.explanation}


def test_a_draft_that_slept_is_not_blamed_on_the_text():
    pair = replace(wordy_pair(), costs=Costs(draft=0.9))
    asleep = race(pair, "x", max_new_tokens=40).speculative.draft_asleep
    explanation = verdict(without_guesses(4, draft_asleep=asleep)).explanation
    assert "The draft model never guessed. One pass of the draft model costs 0.90" in explanation
    assert "Set K to 4" in explanation and "hard to guess" not in explanation


def test_it_says_who_guessed():
    explanation = verdict(race(wordy_pair(), "a to sea, " * 9, challenger="lookup", k=2)).explanation
    assert "from lookup" in explanation and "draft model never" not in explanation


@pytest.mark.parametrize(("temperature", "words"), [(0, "nothing is sampled"), (0.8, "ran at temperature 0.8")])
def test_the_paper_s_method_says_whether_it_sampled(temperature, words):
    record = race(wordy_pair(), "x", challenger="paper", temperature=temperature, max_new_tokens=12)
    assert words in verdict(record).explanation
    assert verdict(record).sameness.endswith("as expected.") == (temperature == 0)


@pytest.mark.parametrize("name", ["paper", "speculative"])
def test_a_contender_that_races_itself_is_promised_the_same_text(name):
    record = race(wordy_pair(), "x", baseline=name, challenger=name, temperature=1, rule="rejection", max_new_tokens=60)
    assert verdict(record).sameness == "Text identical, 60 of 60 tokens, as expected."


@pytest.mark.parametrize("drafter", ["auto", "none"])
def test_the_fused_contender_says_what_it_changed(drafter):
    pair = with_fused_variant(wordy_pair())
    record = race(pair, "x", baseline="speculative", challenger="fused", drafter=drafter, max_new_tokens=20)
    assert (record.speculative.contender, record.speculative.target.kernels) == ("fused", "fused")
    assert "ran the target on the fused pass" in verdict(record).explanation
    assert "need not be. The fused pass rounds" in verdict(record).sameness


def test_on_a_target_that_is_fused_already_the_fused_contender_wins_nothing():
    record = race(fused_pair(seconds=0), "x", baseline="speculative", challenger="fused", max_new_tokens=20)
    assert verdict(record).outcome == "tied" and verdict(record).sameness.endswith("as expected.")


def test_alpha_is_told_as_a_share_of_positions_and_not_of_guesses():
    steps = made_up_record().speculative.model_dump()["steps"]
    for step in steps[1:]:
        step["guesses"][2]["parent"] = -1  # the wrong guess is a second choice, so no position is lost
    explanation = verdict(edited(made_up_record(), challenger={"steps": steps})).explanation
    assert "20 of 30 from" in explanation
    assert "20 positions in the text, and at 20 of them some guess was right (alpha 100%)" in explanation


@pytest.mark.parametrize("seconds", [2, 4, 8])
def test_a_stopped_race_has_a_verdict_of_one_sentence(seconds):
    headline = verdict(made_up_record(4, seconds).until(1.9)).headline
    assert headline.startswith("Stopped with") and ". " not in headline


def test_other_weights_or_no_cache_can_lose_to_plain_decoding():
    halves = SETUP.target.model_dump() | {"precision": "fp16", "weights_bytes": 3_400_000_000}
    plain = without_guesses(2, "plain")
    slow = verdict(edited(plain, baseline={"contender": "fp16", "target": halves}))
    assert (
        slow.headline == "Plain decoding wins: 2.00× as fast as the unquantized model"
        and "3.40 GB of FP16" in slow.explanation
    )
    assert "though it need not be. Quantization" in slow.sameness
    uncached = verdict(edited(plain, baseline={"contender": "no-cache"}))
    assert uncached.outcome == "won" and "prompt's 5 tokens" in uncached.explanation
    assert verdict(plain).outcome == "tied"


@pytest.mark.parametrize("duel", list(product([name for name in CONTENDERS if "fp16" not in name], repeat=2)), ids=str)
def test_every_duel_names_both_contenders(duel):
    record = race(with_fused_variant(wordy_pair()), "x", baseline=duel[0], challenger=duel[1], max_new_tokens=10)
    result, labels = verdict(record), [lane["label"].lower() for lane in start_event(record)["lanes"].values()]
    assert len(set(labels)) == 2 and all(label in result.headline.lower() for label in labels)
    assert result.sameness.endswith("as expected.") == (1 not in (duel.count("no-cache"), duel.count("fused")))
    assert result.outcome == "tied" or duel[0] != duel[1]


@pytest.mark.parametrize(
    ("settings", "bit_identical", "reason"),
    [
        ({"temperature": 1, "rule": "rejection"}, True, "Rejection sampling keeps"),
        ({"exact": False}, True, "Exact mode is off"),
        ({}, False, "On this device"),
        ({}, True, "should not happen"),
    ],
)
def test_a_difference_is_placed_and_explained(settings, bit_identical, reason):
    steps = made_up_record().autoregressive.model_dump()["steps"]
    steps[4]["tokens"][0] |= {"id": 9, "text": "\n"}
    result = verdict(edited(made_up_record(), settings, {"bit_identical": bit_identical}, {"steps": steps}))
    assert result.sameness.startswith("Texts differ from token 5: “\\n” against “word ”.")
    assert reason in result.sameness
