"""Attention over a paged KV cache. A tree needs no copies: a row only masks the slots of other branches."""

import math

import numpy as np

from core.backends.blocks import BLOCK
from core.backends.fused.arrays import KEYS, VALUES, Activations, Cache, ForwardBatch, Weights
from core.backends.fused.jit import jit
from core.backends.fused.layers import inverse_rms
from core.backends.fused.team import Team, share
from core.backends.fused.vectors import LANES, add_product, exp, full, largest, load, maximum, store, store_halves
from core.backends.quantization import Floats


@jit
def rotate_and_cache(team: Team, x: Activations, model: Weights, cache: Cache, batch: ForwardBatch, layer: int) -> None:
    """Give queries and keys their positions, and put keys and values in the cache."""
    kv_heads, group, size = model.kv_heads, model.group, cache.shape[4]
    for kv_head in share(team, kv_heads):
        for span in range(len(batch.blocks)):
            for row in range(batch.span_starts[span], batch.span_starts[span + 1]):
                for member in range(group + 1):  # the queries that share this key, and then the key
                    head = kv_head * group + member if member < group else kv_heads * group + kv_head
                    vector = x.qkv[row, head * size : (head + 1) * size]
                    if model.head_gains.size:
                        gains, scale = model.head_gains[layer, member // group], inverse_rms(vector, model.epsilon)
                        for at in range(0, size, LANES):
                            store(vector, at, load(vector, at) * scale * load(gains, at))
                    if model.has_rope[layer]:
                        _rope(vector, batch.rope[row])

                block, slot = divmod(batch.slots[row], BLOCK)
                held = cache[batch.blocks[span, block], layer, kv_head]
                key, value = (kv_heads * group + kv_head) * size, (kv_heads * (group + 1) + kv_head) * size
                for at in range(0, size, LANES):
                    store_halves(held[KEYS, at : at + LANES, slot], load(x.qkv[row], key + at))
                    store_halves(held[VALUES, at + slot], load(x.qkv[row], value + at))
                    for member in range(group):
                        query = load(x.qkv[row], (kv_head * group + member) * size + at)
                        store(x.queries[kv_head, row * group + member], at, query * (1 / math.sqrt(size)))


@jit
def attend(team: Team, x: Activations, model: Weights, cache: Cache, batch: ForwardBatch, layer: int) -> None:
    """softmax(q kᵀ) v. A task is one KV head for one span, whose queries all share each load of a key or a value."""
    kv_heads, group, size = model.kv_heads, model.group, cache.shape[4]
    for task in share(team, kv_heads * len(batch.blocks)):
        span, kv_head = divmod(task, kv_heads)
        first, end, table = batch.span_starts[span], batch.span_starts[span + 1], batch.blocks[span]
        queries, slots = x.queries[kv_head, first * group : end * group], batch.slots[end - 1] + 1
        scores, mixed = x.scores[team.thread, : len(queries)], x.mixed[team.thread, : len(queries)]
        blocks, held = -(-slots // BLOCK), cache[:, layer, kv_head]

        for block in range(blocks):
            for query in range(len(queries)):
                store(scores[query], block * BLOCK, full(0))
            ahead = held[table[block + 1], KEYS] if block + 1 < blocks else held[table[0], VALUES]
            add_product(scores[:, block * BLOCK :], queries, held[table[block], KEYS], ahead)

        for query in range(len(queries)):
            row = first + query // group
            for slot in range(batch.slots[row] + 1, blocks * BLOCK):
                scores[query, slot] = -math.inf
            for place in range(batch.masked_starts[row], batch.masked_starts[row + 1]):
                scores[query, batch.masked[place]] = -math.inf
            _softmax(scores[query, : blocks * BLOCK])
            mixed[query] = 0

        # A masked slot adds exactly nothing, so a row of a tree rounds as it would in a plain pass.
        for block in range(blocks):
            values, ahead = held[table[block], VALUES], held[table[min(block + 1, blocks - 1)], VALUES]
            filled = min(BLOCK, slots - block * BLOCK)
            for at in range(0, size, LANES):
                add_product(mixed[:, at:], scores[:, block * BLOCK :], values[at : at + filled], ahead[at:])

        for query in range(len(queries)):
            row, member = divmod(query, group)
            for at in range(0, size, LANES):
                store(x.attended[first + row], (kv_head * group + member) * size + at, load(mixed[query], at))


@jit
def _softmax(scores: Floats) -> None:
    highest, fixed = full(-math.inf), 0
    for at in range(0, len(scores), LANES):
        highest = maximum(load(scores, at), highest)
    top = largest(highest)
    for at in range(0, len(scores), LANES):
        store(scores, at, exp(load(scores, at) - top))
    for slot in range(len(scores)):  # in fixed point, the order of a sum makes no difference
        fixed += int(np.int32(scores[slot] * np.float32(2**30)))
    for at in range(0, len(scores), LANES):
        store(scores, at, load(scores, at) * (2**30 / fixed))


@jit
def _rope(vector: Floats, turn: Floats) -> None:
    half = len(vector) // 2
    for at in range(0, half, LANES):
        a, b, cosine, sine = load(vector, at), load(vector, half + at), load(turn, at), load(turn, half + at)
        store(vector, at, a * cosine - b * sine)
        store(vector, half + at, b * cosine + a * sine)
