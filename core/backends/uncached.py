"""A model without a KV cache, to show what the cache buys."""

from contextlib import closing
from weakref import WeakKeyDictionary

from core.backends.base import Feed, LanguageModel, Logits, Sequence


class Uncached(LanguageModel):
    """Prefills its whole text again in every pass. It writes no block to keep, so its answers must have no owner."""

    def __init__(self, model: LanguageModel) -> None:
        self._model, self.pool = model, model.pool  # a pass borrows the blocks that its sequence reserved
        self._texts: WeakKeyDictionary[Sequence, list[int]] = WeakKeyDictionary()
        self.vocabulary, self.max_context, self.cache_bytes_per_token = model.vocabulary, model.max_context, 0
        self.prefill_chunk = model.max_context  # each chunk would prefill those before it again

    def forward(self, feeds: list[Feed]) -> list[Logits]:
        for feed in feeds:
            self._texts.setdefault(feed.sequence, [])[feed.sequence.length :] = feed.tokens
            feed.sequence.extend(feed)
        return [read_afresh(self._model, self._texts[feed.sequence], feed.logits_to_keep) for feed in feeds]


def read_afresh(model: LanguageModel, text: list[int], rows: int) -> Logits:
    """The last rows of logits, from one prefill of the whole text."""
    with closing(model.open(len(text), exact=False, reserved=0)) as sequence:
        return model.forward([Feed(sequence, text, rows, is_prompt=True)])[0]
