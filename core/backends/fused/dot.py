"""Exact dot products of 8-bit integers, in the best instructions that each CPU has.

Weights come in tiles of 32 outputs, and a tile in chunks of 32 inputs. A chunk is loaded into registers once, and
every row of the pass is multiplied by it, so a further row costs no memory traffic.

    a chunk of weights     [8 steps][32 outputs][4 inputs]
    a chunk of one row     [8 steps][4 inputs], and what `store_chunk` adds

x86 multiplies unsigned bytes by signed ones. So 128 is added to each weight, and each sum starts at -128 × Σx.

Without VNNI, products are added in 16 bits: the first two inputs of every step in one sum, and the other two in
another. Widening those only once a chunk saves a quarter of the instructions. They may wrap on the way, but by
Cauchy-Schwarz they end in range if each such *half* of a chunk keeps to the limits below, as quantizing sees to.
"""

import math
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from core.backends import cpu
from core.backends.fused import jit, vectors
from core.backends.fused.jit import CACHE_LINE, I8, I16, I32, I64, Builder, broadcast, call, emitted, pointer
from core.backends.fused.vectors import INTEGERS, LANES, Vector, full, largest, load, maximum
from core.backends.quantization import Floats

TILE = CHUNK = LANES
STEP = 4
STEPS = CHUNK // STEP
RECORD = CHUNK + 8  # bytes for a chunk of one row: its integers, the starts of the halves' sums, and of the whole one

WEIGHT_NORM, INPUT_NORM = 215, 152  # Euclidean, of a half: their product is under 2**15
INPUT_PAIR = 128  # |x0| + |x1| of neighbours: 255 times this is under 2**15 too
PREFETCH_LEAD = 4096  # bytes; on Skylake, 2 KB was 5% slower, and 1 KB 15%


class Dot(NamedTuple):
    """`emit` takes a register of weights and one of inputs for each step, and the row's record. It gives the sums."""

    features: frozenset[str]
    emit: vectors.Operation
    outputs: int  # in a register
    registers: int = 1  # for each step, where there are enough
    is_unsigned: bool = False


def _start(builder: Builder, record: ir.Value, word: int, count: int) -> ir.Value:
    return broadcast(builder, builder.load(pointer(builder, record, I32, CHUNK + 4 * word)), count)


def _pairs(multiply: str, widen: str, builder: Builder, weights: Any, inputs: Any, record: ir.Value) -> ir.Value:
    count = weights[0].type.count // STEP
    shorts = ir.VectorType(I16, 2 * count)
    products = [call(builder, multiply, shorts, *step) for step in zip(weights, inputs, strict=True)]
    halves = reduce(builder.add, products, builder.bitcast(_start(builder, record, 0, count), shorts))
    return call(builder, widen, ir.VectorType(I32, count), halves, shorts([1] * shorts.count))


def _fours(instruction: str, builder: Builder, weights: Any, inputs: Any, record: ir.Value) -> ir.Value:
    count = weights[0].type.count // STEP
    sums = _start(builder, record, 1, count) if "x86" in instruction else ir.VectorType(I32, count)(None)
    for step in zip(weights, inputs, strict=True):
        sums = call(builder, instruction, sums.type, sums, *step)
    return sums


def _portable(builder: Builder, weights: Any, inputs: Any, _: ir.Value) -> ir.Value:
    size = weights[0].type.count
    shorts = ir.VectorType(I16, size)
    products = [builder.mul(*(builder.sext(x, shorts) for x in step)) for step in zip(weights, inputs, strict=True)]
    sums = builder.sext(reduce(builder.add, products), ir.VectorType(I32, size))
    firsts = ir.VectorType(I32, size // STEP)(list(range(0, size, STEP)))
    return builder.shuffle_vector(vectors.across(builder, Builder.add, sums, (1, 2)), sums, firsts)


_VNNI = "llvm.x86.avx512.vpdpbusd."
_avx512 = partial(_pairs, "llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512")
_avx2 = partial(_pairs, "llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd")

DOTS = {  # fastest first
    "AVX-512 VNNI": Dot(frozenset({"avx512bw", "avx512vnni"}), partial(_fours, _VNNI + "512"), 16, 2, is_unsigned=True),
    "AVX-512": Dot(frozenset({"avx512bw"}), _avx512, 16, 2, is_unsigned=True),
    "AVX-VNNI": Dot(frozenset({"avxvnni"}), partial(_fours, _VNNI + "256"), 8, is_unsigned=True),
    "AVX2": Dot(frozenset({"avx2"}), _avx2, 8, is_unsigned=True),
    "Arm dot product": Dot(frozenset({"dotprod"}), partial(_fours, "llvm.aarch64.neon.sdot.v4i32.v16i8"), 4, 2),
    "portable": Dot(frozenset(), _portable, 4),
}
BEST = next(name for name, dot in DOTS.items() if dot.features <= cpu.compiled_features())


def emit_multiply(dot: Dot, builder: Builder, sums: Any, tile: Any, records: Any) -> None:
    """sums[row, output] += Σ x[row, input] × weight[output, input], over one tile. `records` is [chunk][row]."""
    bytes_, span = ir.VectorType(I8, STEP * dot.outputs), dot.outputs * dot.registers
    with cgutils.for_range(builder, jit.length(builder, tile)) as chunk:
        start, rows = jit.row_of(builder, tile, chunk.index), jit.row_of(builder, records, chunk.index)
        for first in range(0, TILE, span):
            for line in range(first * CHUNK, (first + span) * CHUNK, CACHE_LINE):
                jit.prefetch(builder, start, PREFETCH_LEAD + line)
            weights = {}
            for output in range(first, first + span, dot.outputs):
                places = [pointer(builder, start, bytes_, (step * TILE + output) * STEP) for step in range(STEPS)]
                shift = bytes_([-128 * dot.is_unsigned] * bytes_.count)
                weights[output] = [builder.xor(builder.load(place, align=1), shift) for place in places]
            with cgutils.for_range(builder, jit.length(builder, sums)) as row:
                record = pointer(builder, rows, I8, builder.mul(row.index, I64(RECORD)))
                fours = [builder.load(pointer(builder, record, I32, STEP * step)) for step in range(STEPS)]
                inputs = [builder.bitcast(broadcast(builder, four, dot.outputs), bytes_) for four in fours]
                added = {output: dot.emit(builder, steps, inputs, record) for output, steps in weights.items()}
                for output, more in added.items():
                    place = pointer(builder, sums.data, more.type, builder.mul(row.index, I64(4 * TILE)), 4 * output)
                    builder.store(builder.add(builder.load(place, align=4), more), place, align=4)


multiply = emitted(types.void)(partial(emit_multiply, DOTS[BEST]))


@jit.jit
def encode(x: Floats, records: NDArray[np.int8]) -> float:
    """Round one row to integers within the limits, a record for each chunk. Returns what one of them stands for."""
    pairs, squares = full(0), full(0)
    for at in range(0, len(x), CHUNK):
        chunk = load(x, at)
        pairs, squares = maximum(pairs, _pair_sums(vectors.absolute(chunk))), maximum(squares, _half_squares(chunk))
    # Rounding can add 1 to a pair, and 2 to the norm of a half.
    step = max(largest(pairs) / (INPUT_PAIR - 1.5), math.sqrt(largest(squares)) / (INPUT_NORM - 2), 1e-20)
    for at in range(0, len(x), CHUNK):
        store_chunk(records[at // CHUNK], load(x, at) * (1 / step))
    return float(step)


_HALF = (16, 8, 4, 1)  # the distances between the lanes of a half
_half_squares = emitted(Vector)(lambda builder, x: vectors.across(builder, Builder.fadd, builder.fmul(x, x), _HALF))
_pair_sums = emitted(Vector)(lambda builder, x: vectors.across(builder, Builder.fadd, x, (1,)))


@emitted(types.void)
def store_chunk(builder: Builder, record: Any, x: ir.Value) -> None:
    integers, bytes_ = builder.fptosi(vectors.rounded(builder, x), INTEGERS), ir.VectorType(I8, CHUNK)
    builder.store(builder.trunc(integers, bytes_), pointer(builder, record.data, bytes_), align=1)
    halves = vectors.across(builder, Builder.add, integers, _HALF)
    starts = [builder.mul(builder.extract_element(halves, I32(lane)), I32(-128)) for lane in (0, 2)]
    for half, start in enumerate(starts):
        builder.store(builder.trunc(start, I16), pointer(builder, record.data, I16, CHUNK + 2 * half))
    builder.store(builder.add(*starts), pointer(builder, record.data, I32, CHUNK + 4))
