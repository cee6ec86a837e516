"""OpenAI's penalties and bias, min-p, ignore_eos and the prompt's logprobs."""

from collections import Counter

import numpy as np
import pytest
from scipy.special import log_softmax

from core import Settings, UserError, generate
from core.decoding.sampling import distribution
from core.engine.request import Request
from tests.toy import EOS, ToyModel, answer_to, decode, long_memory, reciting, serve, toy_pair, wordy_pair


@pytest.mark.parametrize("k", ["auto", 5])
@pytest.mark.parametrize(("frequency", "presence", "bias"), [(0.4, 0, {}), (0, 2, {}), (-0.1, 1, {97: -100, 110: 1.5})])
def test_penalties_count_the_answers_kept_tokens_and_no_others(frequency, presence, bias, k):
    pair, prompt, expected = wordy_pair(), [*b"tttt eeee"], []
    for _ in range(60):
        logits = pair.target.logits_after(prompt + expected)
        for token, count in Counter(expected).items():
            logits[token] -= frequency * count + presence
        for token, added in bias.items():
            logits[token] += added
        expected.append(int(logits.argmax()))
    settings = {"frequency_penalty": frequency, "presence_penalty": presence, "logit_bias": bias}
    answer, steps = decode(pair, prompt, k=k, max_new_tokens=60, **settings)
    assert answer.output_ids == expected != decode(pair, prompt, max_new_tokens=60)[0].output_ids
    assert any(len(step.guesses) > step.kept for step in steps)


def test_the_draft_is_steered_as_the_target_is():
    logits = wordy_pair().target.logits_after
    settings = {"frequency_penalty": 1, "logit_bias": {"97": 3}, "min_p": 0.2, "temperature": 1, "k": 4}
    _, steps = decode(toy_pair(ToyModel(logits), ToyModel(logits)), [1], drafter="model", **settings)
    assert all(step.kept == len(step.guesses) for step in steps) and len(steps) < 30


def test_min_p_keeps_the_tokens_near_the_likeliest_after_the_temperature():
    logits = np.log([0.5, 0.05, 0.3, 0.15], dtype=np.float32)
    tokens, probabilities = distribution(logits, [0], Settings(temperature=1, min_p=0.25))
    assert tokens.tolist() == [0, 2, 3] and probabilities == pytest.approx(np.array([0.5, 0.3, 0.15]) / 0.95)
    assert distribution(logits, [0], Settings(temperature=0.5, min_p=0.25)).tokens.tolist() == [0, 2]


def test_ignore_eos_goes_on_to_the_cap():
    logits = reciting([*b"a", EOS, *b"b"], 1)
    answer = generate(toy_pair(ToyModel(logits), ToyModel(logits)), "x", ignore_eos=True, max_new_tokens=9)
    assert (answer.text, len(answer.token_ids), answer.finish_reason) == ("ab", 9, "length")


@pytest.mark.parametrize("bias", [{258: 1}, {-1: 1}, {1: 101}, {"a": 1}, [1], dict.fromkeys(range(1025), 1)])
def test_a_bad_bias_is_refused(bias):
    with pytest.raises(UserError, match="logit_bias must be"):
        generate(wordy_pair(), "x", logit_bias=bias)


@pytest.mark.parametrize("length", [1, 2, 129, 300])
def test_every_token_of_a_prompt_is_scored_even_if_it_is_cached(length):
    pair, prompt = long_memory(), [*b"a note on tea. " * 20][:length]
    answers = [answer_to(pair, prompt, Settings(max_new_tokens=3, prompt_logprobs=top), "me") for top in (None, 2)]
    for answer in answers:
        serve(Request(pair, answer, "auto"))
    first, *scored = answers[1].prompt_logprobs
    expected = [log_softmax(pair.target.logits_after(prompt[:at]))[prompt[at]] for at in range(1, length)]
    assert first is None and [each.logprob for each in scored] == pytest.approx(expected, abs=1e-4)
    assert [(each.id, len(each.top)) for each in scored] == [(token, 2) for token in prompt[1:]]
    assert answers[0].prompt_logprobs is None and answers[0].output_ids == answers[1].output_ids
