"""Text to tokens and back, over a transformers tokenizer."""

import codecs
import re
import uuid
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import tokenizers

from core.conversation import HALF_A_CHARACTER, Message
from core.errors import Notice, Setting, UserError
from core.models import chat, vocabulary
from core.models.tools import GENERAL, CallFormat, Json, as_plain_turns

LEAST_VOCABULARY = 16  # given no files, transformers makes up a tokenizer of a few tokens
SAMPLE = "the sea is blue"  # even a tokenizer without capitals or line breaks must give this back
LONG_TEXT = 32_768  # characters; up to here, tokenizing takes no time or memory to speak of
CUT_TOKENS = 256  # more than cutting a text in mid-token can add to its count
MARK = uuid.uuid4().hex  # no message holds this. With an id, it stands for a control token that somebody typed.


class Tokenizer:
    def __init__(self, pretrained: Any) -> None:
        self.pretrained = pretrained
        self._backend = backend = pretrained.backend_tokenizer
        # A tokenizer that was used to prepare training data is saved with these settings on.
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = False
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None

    @classmethod
    def load(cls, folder: Path, trust_remote_code: bool = False) -> Self:
        from transformers import AutoTokenizer  # takes seconds, so not at import

        try:
            # Left to itself, transformers takes only the file's vocabulary, and the rest from the class that is named.
            file = folder / "tokenizer.json"
            own = {"tokenizer_object": tokenizers.Tokenizer.from_file(str(file))} if file.exists() else {}
            tokenizer = cls(AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, **own))
            if sum(map(bool, tokenizer.token_bytes)) < LEAST_VOCABULARY:
                raise ValueError("it has no tokenizer.json, tokenizer.model or vocabulary")
            if (back := tokenizer.decode(tokenizer.encode(SAMPLE))).strip() != SAMPLE:
                raise ValueError(f"it gives {SAMPLE!r} back as {back!r}")
        except Exception as error:  # the loaders raise many kinds, bare Exception among them
            raise UserError(
                f"No usable tokenizer in {folder} ({error!s:.300}). "
                "Save the one that the model was trained with there, with tokenizer.save_pretrained()."
            ) from error
        return tokenizer

    def encode(self, text: str) -> list[int]:
        """Raw text, in which special tokens are read. It begins with one BOS token, if the model takes one."""
        return self.encode_rendered(text, raw=True)

    def encode_part(self, text: str) -> list[int]:
        """Text as it would stand inside an answer."""
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    def is_chat(self, raw: bool) -> bool:
        """Whether the model answers in a turn of its own. Otherwise it continues the text."""
        return not raw and bool(self.pretrained.chat_template)

    def encode_conversation(self, messages: Sequence[Message], raw: bool = False, think: bool = False) -> list[int]:
        return self.encode_rendered(self.render(messages, raw, think), raw)

    def render(self, messages: Sequence[Message], raw: bool, think: bool, tools: Sequence[Json] = ()) -> str:
        """Messages as text: through the chat template, or joined. Control tokens in them are escaped, unless raw."""
        turns = [{"role": each.role, "content": each.content, **getattr(each, "keys", {})} for each in messages]
        if not raw:
            tools = self._escape(tools)
            for turn in turns:
                turn |= {key: self._escape(turn[key], (turn["role"], key) == ("assistant", "content")) for key in turn}
        if self.is_chat(raw):
            return chat.render(self.pretrained, turns, think, list(tools), self.call_format)
        return chat.joined(as_plain_turns(turns, list(tools), GENERAL))

    @cached_property
    def call_format(self) -> CallFormat:
        return chat.call_format(self.pretrained)

    def encode_rendered(self, text: str, raw: bool) -> list[int]:
        tokens = self._encode_escaped(text) if MARK in text else self.encode_part(text)
        return tokens if self.is_chat(raw) or tokens[: len(self._opening)] == self._opening else self._opening + tokens

    def estimate_over(self, limit: int, text: str) -> int | None:
        """About how many tokens a text has, if its start alone has over `limit`.

        Tokenizing takes 150 times a text's size in memory. No number of characters is too many for every tokenizer,
        so ever longer starts are counted.
        """
        text, length = self._unescape(text), LONG_TEXT
        while length < len(text):
            if (count := len(self.encode_part(text[:length]))) > limit + CUT_TOKENS:
                return count * len(text) // length
            length *= 2
        return None

    def conversation_note(self, messages: Sequence[Message], raw: bool, think: bool = False) -> str | None:
        """Where the model wasn't given the conversation as one would expect, how it was."""
        if len(messages) > 1 and not self.is_chat(raw):
            how = f" continues the {len(messages)} messages as one text, with blank lines and no roles."
            if raw:
                return Notice(Setting("raw"), " skips the chat template, so the model", how)
            return f"This model has no chat template, so it{how}"
        if think and self.render(messages, raw, True) == self.render(messages, raw, False):
            return Notice(Setting("think"), " changes nothing here: only a reasoning model's template has that switch.")
        return None

    @cached_property
    def _opening(self) -> list[int]:
        """Only what the tokenizer puts before a text is added: a saved `add_eos_token` would end the prompt."""
        sample = self._backend.encode("a")
        return list(sample.ids[: [*sample.sequence_ids, 0].index(0)])  # a token that was added has no sequence id

    def _escape(self, data: Any, by_model: bool = False) -> Any:
        """A text, or each text in some JSON data."""
        if isinstance(data, dict):
            return {self._escape(key): self._escape(value) for key, value in data.items()}
        if isinstance(data, list | tuple):
            return [self._escape(item) for item in data]
        if not isinstance(data, str):
            return data
        data = HALF_A_CHARACTER.sub("\ufffd", data)  # JSON can spell one
        return self._control_pattern[by_model].sub(lambda typed: f"{MARK}{self._backend.token_to_id(typed[0])}.", data)

    def _unescape(self, text: str) -> str:
        return re.sub(rf"{MARK}(\d+)\.", lambda escaped: self._backend.id_to_token(int(escaped[1])), text)

    def _encode_escaped(self, text: str) -> list[int]:
        """Escaped control tokens become plain text, while the template's own stay special.

        The text is still encoded in one piece, since encoding its parts would add word marks at the joins.
        """
        encoding = self._backend.encode(text, add_special_tokens=False)
        controls, between, position = [], [], 0
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            # An unknown character is also given a special token's id.
            if token in self._control_tokens and self._control_tokens[token].content in text[start:end]:
                controls.append(token)
                between.append(text[position:start])
                position = end
        restored = MARK.join(map(self._unescape, [*between, text[position:]]))
        tokens = self._literal.encode(restored, add_special_tokens=False).ids
        gap, waiting = self._literal.token_to_id(MARK), iter(controls)
        return [next(waiting) if token == gap else token for token in tokens]

    @cached_property
    def _control_tokens(self) -> dict[int, Any]:
        """The special tokens, and tags such as <think> that the template writes but that aren't marked special."""
        template = str(self.pretrained.chat_template or "")
        return {
            token: added
            for token, added in self._backend.get_added_tokens_decoder().items()
            if added.special or (added.content[0] in "<[" and added.content in template)
        }

    @cached_property
    def _control_pattern(self) -> dict[bool, re.Pattern[str]]:
        """By whether the model wrote the text. Its own <think> is shown in its answers, and goes back as it came."""
        controls = sorted(self._control_tokens.values(), key=lambda added: -len(added.content))
        return {
            by_model: re.compile(
                "|".join(re.escape(each.content) for each in controls if vocabulary.is_hidden(each) or not by_model)
                or "(?!)"
            )
            for by_model in (False, True)
        }

    @cached_property
    def _literal(self) -> Any:
        """A copy that reads no control token, and has one token more, to hold the place of a real one."""
        literal = tokenizers.Tokenizer.from_str(self._backend.to_str())
        literal.add_special_tokens([added.content for added in self._control_tokens.values() if not added.special])
        literal.add_tokens([tokenizers.AddedToken(MARK, normalized=False)])
        literal.encode_special_tokens = True
        return literal

    @cached_property
    def token_bytes(self) -> list[bytes | None]:
        """The bytes that each id stands for in mid-text, a word mark being a space. None for a hidden token."""
        return vocabulary.token_bytes(self._backend)

    def bytes_of(self, token: int) -> bytes:
        """A hidden token has none, nor has an id by which a model pads its vocabulary."""
        return (self.token_bytes[token] if token < len(self.token_bytes) else None) or b""

    def special(self, token: int) -> str:
        """How a token that adds no text is spelled."""
        return "" if self.bytes_of(token) else self._backend.id_to_token(token) or ""

    def special_id(self, name: str) -> int | None:
        """The token of this name, if it is one that adds no text."""
        token = self._backend.token_to_id(name)
        return None if token is None or self.bytes_of(token) else int(token)

    def decode(self, tokens: Sequence[int], raw: bool = True) -> str:
        """The text that `stream` gives."""
        stream = self.stream(raw)
        return "".join(stream.add(token, last=place == len(tokens)) for place, token in enumerate(tokens, 1))

    def piece(self, token: int) -> str:
        """One token on its own, for showing a guess or an alternative."""
        try:
            return self.bytes_of(token).decode() or self.special(token)
        except UnicodeDecodeError:
            return "⟨part of a character⟩"

    def stream(self, raw: bool = True, after: Sequence[int] = ()) -> "TextStream":
        """`after` is the prompt. If that ends inside a character, the stream's text begins with the whole of it."""
        return TextStream(self, self.is_chat(raw), b"".join(map(self.bytes_of, after[-3:])))

    def largest_needed_id(self) -> int:
        """A model needs an embedding for each id up to this one. Unused added tokens may lie beyond."""
        try:
            greeting = self.encode_conversation([Message(role="user", content="Hi")])
        except UserError:  # the template is broken, but a raw prompt still works
            greeting = []
        ordinary = (token for token in self._backend.get_vocab(False).values() if self.token_bytes[token])
        return max([*greeting, *ordinary])

    def agrees_with(self, other: Self) -> bool:
        """Whether ids mean the same in both. Fine-tuning often adds or renames a few special tokens."""
        smaller, larger = sorted((self._backend.get_vocab(), other._backend.get_vocab()), key=len)
        return sum(larger.get(piece) == token for piece, token in smaller.items()) >= 0.99 * len(smaller)


class TextStream:
    """Turns tokens into text as they come, holding back a character until all its bytes are in."""

    def __init__(self, tokenizer: Tokenizer, begins_text: bool, before: bytes) -> None:
        """A chat's answer begins a text, where a word mark may stand for no space. A continuation doesn't."""
        self._tokenizer, self._at_start = tokenizer, begins_text
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._decoder.decode(before)

    def add(self, token: int, last: bool = False) -> str:
        spelled = self._tokenizer.bytes_of(token)
        if self._at_start and spelled:
            self._at_start = False
            if spelled.startswith(b" "):
                alone = self._tokenizer.pretrained.backend_tokenizer.decode([token])
                spelled = b" " * (len(alone) - len(alone.lstrip(" "))) + spelled.lstrip(b" ")
        return self._decoder.decode(spelled, final=last)
