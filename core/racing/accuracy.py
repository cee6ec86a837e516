"""What other weights or kernels cost in accuracy: how far their next-token distributions lie from a reference's."""

from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from core.backends.base import PREFILL_CHUNK, Feed, LanguageModel, Logits, chunks
from core.backends.selfcheck import divergence
from core.conversation import PromptLike
from core.models.loading import variant
from core.models.pair import Pair
from core.progress import silent
from core.racing.steps import Lane
from core.settings import Settings


class Accuracy(NamedTuple):
    divergence: float  # the mean KL divergence from the reference, in nats
    same_top_token: float  # the share of positions at which both models rank the same token first
    tokens: int


def score(reference: LanguageModel, other: LanguageModel, prompt: list[int], answer: list[int]) -> Accuracy:
    """Both models are fed the same answer, so one early difference doesn't spoil every later position."""
    parts = []
    for ours, theirs in zip(logits_along(reference, prompt, answer), logits_along(other, prompt, answer), strict=True):
        same = ours.argmax(axis=-1) == theirs.argmax(axis=-1)
        parts.append(Accuracy(divergence(ours, theirs).mean(), same.mean(), len(same)))
    return mean(parts)


def of_lanes(pair: Pair, prompt: PromptLike, settings: Settings, lanes: tuple[Lane, Lane]) -> Accuracy | None:
    """The challenger's target along the baseline's text. None where both lanes ran on the same target."""
    if lanes[0].target == lanes[1].target:
        return None
    reference, other = (variant(pair, lane.method.variant, silent).target for lane in lanes)
    return score(reference, other, pair.encode_prompt(prompt, settings).tokens, lanes[0].token_ids)


def mean(parts: list[Accuracy]) -> Accuracy:
    tokens = [part.tokens for part in parts]
    moved, same = np.average([part[:2] for part in parts], axis=0, weights=tokens).tolist()
    return Accuracy(moved, same, sum(tokens))


def logits_along(model: LanguageModel, prompt: list[int], answer: list[int]) -> Iterator[Logits]:
    """The logits before each of the answer's tokens, in chunks, since a long answer's would take gigabytes."""
    text = prompt + answer[:-1]
    with closing(model.open(len(text), exact=False)) as sequence:
        for chunk in chunks(text, PREFILL_CHUNK):
            rows = min(len(chunk), sequence.length + len(chunk) - len(prompt) + 1)
            (logits,) = model.forward([Feed(sequence, chunk, max(1, rows), is_prompt=True)])
            if rows > 0:
                yield logits
