"""A loaded target and draft, with all that a race needs to know of them."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol, cast

from core.backends.base import LanguageModel
from core.conversation import Message, PromptLike, as_messages
from core.errors import Setting, TooLongError, UserError
from core.models.costs import Costs
from core.models.setup import Setup
from core.models.spec import PairSpec
from core.models.tokenizer import Tokenizer


class Phrasing(Protocol):
    """The settings that decide how a conversation is put to a model."""

    raw: bool
    system: str | None
    think: bool


class EncodedPrompt(NamedTuple):
    tokens: list[int]
    messages: tuple[Message, ...] = ()  # what they were made from, with the system message
    is_continued: bool = True  # the answer goes on from its text, and doesn't begin a turn


@dataclass(frozen=True)
class Pair:
    target: LanguageModel
    draft: LanguageModel | None
    tokenizer: Tokenizer
    stop_tokens: frozenset[int]
    setup: Setup
    costs: Costs = field(default_factory=Costs)
    spec: PairSpec = field(default_factory=PairSpec)
    draft_tokenizer: Tokenizer | None = None  # only where it isn't the target's
    repetition_penalty: float = 1.0  # the target's own, from its generation_config.json
    variants: dict[str, "Pair"] = field(default_factory=dict)  # those that a duel has loaded, by name
    generation_config: Mapping[str, Any] = field(default_factory=dict)  # the target's

    @property
    def stop_texts(self) -> tuple[str, ...]:
        """The target's own, which apply unless others are given."""
        texts = self.generation_config.get("stop_strings") or ()
        return (texts,) if isinstance(texts, str) else tuple(filter(None, texts))

    def encode_prompt(
        self, prompt: PromptLike | list[int], settings: Phrasing, tools: Sequence[dict[str, Any]] = ()
    ) -> EncodedPrompt:
        """The one way in for a prompt: messages, then text, then tokens. Token ids are taken as they are."""
        if isinstance(prompt, list) and prompt and all(type(token) is int for token in prompt):
            tokens = cast(list[int], prompt)
            if not 0 <= min(tokens) <= max(tokens) < self.target.vocabulary:
                raise UserError(f"Each token id of a prompt must be from 0 to {self.target.vocabulary - 1:,}.")
            self._check_length(len(tokens))
            return EncodedPrompt(tokens)
        tokenizer, raw, limit = self.tokenizer, settings.raw, self.target.max_context

        # 1. Messages. A template marks each turn with a token at least.
        if isinstance(prompt, list | tuple) and tokenizer.is_chat(raw):
            self._check_length(len(prompt), "at least ", len(prompt))
        may_be_blank = raw or not isinstance(prompt, str)  # programs send such turns, but a blank question is a slip
        messages = as_messages(cast(PromptLike, prompt), settings.system, may_be_blank, with_tools=True)
        turns = sum(message.role == "user" for message in messages)

        # 2. Text. A huge one is refused before the template, which may only trim turns and drop earlier thoughts.
        kept = "".join(message.content.strip() for message in messages if message.role != "assistant")
        if tokenizer.estimate_over(limit, kept):
            everything = "".join(message.content for message in messages)
            self._check_length(tokenizer.estimate_over(limit, everything), "about ", turns)
        text = tokenizer.render(messages, raw, settings.think, tools)
        self._check_length(tokenizer.estimate_over(limit, text), "about ", turns)

        # 3. Tokens.
        if not (tokens := tokenizer.encode_rendered(text, raw)):
            raise UserError("The prompt is empty, or has no characters that this model knows. Type some text.")
        self._check_length(len(tokens), turns=turns)
        return EncodedPrompt(tokens, messages, raw or (messages[-1].role == "assistant" and bool(messages[-1].content)))

    def encode(
        self, prompt: PromptLike, raw: bool = False, think: bool = False, system: str | None = None
    ) -> list[int]:
        return self.encode_prompt(prompt, SimpleNamespace(raw=raw, think=think, system=system)).tokens

    def _check_length(self, tokens: int | None, roughly: str = "", turns: int = 1) -> None:
        """A prompt must leave room for an answer."""
        context, limit = self.target.max_context, self.setup.target.context_limit
        if tokens is None or tokens < context:
            return
        what = "The prompt" if turns <= 1 else f"With turn {turns:,}, the conversation"
        fix = "Shorten the prompt" if turns <= 1 else "Drop or shorten some turns"
        said = f"{what} takes {roughly}{tokens:,} tokens, and the context holds {context:,} tokens with the answer"
        if limit and limit <= context:
            raise TooLongError(f"{said}, which is the model's own limit. {fix}.")
        up_to = f", up to the model's own limit of {limit:,}." if limit else " if the model allows more."
        raise TooLongError(f"{said}. {fix}, or raise ", Setting("max_context"), up_to)

    def tokens_before_last_message(self, messages: tuple[Message, ...], settings: Phrasing) -> int:
        one, other = (
            self.tokenizer.encode_conversation(
                (*messages[:-1], Message(role=messages[-1].role, content=text)), settings.raw, settings.think
            )
            for text in "az"
        )
        return sum(takewhile(bool, map(operator.eq, one, other)))
