"""An answer in OpenAI's shapes: whole, or as a stream's chunks."""

import time
import uuid
from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import Any

from core.decoding.logprobs import Logprob, TokenLogprobs
from core.engine.generate import Generation, Stream
from core.models.pair import Pair
from demo.api.bodies import Body
from demo.api.exchange import Piece

FINISH_REASONS = {"eos": "stop", "stop": "stop", "tool_calls": "tool_calls"}
Json = dict[str, Any]


async def reply(pair: Pair, body: Body, streams: list[Stream], pieces: AsyncIterator[Piece]) -> AsyncIterator[Json]:
    """A stream's chunks, or else the one whole reply."""
    choices = [Choice(pair, body, index, stream) for index, stream in enumerate(streams)]
    prefix, kind = (
        ("cmpl", "text_completion") if body.prompt else ("chatcmpl", "chat.completion" + ".chunk" * body.stream)
    )
    head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time())}
    head["model"], with_usage, ends = pair.setup.target.name, body.stream_options.get("include_usage"), {}
    async for piece in pieces:
        if piece.result:
            ends[piece.choice] = piece.result
        if body.stream:
            yield head | {"choices": [choices[piece.choice].of(piece)]} | ({"usage": None} if with_usage else {})
    if not body.stream:
        whole = [choices[n].of(Piece(n, end.text, end.tool_calls, end)) for n, end in sorted(ends.items())]
        yield head | {"choices": whole, "usage": _usage(ends, body.n)}
    elif with_usage:
        yield head | {"choices": [], "usage": _usage(ends, body.n)}


class Choice:
    """One of a reply's answers."""

    def __init__(self, pair: Pair, body: Body, index: int, stream: Stream) -> None:
        self._tokenizer, self._body, self._answer, self._is_first = pair.tokenizer, body, stream.answer, True
        self._decoder = pair.tokenizer.stream(stream.answer.prompt.is_continued, stream.answer.prompt.tokens)
        self._unlisted: deque[tuple[TokenLogprobs, str]] = deque()  # tokens that have no entry yet, with their texts
        self._tokens_seen = self._unlisted_characters = 0
        prompt, text = body.prompt[index // body.n] if body.prompt else "", pair.tokenizer.stream()
        if not isinstance(prompt, str):  # a last, unfinished character is left to the answer
            prompt = "".join(text.add(token) + pair.tokenizer.special(token) for token in prompt)
        self._echo, self._offset = (prompt, 0) if body.echo else ("", len(prompt))

    def of(self, piece: Piece) -> Json:
        ending = piece.result and FINISH_REASONS.get(piece.result.finish_reason, "length")
        choice = self._completion(piece) if self._body.prompt else self._chat(piece)
        self._is_first = False
        return {"index": piece.choice, "logprobs": None, **choice, "finish_reason": ending}

    def _chat(self, piece: Piece) -> Json:
        # The role waits for the first text, since load testers take the first chunk for the first token.
        calls = {"tool_calls": piece.calls} if piece.calls else {}
        message = {"role": "assistant", "content": piece.text or (None if calls else ""), "refusal": None}
        delta = message if self._is_first else {"content": piece.text} if piece.text else {}
        choice: Json = {"delta" if self._body.stream else "message": delta | calls}
        if self._answer.logprobs is not None:
            tokens = self._spelling(piece)
            content = [self._entry(*each) | {"top_logprobs": [*map(self._entry, each[0].top)]} for each in tokens]
            choice["logprobs"] = {"content": content, "refusal": None}
        return choice

    def _completion(self, piece: Piece) -> Json:
        choice, generated = {"text": self._echo * self._is_first + piece.text}, self._answer.logprobs
        if generated is None:
            return choice
        listed: list[tuple[TokenLogprobs | None, bytes]] = [*self._spelling(piece)]
        if scored := self._answer.prompt_logprobs:
            listed[:0] = zip(scored, self._prompt_spelling(), strict=True) if self._is_first else []
            # Those who score a text drop the last entry as the answer's, so even a token with no text needs one.
            if piece.result and piece.result.usage.completion_tokens and not piece.result.text:
                listed.append((generated[0], b""))
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, spelled in listed:
            entries = [*map(self._entry, token.top), self._entry(token, spelled)] if token else []
            top = {entry["token"]: entry["logprob"] for entry in entries}
            row = spelled.decode(errors="backslashreplace"), token and token.logprob, top or None, self._offset
            for column, value in zip(columns.values(), row, strict=True):
                column.append(value)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in spelled)  # the bytes that begin a character
        return choice | {"logprobs": columns}

    def _prompt_spelling(self) -> Iterator[bytes]:
        """Without what the tokenizer put before the text: a BOS token, or a word mark."""
        tokenizer, echo = self._tokenizer, self._echo.encode()
        spelled = [tokenizer.bytes_of(each) or tokenizer.special(each).encode() for each in self._answer.prompt.tokens]
        added = sum(map(len, spelled)) - len(echo) if b"".join(spelled).endswith(echo) else 0
        for each in spelled:
            yield each[added:]
            added = max(0, added - len(each))

    def _spelling(self, piece: Piece) -> Iterator[tuple[TokenLogprobs, bytes]]:
        """The tokens of a piece, and their bytes. One waits until all its text is out, or a stop text has cut it."""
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

    def _entry(self, token: Logprob, spelled: bytes = b"") -> Json:
        spelled = spelled or self._tokenizer.bytes_of(token.id)
        text = spelled.decode(errors="backslashreplace") or token.text
        return {"token": text, "logprob": token.logprob, "bytes": list(spelled) or None}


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
