"""What a caller of `generate` is told, and may ask for."""

import numpy as np
import pytest

from core import Record, UserError, generate, race, stream
from demo.view.verdict import verdict
from tests.toy import long_memory, wordy_pair

SYSTEM = "Answer as a pirate would. " * 16


def test_usage_counts_a_shared_system_prompt_and_the_draft_reuses_it_too():
    pair = long_memory()
    first = generate(pair, "Why?", system=SYSTEM, max_new_tokens=20, k=3)
    pair.target.passes.clear(), pair.draft.passes.clear()
    pieces = stream(pair, "How so?", system=SYSTEM, max_new_tokens=20, k=3)
    list(pieces)
    usage = pieces.result.usage
    assert (first.usage.cached_tokens, usage.cached_tokens, usage.completion_tokens) == (0, 416, 20)
    assert usage.prompt_tokens == len(pair.encode("How so?", system=SYSTEM)) == 416 + pair.target.passes[0][0]
    assert usage.passes == len(pair.target.passes) < 20 and max(map(sum, pair.draft.passes)) < 40


def test_a_repeat_and_an_edit_reuse_what_is_the_same():
    pair, prompt = long_memory(), "abcdefghij" * 20
    asked = [prompt, prompt, prompt[:100] + "!" + prompt[101:]]
    assert [generate(pair, each, max_new_tokens=2).usage.cached_tokens for each in asked] == [0, 192, 96]


def test_both_lanes_of_a_race_reuse_the_same_and_say_so():
    pair = long_memory()
    records = [race(pair, "Why? " * 30, system=SYSTEM, max_new_tokens=5) for _ in range(3)]
    assert [(each.autoregressive.reused, each.speculative.reused) for each in records] == [(0, 0), *[(416, 416)] * 2]
    assert ["Both lanes took 416" in verdict(each).explanation for each in records] == [False, True, True]
    assert race(pair, "Why?", system=SYSTEM, baseline="no-cache", max_new_tokens=2).speculative.reused == 0


def test_no_drafter_decodes_plainly():
    pair = wordy_pair()
    plain = generate(pair, "x", drafter="none", max_new_tokens=30)
    assert plain.usage.passes == 30 and not pair.draft.passes and plain == generate(pair, "x", max_new_tokens=30)
    record = race(pair, "x", drafter="none", max_new_tokens=30)
    assert verdict(Record.from_json(record.to_json())).outcome == "tied" and not record.speculative.drafted


@pytest.mark.parametrize("rivals", [0, 3])
def test_logprobs_are_the_targets_own_whatever_drafted_or_sampled(rivals):
    pair, settings = wordy_pair(), {"max_new_tokens": 12, "temperature": 0.5, "seed": 1, "logprobs": rivals}
    result = generate(pair, "x", **settings)
    assert [each.id for each in result.logprobs] == result.token_ids
    for place, each in enumerate(result.logprobs):
        logits = pair.target.logits_after([ord("x"), *result.token_ids[:place]])
        expected = logits - np.logaddexp.reduce(logits)
        assert (each.logprob, each.text) == (pytest.approx(expected[each.id], abs=1e-4), chr(each.id))
        assert [rival.id for rival in each.top] == np.argsort(-logits)[:rivals].tolist()
    lane = Record.from_json(race(pair, "x", **settings).to_json()).speculative
    assert [token.logprobs for step in lane.steps for token in step.tokens] == result.logprobs
    assert generate(pair, "x", max_new_tokens=1).logprobs is None
    with pytest.raises(UserError, match="logprobs must be a whole number from 0 to 20"):
        generate(pair, "x", logprobs=21)


def test_the_answer_continues_a_last_turn_of_its_own():
    pair, question = long_memory(), {"role": "user", "content": "Why?"}
    whole = generate(pair, [question], max_new_tokens=20).text
    for start in ("", whole[:7]):
        chat = [question, {"role": "assistant", "content": start}]
        assert start + generate(pair, chat, max_new_tokens=20 - len(start)).text == whole
        assert start + race(pair, chat, max_new_tokens=20 - len(start)).autoregressive.text == whole
    alone = generate(pair, f"assistant:{start}\nassistant:", raw=True, max_new_tokens=20)
    assert generate(pair, chat[1:], max_new_tokens=20) == alone  # with no question, it is a turn of its own
