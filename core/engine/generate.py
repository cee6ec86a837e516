"""The decoder to take home: one request in the batch that all of a pair's callers share."""

import weakref
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from core.conversation import PromptLike
from core.decoding.answer import Answer, FinishReason
from core.decoding.logprobs import TokenLogprobs
from core.drafters.prediction import Prediction
from core.engine.engine import engine_of
from core.engine.request import Request
from core.models.pair import Pair
from core.settings import Settings


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # of those, how many came from the prefix cache
    completion_tokens: int
    passes: int  # of the target, that gave tokens
    accepted_prediction_tokens: int = 0  # of the prediction's, how many the answer has
    rejected_prediction_tokens: int = 0


@dataclass(frozen=True)
class Generation:
    """Two are equal if they are the same answer, however it was come by."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    seed: int = field(compare=False)  # give it again for the same text
    usage: Usage = field(compare=False)
    logprobs: list[TokenLogprobs] | None  # for each token, if they were asked for


class Stream(Iterator[str]):
    """An answer's text in pieces, as they are generated. Once they have run out, `result` is the whole.

    Any thread may close it. One that is waiting for a piece then gets no more, and there is no `result`.
    """

    def __init__(self, request: Request) -> None:
        self.result: Generation | None = None
        self.prompt, self.logprobs = request.answer.prompt, request.answer.logprobs  # the list grows with the text
        self._request, self._engine = request, engine_of(request.pair)
        self._unsent, self._given = [request], 0  # it joins the batch when it is first asked for a piece
        self._cancel = weakref.finalize(self, self._engine.cancel, request)

    def __next__(self) -> str:
        request, pieces = self._request, self._request.answer.transcript.pieces
        while self._cancel.alive:
            if self._unsent:
                self._engine.shared.waiting.append(self._unsent.pop())
            has_ended, new = request.is_closed, pieces[self._given :]
            self._given += len(new)
            if text := "".join(new):
                return text
            if has_ended:
                self._end()
            else:
                self._engine.step(self._engine.shared, unless=lambda: request.is_closed or len(pieces) > self._given)
        raise StopIteration

    def close(self) -> None:
        self._cancel()

    def _end(self) -> None:
        self._cancel.detach()
        request, answer = self._request, self._request.answer
        if request.error:
            raise request.error
        if answer.finish_reason:
            text, tokens = "".join(answer.transcript.pieces), answer.output_ids
            predicted = Prediction(request.pair, answer)
            used, unused = predicted.used, len(predicted.token_ids) - predicted.used
            usage = Usage(answer.prompt_length, answer.cached_tokens, len(tokens), request.passes, used, unused)
            self.result = Generation(text, tokens, answer.finish_reason, answer.settings.seed, usage, answer.logprobs)


def generate(pair: Pair, prompt: PromptLike, *, owner: str | None = "", **settings: Any) -> Generation:
    """Answer a prompt or a conversation. The other keywords are the fields of `Settings`.

    It reuses the KV cache of the same `owner`'s earlier prompts. With None, nothing is reused or kept.
    Without a `seed`, one is drawn.
    """
    with closing(stream(pair, prompt, owner=owner, **settings)) as pieces:
        list(pieces)
    assert pieces.result
    return pieces.result


def stream(pair: Pair, prompt: PromptLike | list[int], *, owner: str | None = "", **settings: Any) -> Stream:
    """Like `generate`, in pieces of text as they are generated. Closing or dropping the stream frees its KV cache."""
    seed = settings.pop("seed", None)
    chosen = Settings.parse(seed=-1 if seed is None else seed, **settings)
    return Stream(Request(pair, Answer.to(pair, prompt, chosen, owner), chosen.drafter))
