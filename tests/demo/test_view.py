import csv
import io

import pytest
from pytest import approx

from core import Record, race
from demo import assets
from demo.view import captions, narration, wording
from demo.view.events import end_event, lane_table
from demo.view.results import csv_text
from tests.core.test_record import padded
from tests.toy import made_up_record, wordy_pair


def test_the_table_measures_against_the_budget():
    table = {name: cells for name, *cells in lane_table(made_up_record(6.2, 2.2))}
    assert table["Mean time per token"] == ["200 ms (over 100 ms)", "67 ms (within 100 ms)"]
    assert table["Longest gap"] == ["200 ms (over 100 ms)"] * 2
    assert table["KV cache memory"] == ["35 kB", "71 kB"]


def test_the_verdict_the_tables_and_the_plots_all_give_the_measured_times():
    shown, true = end_event(padded(made_up_record(13.5, 8.1), 0.3)), end_event(made_up_record(13.5, 8.1))
    assert all(shown[part] == true[part] for part in ("table", "row", "seconds", "mark", "charts"))
    assert shown["seconds"] == approx((13.5, 8.1)) and "1.67×" in shown["row"]
    assert shown["verdict"]["headline"] == "Speculative decoding wins: 1.67× as fast as plain decoding"


def test_a_caption_names_the_weights_that_the_lanes_ran_on():
    record = made_up_record()
    halves = {"contender": "fp16", "target": record.setup.target.model_copy(update={"precision": "fp16"})}
    unquantized = record.autoregressive.model_copy(update=halves)
    mixed = record.model_copy(update={"autoregressive": unquantized})
    assert captions.about(mixed).startswith("toy-target FP16 (OpenVINO) vs FP32 (OpenVINO), drafted by toy-draft")
    assert captions.row(mixed.model_copy(update={"speculative": unquantized}))[-1] == "toy-target FP16 (OpenVINO)"


def test_only_nothing_reads_as_zero():
    assert [wording.number(seconds, 0, "ms", 1000) for seconds in (0.0004, 0.012, 0)] == ["0.4 ms", "12 ms", "0 ms"]


def test_rejection_sampling_is_told_with_its_odds():
    record = race(wordy_pair(), "x", temperature=1, rule="rejection", k=3, drafter="model")
    step = next(step for step in record.speculative.steps if step.kept == 0 and len(step.guesses) == 3)
    odds = step.guesses[0].target.probability / step.guesses[0].draft.probability
    assert f"p/q = {odds:.0%}. That failed" in narration.about_guess(step, 0, record.settings)
    assert "without being verified" in narration.about_guess(step, 1, record.settings)
    assert "max(0, p − q)" in narration.about_token(step, 0, record.settings)


def test_exported_cells_never_become_formulas():
    row = {"a": "=1+1", "b": " @x", "c": "-cmd", "d": -2.5, "e": "plain, text", "f": None}
    text = csv_text([row])
    assert list(csv.reader(io.StringIO(text)))[1] == ["'=1+1", "' @x", "'-cmd", "-2.5", "plain, text", ""]


def test_the_sample_is_a_whole_race_of_the_default_pair():
    record = Record.from_json(assets.read("sample-race.json"))
    assert (record.identical, record.stopped) == (True, False)
    assert record.setup.target.name == "HuggingFaceTB/SmolLM2-1.7B-Instruct"


@pytest.mark.parametrize(
    ("asked", "said"),
    [
        ({"repetition_penalty": 1}, "drafter auto, K auto, greedy, up to 40 tokens"),
        ({"repetition_penalty": 1.1}, "drafter auto, K auto, greedy, up to 40 tokens, repetition-penalty 1.1"),
        ({"shape": "chain", "k": 3}, "drafter auto, K 3, shape chain, greedy, up to 40 tokens"),
        ({"rule": "rejection", "temperature": 1}, "drafter auto, K auto, rejection, T 1, up to 40 tokens, seed 0"),
        ({"challenger": "paper", "k": 2, "shape": "chain"}, "drafter model, K 5, greedy, up to 40 tokens"),
        ({"challenger": "no-cache", "k": 2, "shape": "chain"}, "greedy, up to 40 tokens"),
    ],
)
def test_a_caption_gives_the_settings_as_they_ran(asked, said):
    record = race(wordy_pair(), "x", max_new_tokens=40, **asked)
    assert captions.settings(record) == said
