"""A draft model with another tokenizer than the target's (after Timor et al., arXiv 2502.05202).

The two vocabularies meet in bytes. The draft gets the conversation through its own chat template, and
each of the target's tokens as the one token of its own with the same bytes, or else as the fewest that
spell them. It guesses only among the tokens that both have. Its logits for those are the distribution
that guesses are drawn from and judged by, so rejection sampling stays exact.
"""

from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np

from core.backends.base import Logits
from core.backends.blocks import BLOCK
from core.decoding.answer import Answer
from core.drafters.draft_model import NEVER, DraftModel
from core.errors import UserError
from core.models.pair import Pair
from core.models.tokenizer import Tokenizer

SPELLING_ROOM = 2  # the draft's tokens for each of the target's; past that it looks back only so far


class Bridge:
    """From the target's tokens to the draft's, and back."""

    def __init__(self, target: Tokenizer, draft: Tokenizer, stops: frozenset[int], sizes: tuple[int, int]) -> None:
        """`sizes` are the widths of the target's and the draft's logits."""
        self._bytes, self._size = target.token_bytes[: sizes[0]], sizes[0]
        # Of two tokens with the same bytes, the later is the ordinary one, and the earlier a byte fallback.
        self._own = {piece: token for token, piece in enumerate(draft.token_bytes[: sizes[1]]) if piece}
        ordinary = {piece: token for token, piece in enumerate(self._bytes) if piece}
        shared = {token: self._own[piece] for piece, token in ordinary.items() if piece in self._own}
        if (end := draft.pretrained.eos_token_id) is not None and end < sizes[1]:
            shared |= {stop: end for stop in stops if stop < sizes[0]}
        self._theirs, self._ours = (np.array(list(side), np.intp) for side in (shared, shared.values()))
        self.spell: Callable[[int], list[int]] = cache(self._spell)

    def for_target(self, logits: Logits) -> Logits:
        mapped = np.full(self._size, NEVER, np.float32)
        mapped[self._theirs] = logits[self._ours]
        return mapped

    def _spell(self, token: int) -> list[int]:
        """Longest pieces first. What the draft can't spell, such as a special token, it gets as a line break."""
        rest, spelled = (self._bytes[token] if token < len(self._bytes) else None) or b"", []
        while rest:
            length = next((length for length in range(len(rest), 0, -1) if rest[:length] in self._own), 0)
            spelled += [self._own[rest[:length]]] if length else []
            rest = rest[length or 1 :]
        return spelled or [self._own.get(b"\n", 0)]


_bridge = lru_cache(maxsize=4)(Bridge)


class ForeignDraft(DraftModel):
    def __init__(self, pair: Pair, answer: Answer) -> None:
        assert pair.draft and pair.draft_tokenizer
        sizes = pair.target.vocabulary, pair.draft.vocabulary
        self._tokenizer = pair.draft_tokenizer
        self._bridge = _bridge(pair.tokenizer, pair.draft_tokenizer, pair.stop_tokens, sizes)
        super().__init__(pair, answer)

    @classmethod
    def serves(cls, pair: Pair, answer: Answer) -> bool:
        return pair.draft is not None and pair.draft_tokenizer is not None

    def _prompt(self) -> list[int]:
        # Where the target continues the text, so must the draft.
        messages, raw = self.answer.prompt.messages, not self.pair.tokenizer.is_chat(self.answer.settings.raw)
        try:
            own = self._tokenizer.encode_conversation(messages, raw, False) if messages else []
        except UserError:  # its template refuses what the target's took
            own = []
        return [token for token in own if token < self._model.vocabulary] or super()._prompt()

    def _longest_text(self) -> int:
        return self._prompt_length + SPELLING_ROOM * (self.answer.capacity - self.answer.prompt_length) + BLOCK

    def _spell(self, token: int) -> list[int]:
        return self._bridge.spell(token)

    def _for_target(self, logits: Logits) -> Logits:
        return self._bridge.for_target(logits)
