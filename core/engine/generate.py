"""The decoder to take home: one request in the batch that all of a pair's callers share."""

import weakref
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from core.conversation import PromptLike
from core.decoding.answer import Answer, FinishReason
from core.decoding.logprobs import TokenLogprobs
from core.drafters.prediction import Prediction
from core.engine.engine import engine_of
from core.engine.request import Request
from core.engine.tool_calls import CallParser, grammar_of
from core.models.pair import Pair
from core.models.tools import Json, Tools, as_tools
from core.settings import Settings


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # of those, how many came from the prefix cache
    completion_tokens: int
    passes: int  # of the target, that gave tokens
    accepted_prediction_tokens: int = 0  # of the prediction's, how many the answer has
    rejected_prediction_tokens: int = 0
    draft_tokens: int = 0  # guesses that the target verified
    accepted_draft_tokens: int = 0


@dataclass(frozen=True)
class Generation:
    """Two are equal if they are the same answer, however it was come by."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | Literal["tool_calls"]
    seed: int = field(compare=False)  # give it again for the same text
    usage: Usage = field(compare=False)
    logprobs: list[TokenLogprobs] | None  # for each token, if they were asked for
    tool_calls: list[Json] = field(default_factory=list, compare=False)  # as OpenAI has them, with ids drawn afresh
    prompt_logprobs: list[TokenLogprobs | None] | None = None  # likewise; nothing predicts the first token


class Stream(Iterator[str]):
    """An answer's text in pieces, as they are generated. Once they have run out, `result` is the whole.

    Any thread may close it. One that is waiting for a piece then gets no more, and there is no `result`.
    """

    def __init__(self, request: Request, tools: Tools | None = None) -> None:
        self.result: Generation | None = None
        self.answer = answer = request.answer  # it grows with the text
        self._request, self._engine = request, engine_of(request.pair)
        self._parser = tools and CallParser(tools, request.pair.tokenizer, answer.thought_end)
        self._unsent, self._given = [request], 0  # it joins the batch when it is first asked for a piece
        self._texts: list[str] = []
        self._cancel = weakref.finalize(self, self._engine.cancel, request)

    def __next__(self) -> str:
        while delta := self.next_delta():
            if delta[0]:
                return delta[0]
        raise StopIteration

    def next_delta(self) -> tuple[str, list[Json]] | None:
        """Wait for more text, or more of the tool calls, as OpenAI's chunks have those. None at the end."""
        request, pieces = self._request, self.answer.transcript.pieces
        while self._cancel.alive:
            if self._unsent:
                self._engine.shared.waiting.append(self._unsent.pop())
            has_ended, new = request.is_closed, pieces[self._given :]
            start, self._given = self.answer.prompt_length + self._given, self._given + len(new)
            tokens = self.answer.token_ids[start : start + len(new)]
            text, calls = self._parser.add(tokens, new, has_ended) if self._parser else ("".join(new), [])
            if text or calls:
                self._texts.append(text)
                return text, calls
            if has_ended:
                self._end()
            else:
                self._engine.step(self._engine.shared, unless=lambda: request.is_closed or len(pieces) > self._given)
        return None

    @property
    def usage(self) -> Usage:
        """So far, and without the prediction's counts."""
        request, answer = self._request, self.answer
        counts = answer.prompt_length, answer.cached_tokens, len(answer.output_ids), request.passes
        return Usage(*counts, draft_tokens=request.drafted, accepted_draft_tokens=request.accepted)

    def close(self) -> None:
        self._cancel()

    def _end(self) -> None:
        self._cancel.detach()
        answer, parser = self.answer, self._parser
        if self._request.error:
            raise self._request.error
        if not answer.finish_reason:
            return
        predicted = Prediction(self._request.pair, answer)
        used, unused = predicted.used, len(predicted.token_ids) - predicted.used
        calls = parser.calls if parser else []
        # A stop text may cut a call off, just as the cap may.
        after_calls: Literal["tool_calls", "length"] = "tool_calls" if parser and parser.is_complete else "length"
        self.result = Generation(
            text="".join(self._texts),
            token_ids=answer.output_ids,
            finish_reason=after_calls if calls and answer.finish_reason in ("eos", "stop") else answer.finish_reason,
            seed=answer.settings.seed,
            usage=replace(self.usage, accepted_prediction_tokens=used, rejected_prediction_tokens=unused),
            logprobs=answer.logprobs,
            tool_calls=calls,
            prompt_logprobs=answer.prompt_logprobs,
        )


def generate(pair: Pair, prompt: PromptLike | list[int], **options: Any) -> Generation:
    """Answer a prompt or a conversation. The keywords are those of `stream`."""
    with closing(stream(pair, prompt, **options)) as pieces:
        list(pieces)
    assert pieces.result
    return pieces.result


def stream(
    pair: Pair,
    prompt: PromptLike | list[int],
    *,
    owner: str | None = "",
    seed: int | None = None,
    tools: list[Json] | None = None,
    tool_choice: str | Json | None = None,
    parallel_tool_calls: bool = True,
    **settings: Any,
) -> Stream:
    """An answer in pieces of text, as they are generated. Closing or dropping the stream frees its KV cache.

    It reuses the KV cache of the same `owner`'s earlier prompts. With None, nothing is reused or kept. Without a
    `seed`, one is drawn. The tools' keywords are OpenAI's, and the others are the fields of `Settings`.
    """
    chosen = Settings.parse(seed=-1 if seed is None else seed, **settings)
    offered = as_tools(tools, tool_choice, parallel_tool_calls)
    encoded = pair.encode_prompt(prompt, chosen, offered.definitions if offered else ())
    grammar = grammar_of(offered, pair.tokenizer, chosen.schema) if offered else None
    return Stream(Request(pair, Answer(pair, encoded, chosen, owner=owner, grammar=grammar), chosen.drafter), offered)
