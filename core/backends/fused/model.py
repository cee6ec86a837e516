"""The fused pass as a `LanguageModel`. It holds the KV cache, and checks all that the pass trusts."""

import math
from functools import partial
from itertools import accumulate, groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from core.backends.base import PREFILL_CHUNK, Feed, LanguageModel, Logits, Sequence, usual_pool
from core.backends.blocks import BLOCK
from core.backends.fused import weights
from core.backends.fused.arrays import KEYS, VALUES, Activations, Cache, ForwardBatch, aligned
from core.backends.fused.forward import forward
from core.backends.fused.jit import entry_point
from core.backends.fused.team import run_together

MAX_ROWS = PREFILL_CHUNK + BLOCK  # in one call; the sums of more would leave the first-level cache
SPAN_QUERIES = 32  # likewise, for their scores in the second level
_indices = partial(np.array, dtype=np.int64)


class TokenRow(NamedTuple):
    sequence: Sequence
    token: int
    slot: int
    position: int
    masked: list[int]
    is_wanted: bool


class FusedModel(LanguageModel):
    can_branch = True
    prefill_unit = 1

    def __init__(self, folder: Path, max_context: int, threads: int, code_cache: Path) -> None:
        self._weights = stored = weights.load(folder)
        self.vocabulary, self.max_context, self.threads = len(stored.embeddings), max_context, threads
        angles = np.arange(max_context, dtype=np.float32)[:, None] * stored.frequencies
        self._rope = np.hstack([np.cos(angles), np.sin(angles)])
        self.pool = usual_pool(max_context)
        shape = (len(stored.has_rope), stored.kv_heads, 2, 2 * len(stored.frequencies), BLOCK)
        self._cache: Cache = aligned((self.pool.end, *shape), np.uint16)
        self.cache_bytes_per_token = self._cache[0].nbytes // BLOCK
        self._forward = entry_point(forward, code_cache)

    def commit_branch(self, sequence: Sequence, slots: list[int], position: int) -> None:
        table = self.pool.blocks(sequence, sequence.length)
        for to, slot in enumerate(slots, position):
            origin, copy = self._cache[table[slot // BLOCK]], self._cache[table[to // BLOCK]]
            copy[:, :, KEYS, :, to % BLOCK] = origin[:, :, KEYS, :, slot % BLOCK]
            copy[:, :, VALUES, to % BLOCK :: BLOCK] = origin[:, :, VALUES, slot % BLOCK :: BLOCK]

    def forward(self, feeds: list[Feed]) -> list[Logits]:
        if len({feed.sequence for feed in feeds}) < len(feeds):
            raise ValueError("A pass feeds each sequence once.")
        rows = [row for feed in feeds for row in self._rows(feed)]
        for feed in feeds:
            self.pool.blocks(feed.sequence, feed.sequence.length + len(feed.tokens))
        for feed in feeds:  # only now, so that a refused pass or a full cache changes no sequence
            feed.sequence.extend(feed)
        parts = [self._run(rows[start : start + MAX_ROWS]) for start in range(0, len(rows), MAX_ROWS)]
        logits = parts[0] if len(parts) == 1 else np.concatenate(parts or [np.empty(0, np.float32)])
        ends = accumulate(feed.logits_to_keep for feed in feeds)
        return [logits[end - feed.logits_to_keep : end] for feed, end in zip(feeds, ends, strict=True)]

    def _rows(self, feed: Feed) -> list[TokenRow]:
        """Compiled code checks no bounds, so whatever it will use as an index is checked here."""
        sequence, count = feed.sequence, len(feed.tokens)
        if sequence not in self.pool.tables or sequence.length < 0:
            raise ValueError("The sequence is closed, or another model's.")
        if not 1 <= feed.logits_to_keep <= count or len(feed.parents or feed.tokens) != count:
            raise ValueError(f"A feed of {count} tokens needs as many parents, and 1 to {count} rows of logits.")
        if not all(0 <= token < self.vocabulary for token in feed.tokens):
            raise ValueError(f"Token ids must be from 0 to {self.vocabulary - 1}.")
        if not all(-1 <= parent < slot for slot, parent in enumerate(feed.parents or [], sequence.length)):
            raise ValueError("A token must follow an earlier one.")
        extended, rows = Sequence(self, sequence.capacity, length=sequence.length, parents=dict(sequence.parents)), []
        for token, slot in zip(feed.tokens, extended.extend(feed), strict=True):
            on_trunk, branch = extended.branch(slot)
            if on_trunk + len(branch) > min(sequence.capacity, self.max_context):
                raise ValueError("More tokens than the sequence reserved.")
            masked = [other for other in range(on_trunk, slot) if other not in branch]
            is_wanted = slot >= extended.length - feed.logits_to_keep
            rows.append(TokenRow(sequence, token, slot, on_trunk + len(branch) - 1, masked, is_wanted))
        return rows

    def _run(self, rows: list[TokenRow]) -> Logits:
        spans = self._spans(rows)
        tables = [self.pool.blocks(span[0].sequence, span[-1].slot + 1) for span in spans]
        longest = max(map(len, tables))
        batch = ForwardBatch(
            slots=_indices([row.slot for row in rows]),
            masked=_indices([slot for row in rows for slot in row.masked]),
            masked_starts=_indices([0, *accumulate(len(row.masked) for row in rows)]),
            span_starts=_indices([0, *accumulate(map(len, spans))]),
            blocks=_indices([table + [0] * (longest - len(table)) for table in tables]),
            rope=self._rope[[row.position for row in rows]],
            rows=np.arange(len(rows), dtype=np.int64),
            wanted=_indices([place for place, row in enumerate(rows) if row.is_wanted]),
        )
        activations = Activations.of(self._weights, self._cache, batch, [row.token for row in rows], self.threads)
        run_together(self.threads, self._forward, self._weights, self._cache, batch, activations)
        return activations.logits[:, : self.vocabulary]

    def _spans(self, rows: list[TokenRow]) -> list[list[TokenRow]]:
        """Long, so that rows share their keys, but enough of them to give each thread two tasks."""
        least = math.ceil(2 * self.threads / self._weights.kv_heads)
        size = max(1, min(SPAN_QUERIES // self._weights.group, math.ceil(len(rows) / least)))
        runs = [list(run) for _, run in groupby(rows, lambda row: row.sequence)]
        return [run[start : start + size] for run in runs for start in range(0, len(run), size)]
