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

Json = dict[str, Any]
Spelled = tuple[TokenLogprobs, bytes]  # a token, with those of its bytes that the text has


class Choice(ABC):
    """One of a reply's answers."""

    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # what OpenAI calls a whole reply, and a chunk

    def __init__(self, pair: Pair, body: Body, index: int, stream: Stream) -> None:
        self._tokenizer, self._body, self._index, self._stream = pair.tokenizer, body, index, stream
        self._is_first = True
        self._decoder = pair.tokenizer.stream(stream.prompt.is_continued, stream.prompt.tokens)
        self._unlisted: deque[tuple[TokenLogprobs, str]] = deque()  # tokens that have no entry yet, with their texts
        self._tokens_seen = self._unlisted_characters = 0

    def of(self, piece: Piece) -> Json:
        ending = piece.result and ("stop" if piece.result.finish_reason in ("eos", "stop") else "length")
        logprobs = None if self._stream.logprobs is None else self._logprobs([*self._spelling(piece)])
        content, self._is_first = self._content(piece), False
        return {"index": self._index, **content, "logprobs": logprobs, "finish_reason": ending}

    @abstractmethod
    def _content(self, piece: Piece) -> Json: ...

    @abstractmethod
    def _logprobs(self, tokens: list[Spelled]) -> Json: ...

    def _spelling(self, piece: Piece) -> Iterator[Spelled]:
        """The tokens that spell a piece. One waits until all of its text is out, or a stop text has cut it short."""
        new = (self._stream.logprobs or [])[self._tokens_seen :]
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

    def _entry(self, token: Logprob, spelled: bytes = b"") -> Json:
        spelled = spelled or self._tokenizer.bytes_of(token.id)
        text = spelled.decode(errors="backslashreplace") or token.text
        return {"token": text, "logprob": token.logprob, "bytes": list(spelled) or None}


class ChatChoice(Choice):
    id_prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def _content(self, piece: Piece) -> Json:
        # The role waits for the first text, since load testers take the first chunk for the first token.
        message = {"role": "assistant", "content": piece.text, "refusal": None}
        if not self._body.stream:
            return {"message": message}
        return {"delta": message if self._is_first else {"content": piece.text} if piece.text else {}}

    def _logprobs(self, tokens: list[Spelled]) -> Json:
        content = [self._entry(*each) | {"top_logprobs": [*map(self._entry, each[0].top)]} for each in tokens]
        return {"content": content, "refusal": None}


class CompletionChoice(Choice):
    id_prefix, objects = "cmpl", ("text_completion", "text_completion")

    def __init__(self, pair: Pair, body: CompletionBody, index: int, stream: Stream) -> None:
        super().__init__(pair, body, index, stream)
        prompt, text = body.prompts[index], pair.tokenizer.stream()
        if not isinstance(prompt, str):  # a last, unfinished character is left to the answer
            prompt = "".join(text.add(token) + pair.tokenizer.special(token) for token in prompt)
        self._echo, self._offset = prompt if body.echo else "", len(prompt)  # in characters, from the prompt's start

    def _content(self, piece: Piece) -> Json:
        return {"text": self._echo + piece.text if self._is_first else piece.text}

    def _logprobs(self, tokens: list[Spelled]) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, spelled in tokens:
            entries = [*map(self._entry, token.top), chosen := self._entry(token, spelled)]
            row = chosen["token"], token.logprob, {each["token"]: each["logprob"] for each in entries}, self._offset
            for column, value in zip(columns.values(), row, strict=True):
                column.append(value)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in spelled)  # the bytes that begin a character
        return columns


async def whole(model: str, choices: list[Choice], pieces: AsyncIterator[Piece]) -> Json:
    results = {piece.choice: piece.result async for piece in pieces if piece.result}
    answers = [choices[index].of(Piece(index, result.text, result)) for index, result in sorted(results.items())]
    return _head(model, choices[0], is_chunk=False) | {"choices": answers, "usage": _usage([*results.values()])}


async def chunks(model: str, choices: list[Choice], pieces: AsyncIterator[Piece], usage: bool) -> AsyncIterator[Json]:
    head, results = _head(model, choices[0], is_chunk=True) | ({"usage": None} if usage else {}), []
    async for piece in pieces:
        results += [piece.result] if piece.result else []
        yield head | {"choices": [choices[piece.choice].of(piece)]}
    if usage:
        yield head | {"choices": [], "usage": _usage(results)}


def _head(model: str, kind: Choice, is_chunk: bool) -> Json:
    name = f"{kind.id_prefix}-{uuid.uuid4().hex}"
    return {"id": name, "object": kind.objects[is_chunk], "created": int(time.time()), "model": model}


def _usage(results: list[Generation]) -> Json:
    def totals(*names: str) -> dict[str, int]:
        return {name: sum(getattr(result.usage, name) for result in results) for name in names}

    tokens = totals("prompt_tokens", "completion_tokens")
    return {
        **tokens,
        "total_tokens": sum(tokens.values()),
        "prompt_tokens_details": totals("cached_tokens"),
        "completion_tokens_details": totals("accepted_prediction_tokens", "rejected_prediction_tokens"),
    }
