"""Guessing with a small model, whose KV cache follows the text through rejections."""

import numpy as np

from core.backends.base import Feed, Logits
from core.backends.blocks import BLOCK, prefix_keys
from core.decoding.answer import Answer
from core.decoding.sampling import distribution
from core.decoding.tree import Node
from core.decoding.work import StepOutput, Work, prefill
from core.drafters.drafter import Drafter
from core.errors import Notice, Setting
from core.models.pair import Pair

NEVER = -1e4  # the logit of a token that the draft lacks; finite, so that no sum of them is undefined
OPENING = 8  # a shortened text keeps its first tokens, on which attention leans heavily
LONGEST_CATCH_UP = 24  # a draft that lags by more tokens than this prefills them


class DraftModel(Drafter):
    """Gives its logits for any node of a tree, at the price of a pass."""

    name = "model"
    label = "the draft model"
    unserved = Notice("No draft model is loaded. Give one with ", Setting("draft"), ".")

    def __init__(self, pair: Pair, answer: Answer) -> None:
        super().__init__(pair, answer)
        assert pair.draft
        self._model, self._vocabulary = pair.draft, pair.target.vocabulary
        self.token_ids = self._prompt()  # the answer so far, in the draft's own tokens
        self._prompt_length = len(self.token_ids)
        self.peak_length = 0  # of the cache in the last round, before its rollback
        self._followed = answer.prompt_length  # how much of the answer `token_ids` stands for
        self._skipped = 0  # tokens after the opening that the draft never sees
        self._slots: dict[Node, int] = {}  # of the nodes fed in this round
        self.cache = self._model.open(min(self._longest_text(), self._model.max_context), exact=False, reserved=0)

    @classmethod
    def serves(cls, pair: Pair, answer: Answer) -> bool:
        return pair.draft is not None and pair.draft_tokenizer is None

    @staticmethod
    def narrate(text: str, match: int) -> str:
        return f"The draft model guessed {text}{', and lookup agreed' if match else ''}."

    @property
    def lag(self) -> int:
        """How far it is behind the answer, between rounds."""
        self._follow()
        return len(self.token_ids) - self._skipped - self.cache.length

    def begin(self) -> None:
        # Rejection sampling's text depends on what is drafted, so its draft always starts afresh.
        if self.answer.settings.same_text:
            reused = min(self.answer.cached_tokens, self.cache.capacity, len(self.token_ids) - 2)
            self.cache.reuse(prefix_keys(self.answer.owner, self.token_ids[: max(0, reused)]))

    def has_cached(self, node: Node) -> bool:
        return node in self._slots

    def has_room_for(self, node: Node) -> bool:
        depth = sum(len(self._spell(guess.token)) for guess in node.path)
        return depth <= BLOCK and len(self.token_ids) - self._skipped + depth <= self.cache.capacity

    def look_back(self, tokens: int) -> None:
        """Start over, seeing only this many of the text's tokens so far."""
        self._skipped = max(0, len(self.token_ids) - max(tokens, OPENING + 1))
        reserved = self._model.pool.tables[self.cache].reserved * BLOCK
        self.cache.close()  # its first blocks may be shared
        self.cache = self._model.open(self.cache.capacity, False, reserved)

    def catch_up(self) -> Work[None]:
        """Before a round: make room for its guesses, and prefill any long stretch as a step of its own."""
        self._follow()
        if min(len(self.token_ids) + BLOCK // 2, self._longest_text()) - self._skipped > self.cache.capacity:
            self.look_back((self.cache.capacity - BLOCK // 2) // 2)
        if self.lag > LONGEST_CATCH_UP:
            yield from prefill(self.cache, self._lagging_tokens()[:-1], "draft_prefill")
            self._offer_blocks()
            yield StepOutput("draft_prefill")

    def forward(self, nodes: list[Node], width: int = 0) -> Work[list[Logits]]:
        """The logits after each node, in one pass. A node's parent is in the cache, or comes before it."""
        if nodes[0].parent and not self._model.can_branch:
            self.cache.keep(self._slots[nodes[0].parent])
        first, tokens, parents, ends = self.cache.length, list[int](), list[int](), list[int]()
        for node in nodes:
            spelled = self._spell(node.token) if node.parent else self._lagging_tokens()
            slots = range(first + len(tokens), first + len(tokens) + len(spelled))
            tokens += spelled
            parents += [self._slots[node.parent] if node.parent else first - 1, *slots[:-1]]
            ends.append(len(tokens))
            self._slots[node] = slots[-1]
        rows = yield Feed(self.cache, tokens, len(tokens) - ends[0] + 1, parents=parents, width=width)
        return [self._for_target(rows[end - ends[0]]) for end in ends]

    def draw(self, parent: Node, logits: Logits) -> Node:
        """A guess that is sampled as the target's tokens are, with the same settings."""
        text = self.answer.token_ids + [guess.token for guess in parent.path]
        logits = self.answer.constraints.steer(logits, text)
        q = distribution(logits, text, self.answer.settings)
        return Node(self.answer.rule.draw(q, len(text)), parent, self.name, drawn_from=q, logits=logits)

    def accept(self, last: Node) -> None:
        """Forget the guesses that weren't kept."""
        self.peak_length = self.cache.length
        deepest: Node | None = last
        while deepest and deepest not in self._slots:
            deepest = deepest.parent
        if deepest:
            self.cache.keep(self._slots[deepest])
        self._slots = {}

    def close(self) -> None:
        self._offer_blocks()
        self.cache.close()

    def _offer_blocks(self) -> None:
        if not (self._skipped or self._slots):  # so its cache holds a start of the text, and nothing else
            self._model.pool.cache(self.cache, prefix_keys(self.answer.owner, self.token_ids[: self.cache.length]))

    def _follow(self) -> None:
        self.token_ids += [own for token in self.answer.token_ids[self._followed :] for own in self._spell(token)]
        self._followed = len(self.answer.token_ids)

    def _lagging_tokens(self) -> list[int]:
        return (self.token_ids[:OPENING] + self.token_ids[OPENING + self._skipped :])[self.cache.length :]

    # A draft with another tokenizer overrides these four.

    def _prompt(self) -> list[int]:
        return [own for token in self.answer.token_ids[: self.answer.prompt_length] for own in self._spell(token)]

    def _longest_text(self) -> int:
        return self.answer.capacity

    def _spell(self, token: int) -> list[int]:
        """One of the target's tokens, as one or more of the draft's."""
        return [token if token < self._model.vocabulary else 0]  # vocabularies may be padded unequally

    def _for_target(self, logits: Logits) -> Logits:
        lacking = self._vocabulary - len(logits)
        return np.pad(logits, (0, lacking), constant_values=NEVER) if lacking > 0 else logits[: self._vocabulary]
