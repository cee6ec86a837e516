"""Autoregressive decoding: one pass of the target for each token."""

from core.backends.base import MAX_WIDTH, Sequence
from core.decoding.answer import Answer
from core.decoding.work import StepOutput, Work, forward, prefill


def first_token(answer: Answer, cache: Sequence) -> Work[None]:
    score = answer.score_prompt if answer.prompt_logprobs else None
    logits = yield from prefill(cache, answer.token_ids[cache.length : answer.prompt_length], "prefill", score)
    # A preempted answer is recomputed as it was decoded. As part of the prompt, it would round differently.
    while cache.length < len(answer.token_ids):
        yield StepOutput("prefill")
        logits = yield from forward(cache, answer.token_ids[cache.length : cache.length + MAX_WIDTH])
    yield StepOutput("prefill", [answer.choose(logits)], [logits])


def decode_plainly(answer: Answer, cache: Sequence) -> Work[None]:
    yield from first_token(answer, cache)
    while not answer.finish_reason:
        logits = yield from forward(cache, answer.token_ids[-1:])
        yield StepOutput("round", [answer.choose(logits)], [logits])
