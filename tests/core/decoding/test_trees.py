"""Any tree gives the plain decoder's tokens, and the policy grows the one that pays."""

import random
from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from core import Record, Settings, race
from core.backends.base import MAX_K, MAX_WIDTH, Feed
from core.backends.selfcheck import branches_hold, prefill_resumes_anywhere
from core.decoding.tree import Node
from core.engine.request import Request
from core.models.costs import Costs
from core.racing import metrics
from tests.toy import EOS, ToyModel, answer_to, blend, decode, random_logits, reciting, serve, toy_pair


class RandomTrees:
    """A policy that hides the right text, or some of it, in a tree of any shape."""

    def __init__(self, answer, right_text, seed):
        self.answer, self.right_text, self.chance = answer, right_text, random.Random(seed)

    def propose(self, limit):
        text, tree = self.answer.token_ids, [Node(self.answer.token_ids[-1])]
        for _ in range(self.chance.randrange(self.chance.choice([MAX_K, MAX_WIDTH]))):
            parent = self.chance.choice([*tree, *tree[-2:] * 4])
            right = self.right_text[len(text) + len(parent.path) :][:1]
            token = self.chance.choice([*right * 2, self.chance.choice(text)])
            if len(parent.path) < limit and all((node.parent, node.token) != (parent, token) for node in tree):
                tree.append(Node(token, parent, "lookup"))
        self.width = self.chance.choice([0, MAX_K])
        return tree
        yield

    def accept(self, last):
        pass


def guess_random_trees(monkeypatch, right_texts):
    def policy(request):
        answer = request.answer
        return RandomTrees(answer, right_texts[tuple(answer.token_ids)], answer.settings.seed)

    monkeypatch.setattr(Request, "_choose_policy", policy)


def any_settings(chance, seed):
    return {
        "max_new_tokens": chance.randint(1, 70),
        "temperature": chance.choice([0, 0.7, 1.5]),
        "top_p": chance.choice([1, 0.8]),
        "repetition_penalty": chance.choice([1, 1.5]),
        "seed": seed,
    }


@pytest.mark.parametrize("seed", range(40))
def test_any_tree_gives_the_plain_tokens(seed, monkeypatch):
    chance = random.Random(seed)
    size = chance.choice([3, 30])
    model = ToyModel(random_logits(seed, size, memory=1000), size, chance.choice([64, 400]))
    pair, settings = toy_pair(model, None, chance.choice([[], [2]])), any_settings(chance, seed)
    prompt = [chance.randrange(size) for _ in range(chance.randrange(1, 64))]
    plain, _ = decode(pair, prompt, False, **settings)
    guess_random_trees(monkeypatch, {tuple(prompt): plain.token_ids})
    answer, outcomes = decode(pair, prompt, **settings)
    assert (answer.output_ids, answer.finish_reason) == (plain.output_ids, plain.finish_reason)
    assert all([guess.token for guess in each.guesses[: each.kept]] == each.tokens[: each.kept] for each in outcomes)
    assert not model.caches


@pytest.mark.parametrize("seed", range(12))
def test_on_openvino_any_tree_gives_the_plain_logits_bit_for_bit(tiny_pair, seed, monkeypatch):
    chance = random.Random(seed)
    prompt, settings = [chance.randrange(32, 127) for _ in range(chance.randrange(1, 70))], any_settings(chance, seed)
    plain, expected = decode(tiny_pair, prompt, False, **settings)
    guess_random_trees(monkeypatch, {tuple(prompt): plain.token_ids})
    monkeypatch.setattr(tiny_pair.target, "exact_width", chance.choice([tiny_pair.target.exact_width, 3]))
    _, outcomes = decode(tiny_pair, prompt, **settings)
    assert tiny_pair.target.can_branch
    np.testing.assert_array_equal(*([row for each in all_ for row in each.logits] for all_ in (outcomes, expected)))


@pytest.mark.parametrize("seed", range(3))
def test_trees_in_a_batch_share_the_private_blocks_and_leak_no_block(tiny_pair, seed, monkeypatch):
    chance = random.Random(seed)
    prompts = {"x" * chance.randrange(1, 70) + str(n): Settings(**any_settings(chance, n)) for n in range(6)}
    plain = [decode(tiny_pair, list(text.encode()), False, **each.model_dump())[0] for text, each in prompts.items()]
    guess_random_trees(monkeypatch, {tuple(each.token_ids[: each.prompt_length]): each.token_ids for each in plain})
    answers = [answer_to(tiny_pair, text, settings) for text, settings in prompts.items()]
    serve(*(Request(tiny_pair, answer, "auto") for answer in answers))
    assert [answer.output_ids for answer in answers] == [answer.output_ids for answer in plain]
    assert not tiny_pair.target.pool.tables


@pytest.mark.parametrize("start", [31, 32, 63])
def test_the_longest_branch_gives_a_chains_logits_wherever_it_starts(tiny_pair, start):
    model, tokens = tiny_pair.target, list(range(40, 40 + MAX_WIDTH))
    with closing(model.open(start + MAX_WIDTH)) as sequence:
        model.forward([Feed(sequence, [*b"x" * start], is_prompt=True)])
        chain = model.forward([Feed(sequence, tokens, MAX_WIDTH)])[0]
        sequence.roll_back(start)
        parents = [start - 1, start, start, *range(start + 2, start + MAX_WIDTH - 1)]
        tree = model.forward([Feed(sequence, [tokens[0], 33, *tokens[1:-1]], MAX_WIDTH, parents=parents)])[0]
        sequence.keep(start + MAX_WIDTH - 1)
        after = model.forward([Feed(sequence, tokens[-1:])])[0]
    np.testing.assert_array_equal([tree[0], *tree[2:], *after], chain)


def test_a_draft_on_openvino_reads_a_forked_tree_as_it_would_each_branch(tiny_pair):
    def last_logits(tokens, parents=None):
        with closing(tiny_pair.draft.open(64, exact=False)) as sequence:
            tiny_pair.draft.forward([Feed(sequence, [*b"x" * 30], is_prompt=True)])
            return tiny_pair.draft.forward([Feed(sequence, tokens, parents=parents)])[0]

    forked = last_logits([*b"abcde"], [29, 30, 30, 32, 32])
    np.testing.assert_allclose(forked, last_logits([*b"ace"]), atol=0.05)
    assert np.abs(forked - last_logits([*b"abe"])).max() > 0.05


def test_the_check_at_load_finds_a_model_that_mixes_branches_or_rounds_by_chunk():
    class Uncommitted(ToyModel):
        def commit_branch(self, *_):
            pass

    class Chunky(ToyModel):
        def forward(self, feeds):
            return [rows + 1e-4 * (len(feeds[0].tokens) == 2) for rows in super().forward(feeds)]

    logits, sample = random_logits(1, 50), list(range(50))
    assert branches_hold(ToyModel(logits), sample, exact=True) and prefill_resumes_anywhere(ToyModel(logits), sample)
    assert not branches_hold(Uncommitted(logits), sample, exact=True)
    assert not branches_hold(Uncommitted(logits), sample, exact=False)
    assert not prefill_resumes_anywhere(Chunky(logits), sample)


def forks(lane):
    return sum(guess.parent != place - 1 for step in lane.steps for place, guess in enumerate(step.guesses))


def costing(row):
    """A pair whose text never loops, so that lookup can't do all the work."""
    logits = random_logits(1, 258, memory=1000, letters=True)
    pair = toy_pair(ToyModel(logits), ToyModel(blend(logits, random_logits(2, 258, memory=1000), 0.5)))
    return replace(pair, costs=Costs(by_width=tuple(1 + row * extra for extra in range(17)), draft=0.05))


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_tree_keeps_more_than_a_chain_and_the_text(temperature):
    tree, chain = (race(costing(0.01), "x", shape=shape, temperature=temperature) for shape in ("tree", "chain"))
    assert tree.identical and tree.speculative.text == chain.speculative.text
    assert forks(tree.speculative) > 20 and forks(chain.speculative) == 0
    assert tree.speculative.target_passes < 0.9 * chain.speculative.target_passes


def test_the_tree_shrinks_as_rows_get_dear():
    lanes = [race(costing(row), "x").speculative for row in (0.005, 0.15, 1.1)]
    wide, narrow, nothing = (lane.drafted / lane.target_passes for lane in lanes)
    assert wide > 10 and 1 < narrow < 7 and nothing == 0
    assert "too much" in lanes[2].draft_asleep and lanes[0].draft_asleep is None


def test_a_dear_change_of_width_keeps_the_width_steady():
    def changes(change):
        pair = costing(0.03)
        race(replace(pair, costs=pair.costs.model_copy(update={"change": change})), "x")
        return sum(one != other for one, other in pairwise(pair.target.widths))

    assert changes(0.3) < changes(0) / 3


@pytest.mark.parametrize("settings", [{"k": 4}, {"rule": "rejection", "temperature": 1}])
def test_a_fixed_k_and_the_papers_rule_keep_the_chain(settings):
    lane = race(costing(0.01), "x", shape="tree", **settings).speculative
    assert lane.accepted > 30 and forks(lane) == 0


@pytest.mark.parametrize("unable", ["target", "draft"])
def test_a_model_that_cannot_branch_gets_chains(unable):
    pair = costing(0.01)
    getattr(pair, unable).can_branch = False
    record = race(pair, "x")
    assert record.identical and record.speculative.accepted > 30 and forks(record.speculative) == 0


def test_the_record_holds_each_tree_with_the_kept_path_first():
    record = race(costing(0.01), "x")
    assert Record.from_json(record.to_json()) == record
    rounds = [step for step in record.speculative.steps if step.guesses]
    for step in rounds:
        assert [guess.id for guess in step.guesses[: step.kept]] == [token.id for token in step.tokens[: step.kept]]
        assert step.tokens[-1].origin == ("correction" if step.rejected else "bonus")
        assert not step.rejected or step.guesses[step.kept].parent == step.kept - 1
        assert [bool(guess.target) for guess in step.guesses] == [guess.parent < step.kept for guess in step.guesses]
        for parent in range(-1, len(step.guesses)):
            assert sum(guess.chance for guess in step.guesses if guess.parent == parent) <= 1
    kept, rejections = record.speculative.accepted, sum(step.tokens[-1].origin == "correction" for step in rounds)
    assert metrics.alpha([record.speculative]) == kept / (kept + rejections)
    assert metrics.acceptance_by_position(record.speculative)[0] == (sum(s.kept > 0 for s in rounds), len(rounds))


def test_chances_are_close_to_how_often_guesses_are_kept():
    lane = race(costing(0.01), "x", max_new_tokens=600, temperature=0.5).speculative
    judged = [
        (guess.chance, at < step.kept) for step in lane.steps for at, guess in enumerate(step.guesses) if guess.target
    ]
    assert sum(kept for _, kept in judged) / sum(chance for chance, _ in judged) == pytest.approx(1, abs=0.15)


# The known faults that need a tree of their own. test_faults.py runs the rest for both shapes.


def test_nothing_after_a_stop_token_on_a_branch_counts():
    logits = reciting([*b"ab", EOS, *b"cdefgh"], 1)
    second_choice = blend(logits, lambda text: np.eye(258)[ord("z")], 20.5)
    pair = replace(toy_pair(ToyModel(logits), ToyModel(second_choice)), costs=costing(0.01).costs)
    lane = race(pair, "x", drafter="model").speculative
    assert (lane.token_ids, lane.finish_reason, lane.accepted) == ([*b"ab", EOS], "eos", 2)
    assert forks(lane) > 0


@pytest.mark.parametrize("filters", [{}, {"temperature": 0.7, "top_p": 0.5}, {"temperature": 1e-300}, {"top_k": 2}])
def test_a_draft_equal_to_the_target_always_has_its_first_choice_kept(filters):
    logits = random_logits(1, 20, memory=1000, spread=3)
    pair = replace(toy_pair(ToyModel(logits), ToyModel(logits)), costs=costing(0.01).costs)
    with np.errstate(invalid="raise", divide="raise"):
        lane = race(pair, "\x01", drafter="model", **filters).speculative
    assert lane.accepted > 60 and not any(step.rejected for step in lane.steps)


def test_a_good_draft_spares_the_target_the_phrases_that_the_answer_leaves():
    letters = np.random.default_rng(0).permutation(np.arange(33, 233)).tolist()
    phrases = [letters[start : start + 20] for start in range(0, 200, 20)]
    logits = reciting([token for phrase in phrases for token in phrase[:7]], len(letters))
    costs = Costs(by_width=tuple(1 + 0.04 * extra for extra in range(17)), draft=0.15, draft_prefill=0.001)
    _, steps = decode(replace(toy_pair(ToyModel(logits), ToyModel(logits)), costs=costs), letters)
    assert sum(len(step.guesses) - step.kept for step in steps) < len(phrases)
    assert sum(step.kept for step in steps) > 5 * len(phrases)  # and not by guessing nothing
