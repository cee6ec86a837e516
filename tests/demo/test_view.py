import csv
import io
import json

import pytest

from core import Record, race
from core.experiments.study import Chart, Result
from demo import assets
from demo.view import narration
from demo.view.events import lane_table
from demo.view.results import csv_text
from demo.view.verdict import verdict
from tests.toy import made_up_record, wordy_pair


@pytest.mark.parametrize(
    ("seconds", "outcome", "headline"),
    [
        (2, "won", "Speculative wins: 2.00× as fast"),
        (4.05, "tied", "A tie: 0.99×"),
        (8, "lost", "Speculative loses: 0.50× as fast"),
    ],
)
def test_a_loss_is_called_a_loss_with_what_to_change(seconds, outcome, headline):
    record = made_up_record(4, seconds)
    result = verdict(record.model_copy(update={"settings": record.settings.but(k=3)}))
    assert (result.outcome, result.headline) == (outcome, headline)
    assert "right 67% of the time" in result.explanation
    assert ("Set K to auto" in result.explanation) == (outcome != "won")


@pytest.mark.parametrize(
    ("settings", "bit_identical", "reason"),
    [
        ({"temperature": 1, "rule": "rejection"}, True, "That is correct"),
        ({"exact": False}, True, "Exact mode is off"),
        ({}, False, "On this device"),
        ({}, True, "should not happen"),
    ],
)
def test_a_difference_is_placed_and_explained(settings, bit_identical, reason):
    saved = json.loads(made_up_record().to_json())
    saved["settings"] |= settings
    saved["setup"]["bit_identical"] = bit_identical
    saved["autoregressive"]["steps"][4]["tokens"][0] |= {"id": 9, "text": "\n"}
    sameness = verdict(Record.from_json(json.dumps(saved))).sameness
    assert sameness.startswith("Texts differ from token 5: “\\n” against “word ”.") and reason in sameness


def test_the_table_measures_against_the_budget():
    table = {name: cells for name, *cells in lane_table(made_up_record(6.2, 2.2))}
    assert table["Mean time per token"] == ["200 ms (over 100 ms)", "67 ms (within 100 ms)"]
    assert table["Longest gap"] == ["200 ms (over 100 ms)"] * 2
    assert table["KV cache memory"] == ["35 kB", "71 kB"]


def test_rejection_sampling_is_told_with_its_odds():
    record = race(wordy_pair(), "x", temperature=1, rule="rejection", k=3, drafter="model")
    step = next(step for step in record.speculative.steps if step.kept == 0 and len(step.guesses) == 3)
    odds = step.guesses[0].target.probability / step.guesses[0].draft.probability
    assert f"p/q = {odds:.0%}. That failed" in narration.about_guess(step, 0, record.settings)
    assert "unjudged" in narration.about_guess(step, 1, record.settings)
    assert "max(0, p − q)" in narration.about_token(step, 0, record.settings)


def test_exported_cells_never_become_formulas():
    row = {"a": "=1+1", "b": " @x", "c": "-cmd", "d": -2.5, "e": "plain, text", "f": None}
    text = csv_text(Result("x", [row], "", Chart("bars", "", "", {}), []))
    assert list(csv.reader(io.StringIO(text)))[1] == ["'=1+1", "' @x", "'-cmd", "-2.5", "plain, text", ""]


def test_the_sample_is_a_whole_race_of_the_default_pair():
    record = Record.from_json(assets.read("sample-race.json"))
    assert (record.identical, record.stopped) == (True, False)
    assert record.setup.target.name == "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def test_a_plain_lane_that_exact_mode_slows_is_owned_up_to():
    record = made_up_record()
    slowed = record.model_copy(update={"setup": record.setup.model_copy(update={"exact_overhead": 0.2})})
    assert "slows the plain lane by 20%" in verdict(slowed).explanation
    assert "slows" not in verdict(record).explanation
