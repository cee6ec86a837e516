"""A compiled model whose KV cache is one preallocated pool of blocks."""

import math
from collections import defaultdict, deque
from itertools import accumulate
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from core.backends.base import Feed, LanguageModel, Logits, Sequence, UnsupportedError, usual_pool
from core.backends.blocks import BLOCK
from core.backends.openvino.copy_on_write import BRANCH_BLOCKS, BRANCHES, CopyOnWrite, Layout, Pool, SequenceSlot, Span
from core.backends.openvino.openvino_core import openvino_core

# Dummies, which write to blocks that are never handed out.
PADDING = Span([0], 0, [0])
LONG_PADDING = Span([0, 0], 0, [0])
SPARE_ROW = Span([0], 0, [1])
SPARE_BLOCKS = 2
RESERVED_BLOCKS = SPARE_BLOCKS + BRANCHES * BRANCH_BLOCKS


class PagedModel(LanguageModel):
    def __init__(self, graph: ov.Model, properties: dict[str, Any], max_context: int) -> None:
        try:
            compiled = openvino_core().compile_model(graph, "CPU", properties)
        except RuntimeError as error:
            raise UnsupportedError("OpenVINO refused the tuned settings") from error
        self.request = compiled.create_infer_request()
        self.threads = int(compiled.get_property("INFERENCE_NUM_THREADS"))
        self._paddable = any(port.any_name == "attention_rows" for port in graph.inputs)
        self.pool = usual_pool(max_context, first=RESERVED_BLOCKS)
        self.vocabulary = graph.output(0).partial_shape[-1].get_length()
        self.max_context = max_context
        self.exact_needs_two_rows = False  # some matrix kernels round a lone row in their own way
        self.least_width = 1  # and some take longer over it than over two rows
        self._arrays = self._allocate(compiled)  # OpenVINO doesn't keep shared memory alive
        self._branches = CopyOnWrite(self._arrays, SPARE_BLOCKS, can_repeat=self._paddable)
        self.cache_bytes_per_token = sum(pool[:, 0].nbytes for pool in self._arrays) // BLOCK
        self.can_branch = all(pool.ndim == 5 and pool.shape[3] == BLOCK for pool in self._arrays)

    def commit_branch(self, sequence: Sequence, slots: list[int], position: int) -> None:
        self._branches.commit_branch(sequence, slots, position, self.pool.blocks(sequence, position + len(slots)))

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        self._branches.release(sequence)

    def forward(self, feeds: list[Feed]) -> list[Logits]:
        decoded = iter(self._decode([feed for feed in feeds if not feed.is_prompt]))
        return [self._prefill(feed) if feed.is_prompt else next(decoded) for feed in feeds]

    def _allocate(self, compiled: ov.CompiledModel) -> list[Pool]:
        """One array for all the layers' keys and values that have the same shape."""
        groups: dict[tuple[tuple[int, ...], np.dtype[Any]], list[str]] = defaultdict(list)
        for port in compiled.inputs:
            if "_cache." in port.any_name:
                block = tuple(size.get_length() for size in list(port.partial_shape)[1:])
                groups[block, port.element_type.to_dtype()].append(port.any_name)
        pools = []
        for (block, dtype), names in groups.items():
            pools.append(_lazy_zeros([len(names), self.pool.end, *block], dtype))
            for name, layer in zip(names, pools[-1], strict=True):
                self.request.set_tensor(name, ov.Tensor(layer, shared_memory=True))
        return pools

    def _prefill(self, feed: Feed) -> Logits:
        """Joined form: the tokens as one span. Fastest for many tokens, but it rounds in its own way."""
        sequence, slots = feed.sequence, feed.sequence.extend(feed)
        if sequence.length > sequence.capacity:
            raise ValueError("More tokens than the sequence reserved.")
        self._branches.overwritten(sequence, slots.start)
        span = Span(feed.tokens, slots.start, self.pool.blocks(sequence, slots.stop))
        return self._infer([span], list(range(len(slots)))[-feed.logits_to_keep :])

    def _decode(self, feeds: list[Feed]) -> list[Logits]:
        """Split form: each token a span of its own, so that it is computed as if it came alone."""
        if not feeds:
            return []
        waiting: deque[tuple[SequenceSlot, int]] = deque()
        wanted: list[int] = []
        for feed in feeds:
            waiting += zip(
                (SequenceSlot(feed.sequence, slot) for slot in feed.sequence.extend(feed)), feed.tokens, strict=True
            )
            wanted += range(len(waiting) - feed.logits_to_keep, len(waiting))
        exact = self._paddable and any(feed.sequence.exact for feed in feeds)
        widest = self.exact_width if exact and self.exact_width else math.inf  # wider passes are cut up
        share = math.ceil(len(waiting) / max(1, math.ceil(len(waiting) / widest)))  # of the rows, for each pass
        hinted = sum(max(feed.width, len(feed.tokens)) for feed in feeds)
        parts: list[Logits] = []
        while waiting:
            layout = Layout()
            while waiting and len(layout.spans) < share:
                row, token = waiting[0]
                blocks = self.pool.blocks(row.sequence, min(row.slot + 1, row.sequence.capacity))
                if not self._branches.add(layout, row, token, blocks):
                    break
                waiting.popleft()
            is_whole = not (parts or waiting) and hinted <= widest
            parts.append(self._infer_layout(layout, hinted if is_whole else 0, exact))
        logits = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if len(wanted) < len(logits):
            logits = logits[wanted]
        return np.split(logits, list(accumulate(feed.logits_to_keep for feed in feeds[:-1])))

    def _infer_layout(self, layout: Layout, hinted_width: int, exact: bool) -> Logits:
        rows = len(layout.spans)
        width = max(rows, hinted_width, self.least_width, 2 * (exact and self.exact_needs_two_rows))
        extra = list(layout.repeats)
        if exact and (lacking := self.threads - width - len(extra)) > 0:  # see `graph._pad_attention`
            extra.append((0, PADDING if lacking == 1 else LONG_PADDING))
        logits = self._infer(layout.spans + [SPARE_ROW] * (width - rows), list(range(width)), extra, rows)
        self._branches.save(layout)
        return logits

    def _infer(
        self, spans: list[Span], wanted: list[int], extra: list[tuple[int, Span]] | None = None, rows: int | None = None
    ) -> Logits:
        """`extra` spans repeat a row for attention alone. Of the `wanted` logits, the first `rows` are returned."""
        tokens = [token for span in spans for token in span.tokens]
        positions = [span.past + offset for span in spans for offset in range(len(span.tokens))]
        attended = [*spans, *(span for _, span in extra or [])]
        inputs = {
            "input_ids": np.array(tokens, np.int64),
            "position_ids": np.array(positions, np.int64),
            "max_context_len": np.array(max(span.past + len(span.tokens) for span in attended), np.int32),
            "past_lens": np.array([span.past for span in attended], np.int32),
            "subsequence_begins": np.cumsum([0, *(len(span.tokens) for span in attended)], dtype=np.int32),
            "block_indices_begins": np.cumsum([0, *(len(span.blocks) for span in attended)], dtype=np.int32),
            "block_indices": np.array([block for span in attended for block in span.blocks], np.int32),
            "logit_rows": np.array(wanted, np.int32),
        }
        if self._paddable:
            repeated = [row for row, span in extra or [] for _ in span.tokens]
            inputs["real_rows"] = np.arange(len(tokens), dtype=np.int32)
            inputs["attention_rows"] = np.array([*range(len(tokens)), *repeated], np.int32)
        for name, value in inputs.items():
            self.request.set_tensor(name, ov.Tensor(value))
        self.request.infer(share_outputs=True)
        return np.array(self.request.get_output_tensor(0).data[:rows, 0])


def _lazy_zeros(shape: list[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Zeros on a cache-line boundary, which take no memory until they are written."""
    size = math.prod(shape) * dtype.itemsize
    buffer = np.zeros(size + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    return buffer[start : start + size].view(dtype).reshape(shape)
