"""A model without a KV cache, to show what the cache buys."""

from contextlib import closing

from core.backends.base import Feed, LanguageModel, Logits, Sequence, usual_pool


class Uncached(LanguageModel):
    """Prefills its whole text again in every pass."""

    def __init__(self, model: LanguageModel) -> None:
        self._model, self.pool = model, usual_pool(model.max_context)  # of which no block is ever taken
        self._texts: dict[Sequence, tuple[list[int], Sequence]] = {}  # each with the cache that it is prefilled into
        self.vocabulary, self.max_context, self.cache_bytes_per_token = model.vocabulary, model.max_context, 0
        self.prefill_chunk = model.max_context  # each chunk would prefill those before it again

    def open(self, capacity: int, exact: bool = True, reserved: int | None = None) -> Sequence:
        sequence = Sequence(self, capacity, exact)
        self._texts[sequence] = [], self._model.open(capacity, exact=False)
        return sequence

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        if sequence in self._texts:
            self._texts.pop(sequence)[1].close()

    def forward(self, feeds: list[Feed]) -> list[Logits]:
        logits = []
        for feed in feeds:
            text, cache = self._texts[feed.sequence]
            text[feed.sequence.length :] = feed.tokens
            feed.sequence.length = len(text)
            cache.roll_back(0)
            logits += self._model.forward([Feed(cache, list(text), feed.logits_to_keep, is_prompt=True)])
        return logits


def read_afresh(model: LanguageModel, text: list[int], rows: int) -> Logits:
    with closing(model.open(len(text), exact=False)) as sequence:
        return model.forward([Feed(sequence, text, rows, is_prompt=True)])[0]
