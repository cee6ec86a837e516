"""All that a pass reads and writes. It allocates nothing itself, and trusts these shapes."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from core.backends.fused.dot import CHUNK, RECORD, SLAB, TILE
from core.backends.fused.jit import CACHE_LINE
from core.backends.quantization import Floats

Indices = NDArray[np.int64]
# [block][layer][KV head][keys, values][head size][32], of 16-bit floats. Both are laid out for `add_product`:
# keys as [dimension][slot], and values as [32 dimensions][slot][dimension].
Cache = NDArray[np.uint16]
KEYS, VALUES = 0, 1


class Linear(NamedTuple):
    """One linear layer of the diagram, with a first axis for the model's layers."""

    tiles: NDArray[np.int8]  # [layer][tile][chunk][step][output][input]; see dot.py
    scales: Floats  # for each output
    biases: Floats
    factors: Floats  # for each input: the gain of the norm before it, its smoothing, and its sign in the rotation
    block: int  # inputs that are rotated together
    run: int  # chunks that are summed before their sums are stored


class Weights(NamedTuple):
    qkv: Linear
    output: Linear
    gate_up: Linear
    down: Linear
    head: Linear
    head_gains: Floats  # [layer][queries, keys][head size], for a model that normalizes each head; else empty
    has_rope: NDArray[np.bool_]  # for each layer
    embeddings: NDArray[np.int8]
    embedding_scales: Floats
    frequencies: Floats  # RoPE's, for half a head
    epsilon: float
    kv_heads: int
    group: int  # query heads for each KV head


class ForwardBatch(NamedTuple):
    """The tokens of a pass, one a row. A *span* is some neighbouring rows of one sequence."""

    slots: Indices  # in the row's sequence; it sees the slots up to its own, but for its `masked` ones
    masked: Indices  # the slots of other branches, for all rows
    masked_starts: Indices  # where each row's begin, and the last one's end
    span_starts: Indices  # likewise, the spans' rows
    blocks: Indices  # [span][slot // 32]: the sequence's table of blocks
    rope: Floats  # [row][cosines, then sines] of its position
    rows: Indices  # all of them: 0, 1, 2, …
    wanted: Indices  # those whose logits are asked for


class Activations(NamedTuple):
    hidden: Floats  # [row]: the residual stream
    update: Floats  # what attention or the MLP adds to it
    qkv: Floats
    queries: Floats  # [KV head][row × the queries that share it]
    attended: Floats
    gate_up: Floats
    logits: Floats  # [wanted row]
    records: NDArray[np.int8]  # [slab][row]: the next linear layer's input, in integers
    steps: Floats  # [row]: what one of those integers stands for
    # Each thread's own:
    rotated: Floats
    unpacked: NDArray[np.int8]  # one slab of weights
    sums: NDArray[np.int32]
    scores: Floats
    mixed: Floats

    @classmethod
    def of(cls, weights: Weights, cache: Cache, batch: ForwardBatch, tokens: list[int], threads: int) -> Self:
        rows, hidden, (_, _, kv_heads, _, head, block) = len(tokens), weights.embeddings.shape[1], cache.shape
        attended, group = weights.output.factors.shape[1], weights.group
        widest = max(hidden, attended, weights.down.factors.shape[1])
        queries = group * int(np.diff(batch.span_starts).max())

        def floats(rows: int, columns: int) -> Floats:
            return aligned((rows, columns + CACHE_LINE // 4))  # rows a power of two apart would evict each other

        activations = cls(
            hidden=aligned((rows, hidden)),
            update=floats(rows, hidden),
            qkv=floats(rows, weights.qkv.scales.shape[1]),
            queries=aligned((kv_heads, rows * group, head)),
            attended=floats(rows, attended),
            gate_up=floats(rows, weights.gate_up.scales.shape[1]),
            logits=aligned((len(batch.wanted), weights.head.scales.shape[1])),
            records=aligned((math.ceil(widest / SLAB / CHUNK), rows, RECORD), np.int8),
            steps=aligned((rows,)),
            rotated=aligned((threads, 2, widest + CACHE_LINE // 4)),
            unpacked=aligned((threads, SLAB * CHUNK * TILE), np.int8),
            sums=aligned((threads, rows, TILE), np.int32),
            scores=aligned((threads, queries, batch.blocks.shape[1] * block + CACHE_LINE // 4)),
            mixed=aligned((threads, queries, head)),
        )
        np.multiply(weights.embeddings[tokens], weights.embedding_scales[tokens, None], out=activations.hidden)
        activations.update[:] = 0
        return activations


def aligned(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Not initialized, and on a cache line's boundary. A large one takes no memory until it is written."""
    buffer = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % CACHE_LINE)
