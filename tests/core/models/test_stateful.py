"""The portable path's rollbacks, on tiny real models."""

from contextlib import closing

import numpy as np
import pytest

from core import load_pair, race
from core.backends.base import Feed
from core.backends.blocks import prefix_keys
from core.backends.openvino import stateful
from core.backends.selfcheck import divergence
from core.backends.uncached import read_afresh
from core.engine.engine import forget
from demo.view.verdict import verdict

TEXT = np.random.default_rng(0).integers(32, 127, 400).tolist()
WRONG = 33


@pytest.fixture(scope="module")
def pair(tiny):
    return load_pair(**tiny, kernels="stateful", threads=1)


def go_on(sequence, end, kept=1, rejected=0):
    """The logits of TEXT up to `end`, in rounds that each keep some tokens and reject others."""
    rows = []
    for start in range(sequence.length, end, kept):
        right = TEXT[start : min(end, start + kept)]
        fed = right + [WRONG] * rejected
        rows.append(sequence.model.forward([Feed(sequence, fed, len(fed))])[0][: len(right)])
        sequence.roll_back(start + len(right))
    return np.concatenate(rows)


def after_prompt(model):
    sequence = model.open(model.max_context)
    (logits,) = model.forward([Feed(sequence, TEXT[:3], is_prompt=True)])
    assert logits.shape == (1, model.vocabulary)
    return closing(sequence)


def assert_close(ours, plain):
    assert divergence(plain, ours).max() < 0.01


@pytest.mark.parametrize(("kept", "rejected"), [(3, 1), (5, 12)])
def test_rejected_tokens_leave_no_trace_however_long_the_text_grows(pair, kept, rejected):
    with after_prompt(pair.target) as plain, after_prompt(pair.target) as speculative:
        assert_close(go_on(speculative, 300, kept, rejected), go_on(plain, 300, kept=3))
        assert pair.target._caches[speculative].filled <= pair.target.max_context


def test_a_rollback_copies_nothing(pair, monkeypatch):
    monkeypatch.delattr(stateful.RequestCache, "write")
    record = race(pair, "Count", owner=None, max_new_tokens=24, k=4, drafter="model")
    assert record.speculative.accepted < record.speculative.drafted
    # Whatever the rounding, each token must be the target's first choice, or tie with it.
    written = record.speculative.token_ids
    logits = read_afresh(pair.target, pair.encode("Count") + written[:-1], len(written))
    assert (logits.max(axis=1) - logits[range(len(written)), written]).max() < 0.1
    assert ("masked guesses" in verdict(record).sameness) == (not record.setup.bit_identical)


def test_masking_stays_close_to_single_passes_and_promises_no_more(pair):
    with after_prompt(pair.target) as plain, after_prompt(pair.target) as speculative:
        singly, masked = go_on(plain, 100), go_on(speculative, 100, kept=3, rejected=2)
    assert divergence(singly, masked).max() < 0.01
    assert not pair.setup.bit_identical


def test_only_the_wanted_rows_of_a_prompt_are_projected(pair):
    with closing(pair.target.open(200)) as sequence:
        pair.target.forward([Feed(sequence, TEXT[:100], 2, is_prompt=True)])
        assert list(pair.target._caches[sequence].request.get_output_tensor(0).shape) == [1, 2, pair.target.vocabulary]


def test_a_follow_up_reuses_its_history_and_writes_what_a_fresh_race_writes(pair):
    settings = {"max_new_tokens": 12, "k": 3, "drafter": "model"}
    talk = [{"role": "user", "content": bytes(TEXT[:250]).decode()}]
    for reused in (0, 128, 256):
        warm, fresh = (race(pair, talk, owner=owner, **settings) for owner in ("me", None))
        assert (warm.autoregressive.reused, warm.speculative.reused) == (reused, reused)
        assert (warm.autoregressive.text, warm.speculative.text) == (fresh.autoregressive.text, fresh.speculative.text)
        talk += [{"role": "assistant", "content": warm.speculative.text}, {"role": "user", "content": "And?"}]
    forget(pair, "me")
    assert not any(model._caches or model._blocks for model in (pair.target, pair.draft))


@pytest.mark.parametrize("source_is_open", [True, False])
def test_cached_blocks_go_on_as_their_source_would(pair, source_is_open):
    model, keys = pair.target, prefix_keys("you", TEXT[:64])
    with after_prompt(model) as source, closing(model.open(400)) as copy:
        expected = go_on(source, 311, kept=2, rejected=2)[61:]
        model.pool.cache(source, keys)
        assert copy.reuse(keys) == 64
        if not source_is_open:
            source.close()
        model.forget("you")
        assert_close(go_on(copy, 311, kept=5, rejected=3), expected)
