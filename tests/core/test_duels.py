"""Every pair of contenders, and the decoder alone."""

import gc
import itertools
import threading
from dataclasses import replace

import pytest

from core import Record, Settings, UserError, generate, race, stream
from core.backends.blocks import BlockPool
from core.models import loading
from core.racing.contenders import CONTENDERS, why_texts_may_differ
from tests.fused_toy import with_fused_variant
from tests.toy import SETUP, wordy_pair


@pytest.fixture
def loads(monkeypatch):
    """The toy pair's FP16 weights are the same function, so its text is known too."""
    asked = []

    def load(spec, *_, **__):
        asked.append((spec.precision, spec.draft))
        target = SETUP.target.model_copy(update={"precision": spec.precision})
        return replace(wordy_pair(), draft=None, setup=SETUP.model_copy(update={"target": target}))

    monkeypatch.setattr(loading, "load_spec", load)
    return asked


@pytest.mark.parametrize(
    ("names", "temperature"),
    # Every duel, and each way round at another temperature.
    [(names, int(names[0] <= names[1])) for names in itertools.product(CONTENDERS, repeat=2)],
    ids=str,
)
def test_any_two_contenders_race_and_keep_their_promise(names, temperature, loads):
    pair, seed = with_fused_variant(wordy_pair()), sum(map(len, names))
    settings = {"max_new_tokens": 24, "temperature": temperature, "seed": seed}
    record = race(pair, "a prompt", baseline=names[0], challenger=names[1], owner=None, **settings)
    lanes, expected = (record.autoregressive, record.speculative), generate(pair, "a prompt", owner=None, **settings)
    for name, lane in zip(names, lanes, strict=True):
        assert (lane.contender, bool(lane.drafted), bool(lane.target)) == (
            name,
            CONTENDERS[name].drafts,
            name.startswith(("fp16", "fused")),
        )
        assert (lane.token_ids == expected.token_ids) == (not temperature or name != "paper")
    assert record.identical or why_texts_may_differ(*map(CONTENDERS.get, names), record.settings, record.setup)
    assert Record.from_json(record.to_json()) == record
    assert not pair.target.caches and not pair.draft.caches


def test_each_contender_does_the_work_that_it_is_named_for():
    def lane(name):
        pair = wordy_pair()
        record = race(pair, "x" * 200, baseline=name, challenger=name, max_new_tokens=30)
        return record.speculative, pair

    _, uncached = lane("no-cache")
    assert sorted(uncached.target.passes) == sorted([[200 + written] for written in range(30)] * 2)
    paper, _ = lane("paper")
    assert {(len(step.guesses), step.guesses[0].source) for step in paper.steps[4:7]} == {(5, "model")}
    lookup, pair = lane("lookup")
    assert lookup.drafted and not pair.draft.passes


@pytest.mark.parametrize(
    ("names", "settings", "reason"),
    [
        (("plain", "speculative"), {"temperature": 1}, None),
        (("plain", "paper"), {}, None),
        (("paper", "speculative"), {"temperature": 1}, "Rejection sampling"),
        (("fp16", "plain"), {}, "Quantization"),
        (("speculative", "fused"), {}, "fused pass rounds differently"),
        (("fused", "paper"), {}, "fused pass rounds differently"),
        (("no-cache", "plain"), {}, "whole text at once"),
        (("plain", "lookup"), {"exact": False}, "Exact mode is off"),
    ],
)
def test_why_texts_may_differ(names, settings, reason):
    said = why_texts_may_differ(*map(CONTENDERS.get, names), Settings(**settings), SETUP)
    assert reason in said if reason else said is None


def test_other_weights_load_once_and_only_for_a_prompt_that_fits(loads):
    pair = wordy_pair()
    with pytest.raises(UserError, match="context holds"):
        race(pair, "x" * 5000, baseline="fp16")
    assert loading.needs_another_target(pair, "fp16") and loads == []
    for _ in range(2):
        race(pair, "x", baseline="fp16", max_new_tokens=2)
    assert not loading.needs_another_target(pair, "fp16") and loads == [("fp16", None)]


def test_other_requests_are_answered_while_a_contenders_weights_load(loads, monkeypatch):
    pair, load, answers = wordy_pair(), loading.load_spec, []

    def slow_load(*arguments, **options):
        other = threading.Thread(target=lambda: answers.append(generate(pair, "x", max_new_tokens=3)), daemon=True)
        other.start()
        other.join(20)
        assert len(answers) == 1
        return load(*arguments, **options)

    monkeypatch.setattr(loading, "load_spec", slow_load)
    assert race(pair, "x", baseline="fp16", max_new_tokens=3).identical and loads


def test_a_converted_model_has_no_other_weights_and_nothing_leaks(monkeypatch):
    monkeypatch.setattr(loading, "load_spec", lambda *_, **__: wordy_pair())
    pair = wordy_pair()
    with pytest.raises(UserError, match="has no FP16 weights"):
        race(pair, "x", baseline="fp16")
    with pytest.raises(UserError, match="No contender is called 'fast'"):
        race(pair, "x", challenger="fast")
    assert not pair.target.caches and not pair.draft.caches


@pytest.mark.parametrize("full", ["target", "draft"])
def test_nothing_leaks_when_a_later_cache_cannot_open(full):
    pair = wordy_pair()
    getattr(pair, full).pool = BlockPool(32, 0)
    with pytest.raises(RuntimeError, match="KV cache is full"):
        race(pair, "x")
    assert not pair.target.caches and not pair.draft.caches


def test_generate_and_stream_do_the_speculative_lanes_work_and_no_more():
    pair, settings = wordy_pair(), {"max_new_tokens": 40, "temperature": 0.7, "seed": 5, "system": "Be brief."}
    lane = race(pair, "x", **settings).speculative
    pair.target.passes.clear()
    result = generate(pair, "x", **settings)
    assert (result.text, result.token_ids, result.finish_reason) == (lane.text, lane.token_ids, "length")
    assert len(pair.target.passes) == lane.target_passes
    pieces = list(stream(pair, [{"role": "user", "content": "x"}], **settings))
    assert "".join(pieces) == lane.text and len(pieces) == lane.target_passes


def test_a_seed_is_drawn_where_none_is_given_and_a_race_keeps_0():
    pair, settings = wordy_pair(), {"max_new_tokens": 40, "temperature": 1}
    pieces = stream(pair, "x", seed=None, **settings)
    text = next(pieces)
    assert pieces.result is None
    text += "".join(pieces)
    results = [pieces.result, generate(pair, "x", **settings), generate(pair, "x", seed=None, **settings)]
    assert pieces.result.text == text and len({result.text for result in results}) == 3
    assert [generate(pair, "x", seed=result.seed, **settings) for result in results] == results
    for record in (race(pair, "x", **settings), race(pair, "x", seed=None, **settings)):
        assert record.settings.seed == 0 and record.speculative.text == generate(pair, "x", seed=0, **settings).text


def test_an_abandoned_stream_frees_its_cache_and_a_mistake_is_raised_at_once():
    pair = wordy_pair()
    unread, dropped = stream(pair, "x"), stream(pair, "x")
    next(dropped), next(dropped)
    assert len(pair.target.caches) == len(pair.draft.caches) == 1
    del unread, dropped
    gc.collect()
    assert not pair.target.caches and not pair.draft.caches
    with pytest.raises(UserError, match="prompt is empty"):
        stream(pair, " ")
