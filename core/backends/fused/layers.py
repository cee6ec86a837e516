"""The steps of a pass that treat each row by itself."""

import math

from core.backends.fused import dot
from core.backends.fused.arrays import Activations, Indices, Linear
from core.backends.fused.dot import TILE
from core.backends.fused.jit import jit
from core.backends.fused.team import Team, share
from core.backends.fused.vectors import LANES, exp, full, hadamard, load, store, total
from core.backends.quantization import ROTATION_BLOCK, Floats

TASK_ROWS = 4  # fewer would have threads write to the same cache lines
TASK_WORK = 4_000_000  # multiplications, counting 8 rows more for reading the weights: about 100 µs


@jit
def matmul(team: Team, x: Activations, linear: Linear, layer: int, out: Floats) -> None:
    tiles, rows, sums = linear.tiles[layer], len(out), x.sums[team.thread, : len(out)]
    rounds = 1 + tiles.size * (rows + 8) // (team.size * TASK_WORK)
    tasks = min(len(tiles), rounds * team.size) if rows else 0
    for task in share(team, tasks):
        for tile in range(task * len(tiles) // tasks, (task + 1) * len(tiles) // tasks):
            sums[:] = 0
            dot.multiply(sums, tiles[tile], x.records)
            scales, biases = load(linear.scales[layer], tile * TILE), load(linear.biases[layer], tile * TILE)
            for row in range(rows):
                store(out[row], tile * TILE, load(sums[row], 0) * scales * x.steps[row] + biases)


@jit
def add_and_norm(team: Team, x: Activations, rows: Indices, factors: Floats, epsilon: float) -> None:
    """Add the last update to the residual stream, then RMSNorm, whose gain is among the factors."""
    for task in share(team, -(-len(rows) // TASK_ROWS)):
        for place in range(task * TASK_ROWS, min(len(rows), (task + 1) * TASK_ROWS)):
            hidden, update = x.hidden[rows[place]], x.update[rows[place]]
            for at in range(0, len(hidden), LANES):
                store(hidden, at, load(hidden, at) + load(update, at))
            quantize_row(team, x, hidden, factors, place)
            x.steps[place] *= inverse_rms(hidden, epsilon)


@jit
def inverse_rms(vector: Floats, epsilon: float) -> float:
    squares = full(0)
    for at in range(0, len(vector), LANES):
        squares += load(vector, at) * load(vector, at)
    return 1 / math.sqrt(float(total(squares)) / len(vector) + epsilon)


@jit
def swiglu(team: Team, x: Activations, factors: Floats) -> None:
    for task in share(team, -(-len(x.gate_up) // TASK_ROWS)):
        for row in range(task * TASK_ROWS, min(len(x.gate_up), (task + 1) * TASK_ROWS)):
            gated = x.rotated[team.thread]
            for at in range(0, len(factors), LANES):
                gate, up = load(x.gate_up[row], at), load(x.gate_up[row], len(factors) + at)
                store(gated, at, gate / (1 + exp(0 - gate)) * up)
            quantize_row(team, x, gated, factors, row)


@jit
def quantize(team: Team, x: Activations, source: Floats, factors: Floats) -> None:
    for task in share(team, -(-len(source) // TASK_ROWS)):
        for row in range(task * TASK_ROWS, min(len(source), (task + 1) * TASK_ROWS)):
            quantize_row(team, x, source[row], factors, row)


@jit
def quantize_row(team: Team, x: Activations, source: Floats, factors: Floats, row: int) -> None:
    """To 8 bits, with one scale. Smoothing and a Hadamard rotation, which the weights undo, first flatten outliers."""
    size, rotated = len(factors), x.rotated[team.thread]
    for at in range(0, size, LANES):
        store(rotated, at, hadamard(load(source, at) * load(factors, at)))
    distance = LANES
    while 2 * distance <= ROTATION_BLOCK and size % (2 * distance) == 0:
        for at in range(0, size, LANES):
            if not at & distance:
                a, b = load(rotated, at), load(rotated, at + distance)
                store(rotated, at, a + b)
                store(rotated, at + distance, a - b)
        distance *= 2
    x.steps[row] = dot.encode(rotated[:size], x.records[:, row])
