"""An answer in OpenAI's shapes: whole, or as a stream's chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import Any, ClassVar

from core.decoding.logprobs import Logprob, TokenLogprobs
from core.engine.generate import Generation, Stream
from core.models.pair import Pair
from demo.api.bodies import Body, CompletionBody
from demo.api.workers import Piece

FINISH_REASONS = {"eos": "stop", "stop": "stop", "tool_calls": "tool_calls"}
Json = dict[str, Any]
Spelled = tuple[TokenLogprobs, bytes]  # a token, with those of its bytes that the text has


class Choice(ABC):
    """One of a reply's answers."""

    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # what OpenAI calls a whole reply, and a chunk

    def __init__(self, pair: Pair, body: Body, index: int, stream: Stream) -> None:
        self._tokenizer, self._body, self._index, self._answer = pair.tokenizer, body, index, stream.answer
        self._is_first = True
        self._decoder = pair.tokenizer.stream(stream.answer.prompt.is_continued, stream.answer.prompt.tokens)
        self._unlisted: deque[tuple[TokenLogprobs, str]] = deque()  # tokens that have no entry yet, with their texts
        self._tokens_seen = self._unlisted_characters = 0

    def of(self, piece: Piece) -> Json:
        ending = piece.result and FINISH_REASONS.get(piece.result.finish_reason, "length")
        logprobs = None if self._answer.logprobs is None else self._logprobs([*self._spelling(piece)], piece)
        content, self._is_first = self._content(piece), False
        return {"index": self._index, **content, "logprobs": logprobs, "finish_reason": ending}

    @abstractmethod
    def _content(self, piece: Piece) -> Json: ...

    @abstractmethod
    def _logprobs(self, tokens: list[Spelled], piece: Piece) -> Json: ...

    def _spelling(self, piece: Piece) -> Iterator[Spelled]:
        """The tokens that spell a piece. One waits until all of its text is out, or a stop text has cut it short."""
        new = (self._answer.logprobs or [])[self._tokens_seen :]
        self._unlisted += [(token, self._decoder.add(token.id)) for token in new]
        self._tokens_seen += len(new)
        self._unlisted_characters += len(piece.text)
        while self._unlisted and (room := self._unlisted_characters) > 0:
            if len(self._unlisted[0][1]) > room and not piece.result:
                return
            token, text = self._unlisted.popleft()
            self._unlisted_characters -= len(text)
            spelled = self._tokenizer.bytes_of(token.id)
            if spelled == f" {text}".encode():  # a word mark that begins an answer is no space
                spelled = spelled[1:]
            if spelled := spelled.removesuffix(text[room:].encode()):
                yield token, spelled

    def _entry(self, token: Logprob, spelled: bytes | None = None) -> Json:
        """Without `spelled`, it is an alternative, and a special token is shown by its name."""
        name = token.text if spelled is None else ""
        spelled = self._tokenizer.bytes_of(token.id) if spelled is None else spelled
        text = spelled.decode(errors="backslashreplace") or name
        return {"token": text, "logprob": token.logprob, "bytes": list(spelled) or None}


class ChatChoice(Choice):
    id_prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def _content(self, piece: Piece) -> Json:
        # The role waits for the first text, since load testers take the first chunk for the first token.
        calls = {"tool_calls": piece.calls} if piece.calls else {}
        message = {"role": "assistant", "content": piece.text or (None if calls else ""), "refusal": None} | calls
        if not self._body.stream:
            return {"message": message}
        return {"delta": message if self._is_first else ({"content": piece.text} if piece.text else {}) | calls}

    def _logprobs(self, tokens: list[Spelled], piece: Piece) -> Json:
        content = [self._entry(*each) | {"top_logprobs": [*map(self._entry, each[0].top)]} for each in tokens]
        return {"content": content, "refusal": None}


class CompletionChoice(Choice):
    id_prefix, objects = "cmpl", ("text_completion", "text_completion")

    def __init__(self, pair: Pair, body: CompletionBody, index: int, stream: Stream) -> None:
        super().__init__(pair, body, index, stream)
        prompt, text = body.prompts[index // body.n], pair.tokenizer.stream()
        if not isinstance(prompt, str):  # a last, unfinished character is left to the answer
            prompt = "".join(text.add(token) + pair.tokenizer.special(token) for token in prompt)
        self._echo = prompt if body.echo else ""
        self._offset = 0 if body.echo else len(prompt)  # in characters, from the prompt's start

    def _content(self, piece: Piece) -> Json:
        return {"text": self._echo + piece.text if self._is_first else piece.text}

    def _logprobs(self, tokens: list[Spelled], piece: Piece) -> Json:
        listed: list[tuple[TokenLogprobs | None, bytes]] = [*tokens]
        if scored := self._answer.prompt_logprobs:
            listed[:0] = zip(scored, self._prompt_spelling(), strict=True) if self._is_first else []
            # Those who score a text drop the last entry as the answer's, so even a token with no text needs one.
            if piece.result and piece.result.token_ids and not piece.result.text:
                listed.append(((self._answer.logprobs or [])[0], b""))
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, spelled in listed:
            entries = [*map(self._entry, token.top), self._entry(token, spelled)] if token else []
            top = {entry["token"]: entry["logprob"] for entry in entries}
            row = spelled.decode(errors="backslashreplace"), token and token.logprob, top or None, self._offset
            for column, value in zip(columns.values(), row, strict=True):
                column.append(value)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in spelled)  # the bytes that begin a character
        return columns

    def _prompt_spelling(self) -> Iterator[bytes]:
        """Without what the tokenizer put before the text: a BOS token, or a word mark."""
        tokenizer, echo = self._tokenizer, self._echo.encode()
        spelled = [
            tokenizer.bytes_of(token) or tokenizer.special(token).encode() for token in self._answer.prompt.tokens
        ]
        added = sum(map(len, spelled)) - len(echo) if b"".join(spelled).endswith(echo) else 0
        for each in spelled:
            yield each[added:]
            added = max(0, added - len(each))


async def whole(model: str, body: Body, choices: list[Choice], pieces: AsyncIterator[Piece]) -> Json:
    results = {piece.choice: piece.result async for piece in pieces if piece.result}
    answers = [choices[n].of(Piece(n, result.text, result.tool_calls, result)) for n, result in sorted(results.items())]
    return _head(model, choices[0], is_chunk=False) | {"choices": answers, "usage": _usage(results, body.n)}


async def chunks(model: str, body: Body, choices: list[Choice], pieces: AsyncIterator[Piece]) -> AsyncIterator[Json]:
    with_usage, results = body.stream_options.include_usage, {}
    head = _head(model, choices[0], is_chunk=True) | ({"usage": None} if with_usage else {})
    async for piece in pieces:
        if piece.result:
            results[piece.choice] = piece.result
        yield head | {"choices": [choices[piece.choice].of(piece)]}
    if with_usage:
        yield head | {"choices": [], "usage": _usage(results, body.n)}


def _head(model: str, kind: Choice, is_chunk: bool) -> Json:
    name = f"{kind.id_prefix}-{uuid.uuid4().hex}"
    return {"id": name, "object": kind.objects[is_chunk], "created": int(time.time()), "model": model}


def _usage(results: dict[int, Generation], n: int) -> Json:
    """A prompt counts once, however many choices it has."""

    def totals(every: int, *names: str) -> dict[str, int]:
        counted = [result.usage for choice, result in results.items() if choice % every == 0]
        return {name: sum(getattr(usage, name) for usage in counted) for name in names}

    tokens = totals(n, "prompt_tokens") | totals(1, "completion_tokens")
    return {
        **tokens,
        "total_tokens": sum(tokens.values()),
        "prompt_tokens_details": totals(n, "cached_tokens"),
        "completion_tokens_details": totals(1, "accepted_prediction_tokens", "rejected_prediction_tokens"),
    }
