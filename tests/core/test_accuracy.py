import numpy as np
import pytest
from scipy.special import rel_entr, softmax

from core.backends.uncached import read_afresh
from core.racing import accuracy
from tests.toy import wordy_pair


@pytest.mark.parametrize(("prompt", "answer"), [(1, 1), (5, 9), (128, 2), (129, 1), (130, 127), (300, 300)])
def test_a_text_scored_in_chunks_has_the_divergence_of_one_pass(prompt, answer):
    pair, text = wordy_pair(), np.random.default_rng(prompt).integers(32, 127, prompt + answer).tolist()
    p, q = (softmax(read_afresh(model, text[:-1], answer).astype(float), -1) for model in (pair.target, pair.draft))
    expected = rel_entr(p, q).sum(-1).mean(), (p.argmax(-1) == q.argmax(-1)).mean(), answer
    assert accuracy.score(pair.target, pair.draft, text[:prompt], text[prompt:]) == pytest.approx(expected)
    assert expected[0] > 0 and not pair.target.caches and not pair.draft.caches
    assert accuracy.score(pair.target, pair.target, text[:prompt], text[prompt:]) == (0, 1, answer)


def test_a_mean_is_over_tokens_and_not_over_prompts():
    assert accuracy.mean([accuracy.Accuracy(1, 0, 1), accuracy.Accuracy(0, 1, 3)]) == (0.25, 0.75, 4)
