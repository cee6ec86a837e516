"""Faults that speculative decoders are known to ship. Each test asserts the right result."""

import random
from dataclasses import replace

import numpy as np
import pytest

from core import Race, Settings, race
from core.engine.request import Request
from core.models.costs import Costs
from core.racing import metrics
from tests.toy import (
    EOS,
    OTHER_EOS,
    TOKENIZER,
    VOCABULARY,
    ToyModel,
    answer_to,
    blend,
    decode,
    random_logits,
    reciting,
    serve,
    toy_pair,
    wordy_pair,
)

SHAPES = pytest.mark.parametrize("k", [5, "auto"], ids=["chain", "tree"])


def twins(logits, **options):
    return toy_pair(ToyModel(logits), ToyModel(logits), **options)


@pytest.mark.parametrize("seed", range(90))
def test_any_settings_give_the_plain_lanes_tokens(seed):
    chance = random.Random(seed)
    size, context = chance.choice([3, 6, 30]), chance.choice([64, 400])
    target = random_logits(seed, size, memory=chance.choice([1, 2, 1000]))
    draft = blend(target, random_logits(seed + 1, size), chance.choice([0, 0.3, 5]))
    models = ToyModel(target, size, context), ToyModel(draft, size, chance.choice([64, 400]))
    pair = toy_pair(*models, stop_tokens=chance.choice([[], [2]]))
    prompt = [chance.randrange(size) for _ in range(chance.randrange(1, context))]
    settings = {
        "max_new_tokens": chance.randint(1, 70),
        "temperature": chance.choice([0, 0.7, 1.5]),
        "top_p": chance.choice([1, 0.8]),
        "top_k": chance.choice([0, 2]),
        "repetition_penalty": chance.choice([1, 1.5]),
        "k": chance.choice(["auto", "auto", "auto", 1, 4, 16]),
        "drafter": chance.choice(["auto", "model", "lookup"]),
        "seed": seed,
    }
    plain, speculative = (decode(pair, prompt, on, **settings)[0] for on in (False, True))
    assert (speculative.output_ids, speculative.finish_reason) == (plain.output_ids, plain.finish_reason)
    assert not pair.target.caches and not pair.draft.caches


def test_a_stop_token_inside_a_kept_block_ends_the_answer_and_the_counting():
    lane = race(twins(reciting([*b"ab", EOS, *b"cdefgh"], 1)), "x", k=8, drafter="model").speculative
    assert (lane.token_ids, lane.text, lane.finish_reason) == ([*b"ab", EOS], "ab", "eos")
    assert (lane.drafted, lane.accepted, lane.target_passes) == (2, 2, 2)


@SHAPES
def test_the_targets_stop_tokens_rule(k):
    pair = twins(reciting([*b"ab", OTHER_EOS, *b"cd"], 1), stop_tokens=[EOS, OTHER_EOS])
    assert race(pair, "x", k=k, drafter="model").speculative.token_ids == [*b"ab", OTHER_EOS]
    eager = toy_pair(ToyModel(reciting(b"abcd", 1)), ToyModel(reciting(b"", 1)))
    assert race(eager, "x", k=k, drafter="model").speculative.text == "abcd"


@pytest.mark.parametrize("cap", range(1, 13))
@SHAPES
def test_the_length_cap_is_exact(cap, k):
    record = race(twins(reciting(b"abcdefgh", 1)), "x", k=k, drafter="model", max_new_tokens=cap)
    for lane in (record.autoregressive, record.speculative):
        assert (lane.token_ids, lane.finish_reason) == ([*b"abcdefgh", EOS][:cap], "length" if cap < 9 else "eos")


@pytest.mark.parametrize("rule", ["coupled", "rejection"])
@pytest.mark.parametrize(("target_size", "draft_size"), [(5, 8), (8, 5)])
@SHAPES
def test_padded_vocabularies_work_either_way_round(target_size, draft_size, rule, k):
    pair = toy_pair(*(ToyModel(random_logits(1, size), size) for size in (target_size, draft_size)))
    answer, outcomes = decode(pair, [1], temperature=2, k=k, drafter="model", rule=rule)
    assert set(answer.output_ids) == set(range(target_size))
    assert sum(outcome.kept for outcome in outcomes) > 20


@pytest.mark.parametrize("rule", ["coupled", "rejection"])
@pytest.mark.parametrize(
    "filters",
    [{"temperature": 0.7, "top_p": 0.5}, {"temperature": 1e-6}, {"temperature": 1e-300}, {"repetition_penalty": 2}],
)
def test_a_draft_equal_to_the_target_is_always_kept(filters, rule):
    with np.errstate(invalid="raise", divide="raise"):
        record = race(twins(random_logits(1, 200, memory=1000)), "abc", k=5, drafter="model", rule=rule, **filters)
    assert record.speculative.accepted == record.speculative.drafted == 105


@pytest.mark.parametrize("drafter", ["model", "auto"])
@SHAPES
def test_the_drafts_cache_gives_the_logits_of_a_fresh_pass(drafter, k):
    target = random_logits(1, 4, memory=2)
    draft = blend(target, random_logits(2, 4, memory=1000), 0.5)
    answer, outcomes = decode(
        toy_pair(ToyModel(target, 4), ToyModel(draft, 4)), [1, 2], k=k, drafter=drafter, temperature=1
    )
    text = answer.token_ids[:2]
    for outcome in outcomes:
        for guess in outcome.guesses:
            if guess.source == "model":
                fresh = draft(text + [earlier.token for earlier in guess.path[:-1]])
                np.testing.assert_array_equal(guess.logits, fresh.astype(np.float32))
        text += outcome.tokens
    assert {outcome.kept for outcome in outcomes} >= {0, 1, 2, 3}


@pytest.mark.parametrize(("target_limit", "draft_limit", "tokens"), [(64, 100, 2), (100, 64, 38)])
@SHAPES
def test_a_prompt_two_short_of_the_smaller_limit(target_limit, draft_limit, tokens, k):
    logits = random_logits(1, 100)
    pair = toy_pair(ToyModel(logits, max_context=target_limit), ToyModel(logits, max_context=draft_limit))
    record = race(pair, "x" * 62, k=k, drafter="model")
    assert record.identical
    assert (len(record.speculative.token_ids), record.speculative.finish_reason) == (tokens, "context")


def test_rejected_tokens_stay_out_of_the_penalty():
    pair = toy_pair(ToyModel(random_logits(1, 100)), ToyModel(random_logits(2, 100)))
    record = race(pair, "ababab", repetition_penalty=3, k=8, drafter="model")
    assert record.identical
    assert record.speculative.drafted > 10 * record.speculative.accepted


@pytest.mark.parametrize("cap", range(1, 15))
@SHAPES
def test_split_characters_never_flicker(cap, k):
    record = race(twins(reciting("a🏁中文é!".encode(), 1)), "x", k=k, max_new_tokens=cap)
    for lane in (record.autoregressive, record.speculative):
        pieces = [token.text for step in lane.steps for token in step.tokens]
        assert "\ufffd" not in "".join(pieces[:-1])
        assert "".join(pieces) == lane.text == TOKENIZER.decode(lane.token_ids)


@pytest.mark.parametrize("rule", ["coupled", "rejection"])
def test_a_seed_repeats_and_another_differs(rule):
    pair = wordy_pair()
    first, other, again = (
        race(pair, "x", temperature=1, seed=seed, rule=rule, max_new_tokens=32).speculative.text for seed in (1, 2, 1)
    )
    assert first == again != other


def test_rejection_sampling_reads_no_timings():
    pair = wordy_pair()
    slow = type(pair)(**vars(pair) | {"costs": pair.costs.model_copy(update={"draft": 5.0})})
    ours, theirs = (race(each, "x", temperature=1, rule="rejection").speculative for each in (pair, slow))
    assert (ours.text, ours.drafted) == (theirs.text, theirs.drafted)
    assert race(slow, "x", drafter="model").speculative.drafted == 0


def test_a_repeat_does_the_same_work():
    pair, work = wordy_pair(), []
    for _ in range(3):
        race(pair, "the same prompt " * 20)
        work.append((sorted(pair.target.passes), pair.draft.passes))
        pair.target.passes, pair.draft.passes = [], []
    assert work[0] == work[1] == work[2]
    assert work[0][0].count([128]) == 4  # each lane reads the whole prompt itself


@pytest.mark.parametrize("costs", [Costs(), Costs(by_width=tuple(1 + 0.13 * extra for extra in range(17)), draft=0.14)])
def test_a_useless_draft_is_given_up_on(costs):
    pair = toy_pair(ToyModel(random_logits(1, 250, memory=1000)), ToyModel(random_logits(2, 250, spread=30)))
    _, outcomes = decode(replace(pair, costs=costs), [1, 2, 3], max_new_tokens=128, drafter="model")
    spent = sum(costs.verify(len(each.guesses) + 1, 0) for each in outcomes) + costs.draft * len(pair.draft.passes)
    spent += costs.draft_prefill * sum(tokens - 1 for (tokens,) in pair.draft.passes)
    assert 128 / spent > 0.96
    assert len(pair.draft.passes) < 10


@pytest.mark.parametrize(("requests", "least_gain"), [(1, 1.15), (2, 1.1), (4, 0.97), (8, 0.97), (16, 0.97)])
def test_guessing_backs_off_as_a_batch_uses_up_the_spare_width(requests, least_gain):
    costs = Costs(by_width=tuple(1 + 0.07 * extra for extra in range(17)), change=0.15, draft=0.15, draft_prefill=0.01)

    def spent(speculative):
        pair = replace(wordy_pair(), costs=costs)
        prompts = [f"Prompt {number}, which the draft has to read." for number in range(requests)]
        answers = [answer_to(pair, prompt, Settings(max_new_tokens=64)) for prompt in prompts]
        serve(*(Request(pair, answer, "auto" if speculative else "none") for answer in answers))
        widths = [sum(count for count in rows if count < 30) for rows in pair.target.passes[1:]]  # but for prompts
        drafting = sum(costs.draft + costs.draft_prefill * (sum(rows) - 1) for rows in pair.draft.passes)
        return sum(costs.verify(width, 0) for width in widths) + drafting

    assert spent(False) / spent(True) > least_gain


def test_a_draft_that_was_given_up_on_gets_another_try():
    target, noise = random_logits(1, 250, memory=1000, spread=30), random_logits(2, 250, spread=30)
    pair = toy_pair(ToyModel(target), ToyModel(lambda text: (noise if len(text) < 100 else target)(text)))
    _, outcomes = decode(pair, [1, 2, 3], max_new_tokens=400)
    assert sum(outcome.kept for outcome in outcomes) > 80


def test_two_races_at_once_and_a_run_after_a_stop():
    pair, settings = wordy_pair(), Settings(max_new_tokens=30)
    alone = [race(pair, prompt, max_new_tokens=30).speculative.text for prompt in ("one", "two")]
    with Race(pair, "stopped", settings) as stopped:
        next(iter(stopped))
    with Race(pair, "one", settings) as one, Race(pair, "two", settings) as two:
        list(zip(one, two, strict=False))
        list(one), list(two)
    assert [one.record().speculative.text, two.record().speculative.text] == alone
    assert stopped.record().stopped
    assert not pair.target.caches


def test_lookup_alone_copies_a_passage_in_few_passes():
    passage = b"Quick zebras jump, vexing Waldo!"
    pair = toy_pair(ToyModel(reciting(passage, len(passage) + 1), VOCABULARY), None)
    lane = race(pair, passage.decode() + "\n").speculative
    assert lane.text == passage.decode()
    assert metrics.tokens_per_pass([lane]) > 3


def test_a_prompt_of_ids_that_ends_inside_a_character_gives_the_character():
    answer, _ = decode(toy_pair(ToyModel(reciting("🍵!".encode()[3:], 4)), None), [1, *"🍵".encode()[:3]])
    assert "".join(answer.transcript.pieces) == "🍵!"


def test_a_seed_of_minus_one_is_a_fresh_one_and_the_shape_tree_is_auto():
    assert len({Settings(seed=-1).seed for _ in range(4)}) > 1
    assert Settings(shape="tree") == Settings()
