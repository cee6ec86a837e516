"""Predicted outputs and wide rounds."""

import random
import string
from dataclasses import replace

import pytest

from core import Record, Settings, UserError, generate, race
from core.backends.base import MAX_WIDTH
from core.bench import bench
from core.bench.study import Study
from core.models.costs import Costs
from core.prompts import Prompt
from demo.cli.options import decoding_flags
from tests.toy import ToyModel, long_memory, reciting, toy_pair


def words(seed, length):
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz ", k=length))


A, B, C, NEW = words(1, 100), words(2, 100), words(3, 100), words(4, 12).upper()


def costing(row):
    return Costs(by_width=tuple(1 + row * extra for extra in range(MAX_WIDTH)))


def writing(text, row=0.02):
    return replace(toy_pair(ToyModel(reciting(text.encode(), 1)), None), costs=costing(row))


def usage(pair, prompt="x", **settings):
    return generate(pair, prompt, **{"max_new_tokens": 400} | settings).usage


@pytest.mark.parametrize(
    ("answer", "unused", "most_passes"),
    [
        (A + B + C, 0, 12),
        (NEW + A + B + C, 0, 24),
        (A + NEW + B + C, 0, 25),
        (A + C, 100, 15),
        (A + "#" + B[1:] + C, 1, 14),
        (C + A + B, 0, 24),
    ],
    ids=["same", "preamble", "insertion", "deletion", "substitution", "move"],
)
def test_it_finds_its_place_again(answer, unused, most_passes):
    result = generate(writing(answer), "x", prediction=A + B + C, max_new_tokens=400)
    assert result.text == answer and result.usage.passes <= most_passes
    assert result.usage.rejected_prediction_tokens == pytest.approx(unused, abs=2)
    assert result.usage.accepted_prediction_tokens + result.usage.rejected_prediction_tokens == 300


@pytest.mark.parametrize(("answer", "prediction"), [(A, A[:70] + "#" + A), (A + A, A), (A + B + A, A + A + B + A)])
def test_no_more_is_accepted_than_the_answer_and_the_prediction_have(answer, prediction):
    accepted = usage(writing(answer), prediction=prediction).accepted_prediction_tokens
    assert 0.9 * min(len(answer), len(prediction)) <= accepted <= min(len(answer), len(prediction))


@pytest.mark.parametrize("filler", ["0123 " * 30_000, words(9, 150_000)], ids=["unlike", "of the same tokens"])
def test_a_match_is_found_however_far_into_the_prediction(filler):
    counts = usage(writing(A), prediction=filler + A + filler[:1000])
    assert counts.accepted_prediction_tokens >= 98 and counts.passes < 20


def test_it_keeps_its_place_among_repeats():
    """Lookup takes the latest sequel of a long match, which here is always wrong."""
    text = "".join(f"{A[:30]}{letter}" for letter in "ABCDEFGHIJ")
    predicted, looked_up = (race(writing(text), "x", prediction=each, max_new_tokens=400) for each in (text, ""))
    letters = [token for step in predicted.speculative.steps for token in step.tokens if token.text.isupper()]
    assert len(letters) == 10 and sum(token.origin in ("prediction", "bonus") for token in letters) >= 9
    assert predicted.speculative.target_passes < looked_up.speculative.target_passes / 3


@pytest.mark.parametrize("seed", range(12))
def test_it_never_changes_the_answer(seed):
    chance, pair = random.Random(seed), replace(long_memory(), costs=costing(0.005))
    settings = {"seed": seed, "temperature": seed % 2, "max_new_tokens": 120, "owner": None}
    plain = generate(pair, "x", drafter="none", **settings)
    edited = list(plain.text)
    for _ in range(chance.randrange(4)):
        start = chance.randrange(len(edited))
        edited[start : start + chance.randrange(20)] = chance.choices("aeinost <eos>é", k=chance.randrange(20))
    how = chance.choice([{}, {"k": 7}, {"shape": "chain"}, {"drafter": "prediction"}])
    predicted = generate(pair, "x", prediction="".join(edited), **how, **settings)
    assert predicted == plain and predicted.usage.passes < 0.6 * plain.usage.passes


def test_a_useless_prediction_costs_hardly_a_row():
    letters = "".join(random.Random(0).choices(string.printable, k=300))  # with 27, too many would agree by chance
    without, useless = (writing(letters[:200], row=0.15) for _ in range(2))
    usage(without)
    counts = usage(useless, prediction=letters[200:])
    spent = [sum(pair.costs.verify(rows, 0) for (rows,) in pair.target.passes) for pair in (without, useless)]
    assert spent[1] < 1.02 * spent[0] and counts.accepted_prediction_tokens < 15


@pytest.mark.parametrize("source", ["prediction", "lookup"])
def test_a_round_is_wide_only_where_that_pays(source):
    def widest(row):
        pair = replace(toy_pair(ToyModel(reciting((A + B + C).encode(), 300)), None), costs=costing(row))
        record = race(pair, A + B + C, prediction=(A + B + C) * (source == "prediction"), max_new_tokens=400)
        assert record.identical and Record.from_json(record.to_json()) == record
        origins = [token.origin for step in record.speculative.steps for token in step.tokens]
        assert origins.count(source) > 200
        return max(step.kept for step in record.speculative.steps)

    assert widest(0.01) > 40 and widest(0.6) < 16


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"drafter": "prediction"}, "no prediction"),
        ({"prediction": "a" * 200_001}, "up to 200,000 characters"),
        ({"prediction": 7}, "prediction must be text"),
        ({"prediction": "\ud800"}, "prediction must be text"),
    ],
)
def test_a_bad_prediction_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        generate(writing(A), "x", **settings)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prediction_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (file := tmp_path / "code.py").write_text("def café():\n    pass\n", encoding, newline="\r\n")
    assert decoding_flags(prediction_file=file).prediction == "def café():\n    pass\n"
    with pytest.raises(UserError, match="not both"):
        decoding_flags(prediction="a", prediction_file=file)
    with pytest.raises(UserError, match="Can't read"):
        decoding_flags(prediction_file=tmp_path / "absent")


def test_bench_gives_each_prompt_its_own_prediction_and_a_follow_up_none():
    prompts = [Prompt("x", prediction=A, follow_ups=("y",)), Prompt("x", line=2)]
    trials = list(bench.trials(Study(writing(A), prompts, Settings(max_new_tokens=100))))[:3]
    sources = [{guess.source for step in trial.challenger.steps for guess in step.guesses} for trial in trials]
    assert ["prediction" in each for each in sources] == [True, False, False]
