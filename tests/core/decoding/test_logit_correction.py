"""The draft model is corrected by its own errors, and checks the guesses that cost nothing."""

from dataclasses import replace

import numpy as np
import pytest

from core import race
from core.drafters import logit_correction
from core.drafters.fitted import FITTED
from core.drafters.logit_correction import LogitCorrection
from core.models.costs import Costs
from tests.toy import VOCABULARY, ToyModel, blend, decode, random_logits, reciting, toy_pair

TOKENS = np.arange(VOCABULARY)
CHEAP = Costs(by_width=tuple(1 + 0.01 * extra for extra in range(17)), draft=0.05)


def noise(seed):
    return np.random.default_rng(seed).normal(0, 2, VOCABULARY).astype(np.float32)


def test_an_error_counts_where_the_drafts_logits_look_alike_and_nowhere_else():
    memory, draft, error = LogitCorrection(), noise(0), noise(1)
    assert not memory.correction(draft, TOKENS, 0).any()
    memory.learn(draft, draft + error, is_last=False)
    memory.learn(noise(2), noise(3), is_last=False)
    share = FITTED.like_errors / (1 + logit_correction.NO_ERROR_WEIGHT)
    np.testing.assert_allclose(memory.correction(draft + 5, TOKENS, 0), share * error, atol=1e-3)
    np.testing.assert_allclose(memory.correction(noise(4), TOKENS, 0), 0, atol=1e-3)


def test_the_last_error_counts_anywhere_but_less_down_the_tree():
    memory, error = LogitCorrection(), noise(1)
    memory.learn(noise(0), noise(0) + error, is_last=True)
    for depth in (0, 3):
        expected = FITTED.last_error * error / (1 + depth)
        np.testing.assert_allclose(memory.correction(noise(4), TOKENS, depth), expected, atol=1e-3)


def test_the_oldest_errors_are_forgotten():
    memory = LogitCorrection()
    for seed in range(logit_correction.MEMORY + 1):
        memory.learn(noise(seed), noise(seed) + 1, is_last=False)
    oldest, next_oldest = (memory.correction(noise(seed), TOKENS, 0).mean() for seed in (0, 1))
    assert oldest < 0.001 and next_oldest > 0.25


@pytest.mark.parametrize("settings", [{"drafter": "model"}, {"temperature": 1}])
def test_every_error_is_of_both_models_after_the_same_text(monkeypatch, settings):
    logits, bias, learned = random_logits(1, VOCABULARY, memory=1000, letters=True), noise(1) / 4, []
    learn = LogitCorrection.learn

    def watch(self, draft, target, is_last):
        np.testing.assert_allclose(draft - target, bias, atol=1e-4)
        learned.append(is_last)
        learn(self, draft, target, is_last)

    monkeypatch.setattr(LogitCorrection, "learn", watch)
    pair = replace(toy_pair(ToyModel(logits), ToyModel(lambda text: logits(text) + bias)), costs=CHEAP)
    _, steps = decode(pair, [*b"x"], **settings)
    rounds = sum(step.kind == "round" for step in steps)
    assert sum(learned) >= rounds - 2 > 10  # also where a round ended on a node that the draft had yet to read


def test_a_draft_with_a_habit_needs_fewer_rounds_once_it_is_corrected(monkeypatch):
    logits = random_logits(1, VOCABULARY, memory=1000, letters=True)
    pair = replace(toy_pair(ToyModel(logits), ToyModel(blend(logits, lambda _: noise(1), 1))), costs=CHEAP)
    corrected = race(pair, "x", drafter="model", max_new_tokens=300)
    monkeypatch.setattr(FITTED, "last_error", 0)
    monkeypatch.setattr(FITTED, "like_errors", 0)
    alone = race(pair, "x", drafter="model", max_new_tokens=300)
    assert corrected.identical and corrected.speculative.target_passes < 0.85 * alone.speculative.target_passes


def test_a_good_draft_spares_the_target_the_phrases_that_the_answer_leaves():
    letters = np.random.default_rng(0).permutation(np.arange(33, 233)).tolist()
    phrases = [letters[start : start + 20] for start in range(0, 200, 20)]
    logits = reciting([token for phrase in phrases for token in phrase[:7]], len(letters))
    costs = Costs(by_width=tuple(1 + 0.04 * extra for extra in range(17)), draft=0.15, draft_prefill=0.001)
    _, steps = decode(replace(toy_pair(ToyModel(logits), ToyModel(logits)), costs=costs), letters)
    assert sum(len(step.guesses) - step.kept for step in steps) < len(phrases)
    assert sum(step.kept for step in steps) > 5 * len(phrases)  # and not by guessing nothing
