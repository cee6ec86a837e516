"""What the target thought of each token: before any temperature, filter or penalty, as in OpenAI's API."""

import numpy as np

from core.backends.base import Logits
from core.backends.selfcheck import log_softmax
from core.models.setup import Count, Frozen
from core.models.tokenizer import Tokenizer

MAX_TOP_LOGPROBS = 20


class Logprob(Frozen):
    id: Count
    text: str
    logprob: float


class TokenLogprobs(Logprob):
    top: list[Logprob]  # the likeliest tokens at its place, in order; it may be among them


def token_logprobs(logits: Logits, token: int, count: int, tokenizer: Tokenizer) -> TokenLogprobs:
    logprobs = log_softmax(logits)
    likeliest = np.argpartition(-logprobs, min(count, len(logprobs) - 1))[:count].tolist()
    chosen, *top = (
        Logprob(id=each, text=tokenizer.piece(each), logprob=logprobs[each])
        for each in [token, *sorted(likeliest, key=lambda each: -logprobs[each])]
    )
    return TokenLogprobs(**dict(chosen), top=top)
