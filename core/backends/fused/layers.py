"""The steps of a pass that treat each row by itself."""

import math

from core.backends.fused import dot
from core.backends.fused.arrays import Activations, Indices, Linear
from core.backends.fused.dot import TILE
from core.backends.fused.jit import jit
from core.backends.fused.team import Team, share
from core.backends.fused.vectors import LANES, exp, full, hadamard, load, store, total
from core.backends.quantization import Floats

TASK_WORK = 4_000_000  # multiplications, counting 8 rows more for reading the weights: about 100 µs


@jit
def matmul(team: Team, x: Activations, linear: Linear, layer: int, out: Floats) -> None:
    tiles, rows, sums = linear.tiles[layer], len(out), x.sums[team.thread, : len(out)]
    rounds = 1 + tiles.size * (rows + 8) // (team.size * TASK_WORK)
    tasks = min(len(tiles), rounds * team.size) if rows else 0
    for task in share(team, tasks):
        for tile in range(task * len(tiles) // tasks, (task + 1) * len(tiles) // tasks):
            dot.multiply(sums, tiles[tile], x.records, x.unpacked[team.thread], linear.run)
            scales, biases = load(linear.scales[layer], tile * TILE), load(linear.biases[layer], tile * TILE)
            for row in range(rows):
                store(out[row], tile * TILE, load(sums[row], 0) * scales * x.steps[row] + biases)


@jit
def add_and_norm(team: Team, x: Activations, rows: Indices, linear: Linear, layer: int, epsilon: float) -> None:
    """Add the last update to the residual stream, then RMSNorm, whose gain is among the linear layer's factors."""
    for place in share(team, len(rows)):
        hidden, update = x.hidden[rows[place]], x.update[rows[place]]
        for at in range(0, len(hidden), LANES):
            store(hidden, at, load(hidden, at) + load(update, at))
        x.steps[place] = _quantize_row(team, x, hidden, place, linear, layer) * inverse_rms(hidden, epsilon)


@jit
def inverse_rms(vector: Floats, epsilon: float) -> float:
    squares = full(0)
    for at in range(0, len(vector), LANES):
        squares += load(vector, at) * load(vector, at)
    return 1 / math.sqrt(float(total(squares)) / len(vector) + epsilon)


@jit
def swiglu(team: Team, x: Activations, linear: Linear, layer: int) -> None:
    inner = linear.factors.shape[1]
    for row in share(team, len(x.gate_up)):
        gated = x.rotated[team.thread, 0]
        for at in range(0, inner, LANES):
            gate, up = load(x.gate_up[row], at), load(x.gate_up[row], inner + at)
            store(gated, at, gate / (1 + exp(0 - gate)) * up)
        x.steps[row] = _quantize_row(team, x, gated, row, linear, layer)


@jit
def quantize(team: Team, x: Activations, source: Floats, linear: Linear, layer: int) -> None:
    for row in share(team, len(source)):
        x.steps[row] = _quantize_row(team, x, source[row], row, linear, layer)


@jit
def _quantize_row(team: Team, x: Activations, source: Floats, row: int, linear: Linear, layer: int) -> float:
    """To 8 bits, with one scale. Smoothing and a rotation, which the weights undo, first flatten outliers."""
    factors, rotated = linear.factors[layer], x.rotated[team.thread]
    rotate(source, factors, linear.block, rotated)
    return dot.encode(rotated[0, : len(factors)], x.records[:, row], linear.run)


@jit
def rotate(source: Floats, factors: Floats, block: int, buffers: Floats) -> None:
    """Scale each channel, and spread it over its block, into the first of two buffers. Not normalized.

    Each stage is a butterfly between a block's halves, whose results it interleaves (Pease, 1968). For a power of two
    the stages make a Hadamard transform, and for any other width they are still orthogonal.
    """
    stages, odd, half = math.ceil(math.log2(block / LANES)), block % (2 * LANES), block // (2 * LANES) * LANES
    for at in range(0, len(factors), LANES):
        store(buffers[stages % 2], at, hadamard(load(source, at) * load(factors, at)))
    for stage in range(stages, 0, -1):
        for start in range(0, len(factors), block):
            old, new = buffers[stage % 2, start:], buffers[1 - stage % 2, start:]
            store(new, 0, load(old, block - LANES) * math.sqrt(2))  # it stays if it is the odd one out
            for at in range(0, half, LANES):
                a, b = load(old, at), load(old, half + at)
                store(new, odd + 2 * at, a + b)
                store(new, odd + 2 * at + LANES, a - b)
