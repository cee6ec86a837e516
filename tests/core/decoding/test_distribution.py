"""Speculative decoding's text follows the target's distribution, whatever the draft does."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import (
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from core import Settings
from core.backends.uncached import Uncached, read_afresh
from core.decoding import rules
from core.decoding.sampling import Distribution, distribution
from core.decoding.tree import Node
from tests.toy import ToyModel, decode, random_logits, toy_pair

SIGNIFICANCE = 1e-3
PROMPT = [0, 1, 2, 0, 1, 1, 0]


def reference(logits, text, temperature=1.0, top_k=0, top_p=1.0, repetition_penalty=1.0):
    """The target's distribution by transformers' own filters."""
    scores, ids = torch.tensor(np.array([logits]), dtype=torch.float64), torch.tensor([text])
    filters = [RepetitionPenaltyLogitsProcessor(repetition_penalty), TemperatureLogitsWarper(temperature)]
    for step in [*filters, TopKLogitsWarper(top_k or len(logits)), TopPLogitsWarper(top_p)]:
        scores = step(ids, scores)
    return scores.softmax(-1)[0].numpy()


def p_value(counts, chances):
    """Chi-square, with the rare outcomes pooled. An impossible outcome fails outright."""
    total = sum(counts.values())
    if any(chances.get(outcome) == 0 for outcome in counts):
        return 0.0
    common = [outcome for outcome, chance in chances.items() if chance * total >= 5]
    observed, expected = [counts[each] for each in common], [chances[each] * total for each in common]
    if total - sum(expected) > 1e-3:
        observed, expected = [*observed, total - sum(observed)], [*expected, total - sum(expected)]
    return chisquare(observed, np.array(expected) * total / sum(expected)).pvalue


def four_positions(filters, runs=700, **settings):
    target = random_logits(1, 3, spread=0.8)
    pair = toy_pair(ToyModel(target, 3), ToyModel(random_logits(2, 3, spread=0.8), 3))
    chances = {
        tokens: np.prod([reference(target(t := [*PROMPT, *tokens[:at]]), t, **filters)[tokens[at]] for at in range(4)])
        for tokens in itertools.product(range(3), repeat=4)
    }
    answers = (decode(pair, PROMPT, max_new_tokens=4, seed=seed, **filters, **settings)[0] for seed in range(runs))
    return p_value(Counter(tuple(answer.output_ids) for answer in answers), chances)


@pytest.mark.parametrize("rule", ["rejection", "coupled"])
@pytest.mark.parametrize(
    ("filters", "drafting"),
    [
        ({"temperature": 1.0}, {"drafter": "model", "k": 2}),
        ({"temperature": 1.0}, {"drafter": "lookup", "k": 2}),
        ({"temperature": 1.2}, {"drafter": "auto", "k": "auto"}),
        ({"temperature": 0.8, "top_k": 2}, {"drafter": "model", "k": 2}),
        ({"temperature": 1.5, "top_p": 0.8, "repetition_penalty": 1.4}, {"drafter": "auto", "k": 2}),
    ],
)
def test_both_rules_reproduce_the_target(rule, filters, drafting):
    assert four_positions(filters, rule=rule, **drafting) > SIGNIFICANCE


def test_a_rule_that_corrects_from_p_instead_of_the_residual_fails(monkeypatch):
    def judge(self, guess, p, position):
        kept = self._random.random() * guess.q.of(guess.token) < p.of(guess.token)
        return guess.token if kept else self.draw(p, position)

    monkeypatch.setattr(rules.Rejection, "judge", judge)
    assert four_positions({"temperature": 1.0}, rule="rejection", drafter="model", k=2) < SIGNIFICANCE


@pytest.mark.parametrize("rule", ["rejection", "coupled"])
def test_models_on_openvino_reproduce_the_target(tiny_pair, rule):
    # The target drafts for itself at another temperature, so that its guesses are often kept, and often not.
    pair, forward = replace(tiny_pair, draft=Uncached(tiny_pair.target)), Uncached.forward
    pair.draft.forward = lambda feeds: [4 * rows for rows in forward(pair.draft, feeds)]
    filters, prompt = {"temperature": 1.5, "top_k": 2}, pair.encode("My favourite", raw=True)

    def chances_after(tokens, chance):
        if len(tokens) == 3:
            return {tokens: chance}
        text = [*prompt, *tokens]
        p = reference(read_afresh(pair.target, text, 1)[0], text, **filters)
        return {k: v for t in np.flatnonzero(p) for k, v in chances_after((*tokens, int(t)), chance * p[t]).items()}

    settings = {"max_new_tokens": 3, "rule": rule, "drafter": "model", "k": 2, **filters}
    counts = Counter(tuple(decode(pair, prompt, seed=seed, **settings)[0].output_ids) for seed in range(100))
    assert len(counts) > 4
    assert p_value(counts, chances_after((), 1.0)) > SIGNIFICANCE


@pytest.mark.parametrize("seed", range(40))
def test_filters_agree_with_transformers(seed):
    chance = np.random.default_rng(seed)
    logits, text = chance.normal(0, 3, 200).astype(np.float32), chance.integers(0, 200, 30).tolist()
    filters = {
        "temperature": chance.uniform(0.2, 2),
        "top_k": int(chance.choice([0, 1, 20, 500])),
        "top_p": float(chance.choice([1, 0.95, 0.5, 1e-9])),
        "repetition_penalty": float(chance.choice([1, 1.3])),
    }
    ours = distribution(logits, text, Settings(**filters)).of(np.arange(200))
    np.testing.assert_allclose(ours, reference(logits, text, **filters), atol=1e-5)


def test_a_deterministic_proposal_is_judged_by_its_own_q():
    p, rule = Distribution(np.arange(2), np.array([0.6, 0.4])), rules.Rejection(0)
    counts = Counter(rule.judge(Node(0), p, 0) for _ in range(3000))
    assert p_value(counts, {0: 0.6, 1: 0.4}) > SIGNIFICANCE


def test_coupled_noise_follows_the_token_and_not_its_rank():
    p, q = (Distribution(np.arange(3), np.array(each)) for each in ([0.36, 0.34, 0.3], [0.3, 0.34, 0.36]))
    rule, distance = rules.Coupled(0), 0.06
    agreement = np.mean([rule.draw(p, position) == rule.draw(q, position) for position in range(4000)])
    assert agreement >= (1 - distance) / (1 + distance)


def test_a_rejection_with_nothing_left_over_still_draws_from_p():
    p = Distribution(np.array([3, 4]), np.array([0.25, 0.25]))  # q covers all of p, as rounding can make it
    guess, rule = Node(3, drawn_from=Distribution(p.tokens, 2 * p.probabilities)), rules.Rejection(0)
    counts = Counter(rule.judge(guess, p, 0) for _ in range(1000))
    assert p_value(counts, {3: 0.75, 4: 0.25}) > SIGNIFICANCE  # half are kept, and half drawn from p
