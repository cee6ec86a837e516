"""A text being generated, and when it must stop."""

from typing import Literal

from core.backends.base import Logits
from core.decoding.constraints import Constraints
from core.decoding.grammar import Grammar
from core.decoding.logprobs import TokenLogprobs, token_logprobs
from core.decoding.rules import Coupled, Rejection
from core.decoding.sampling import distribution
from core.decoding.schema import json_rule
from core.decoding.settings import DecodingSettings
from core.decoding.transcript import Transcript
from core.decoding.tree import Node
from core.models.pair import EncodedPrompt, Pair

FinishReason = Literal["eos", "stop", "length", "context", "stopped"]


class Answer:
    def __init__(
        self,
        pair: Pair,
        prompt: EncodedPrompt,
        settings: DecodingSettings,
        owner: str | None = None,
        grammar: str | None = None,
    ) -> None:
        """`grammar` is for tool calls, in llguidance's Lark. It stands in for that of the settings' schema."""
        self.token_ids = list(prompt.tokens)  # the prompt and the tokens kept so far; never a rejected guess
        self.prompt, self.prompt_length = prompt, len(prompt.tokens)
        self.owner = owner  # whose earlier texts it may draw on; with None, nobody's
        self.cached_tokens = 0  # of the prompt, which needed no prefill
        self.settings = settings.for_pair(pair)
        lark = grammar or (settings.schema is not None and f"start: {json_rule(settings.schema)}")
        self.grammar = Grammar(pair, prompt, lark, settings.think, "tools" if grammar else "schema") if lark else None
        self.thought_end = self.grammar.thought_end if self.grammar else ""  # the tag after which the grammar holds
        # Only a stop token can follow a grammar's end, and the model's own stop texts would cut it short.
        self.stop_tokens = frozenset[int]() if settings.ignore_eos and not lark else pair.stop_tokens
        own_stops = () if settings.ignore_eos or lark else pair.stop_texts
        self.rule = Coupled(settings.seed) if settings.rule == "coupled" else Rejection(settings.seed)
        self.capacity = min(self.prompt_length + settings.max_new_tokens, pair.target.max_context)
        self.constraints = Constraints(pair, settings, self.grammar, self.prompt_length, self.capacity)
        self.transcript = Transcript(pair.tokenizer, prompt, settings.stop or own_stops)
        self.logprobs: list[TokenLogprobs] | None = None if settings.logprobs is None else []
        self.prompt_logprobs: list[TokenLogprobs | None] | None = None if settings.prompt_logprobs is None else [None]
        self._tokenizer = pair.tokenizer
        self.finish_reason: FinishReason | None = None

    @property
    def output_ids(self) -> list[int]:
        return self.token_ids[self.prompt_length :]

    @property
    def room(self) -> int:
        return self.capacity - len(self.token_ids)

    def choose(self, logits: Logits, *guesses: Node) -> int:
        """Add the next token, given the target's logits: a guess if the rule keeps one, or else the target's own."""
        p = distribution(self.constraints.apply(logits, self.token_ids), self.token_ids, self.settings)
        position = len(self.token_ids)
        # Only rejection sampling looks at the guess, and its trees are chains.
        token = self.rule.judge(guesses[0], p, position) if guesses else self.rule.draw(p, position)
        if self.logprobs is not None:  # before its text, which another thread may hand out at once
            self.logprobs.append(token_logprobs(logits, token, self.settings.logprobs or 0, self._tokenizer))
        return self._add(token)

    def score_prompt(self, start: int, rows: Logits) -> None:
        """Given the logits after each of the prompt's tokens from `start` on. A preempted request gives them again."""
        scored, top = self.prompt_logprobs or [], self.settings.prompt_logprobs or 0
        for position in range(len(scored), min(start + len(rows) + 1, self.prompt_length)):
            scored.append(token_logprobs(rows[position - start - 1], self.token_ids[position], top, self._tokenizer))

    def _add(self, token: int) -> int:
        self.token_ids.append(token)
        if self.grammar and token not in self.stop_tokens:
            self.grammar.add(token)
        if token in self.stop_tokens:
            self.finish_reason = "eos"
        elif len(self.token_ids) - self.prompt_length == self.settings.max_new_tokens:
            self.finish_reason = "length"
        elif self.room == 0:
            self.finish_reason = "context"
        self.transcript.add(token, last=self.finish_reason is not None)
        if self.transcript.reached_stop:
            self.finish_reason = "stop"
        return token
