"""Exact dot products of 8-bit inputs with 8-bit or 4-bit weights, in the best instructions that each CPU has.

Weights come in tiles of 32 outputs, and a tile in chunks of 32 inputs. A 4-bit weight is an index into LEVELS.

    a chunk at 8 bits     [8 steps][32 outputs][4 inputs]
    a chunk at 4 bits     [8 steps][16 outputs][4 inputs], with outputs 16 to 31 in the high nibbles

A *sweep* multiplies a slab of 8 chunks by a few rows, whose sums stay in registers. In a wide pass, a slab's first
sweep leaves its unpacked weights in the L1 cache for the others. In a narrow one, storing them would cost more.

x86 multiplies unsigned bytes by signed ones. So 128 is added to each weight, and each sum starts at -128 × Σx.

Without VNNI, products are added in 16 bits: the first two inputs of every step in one sum, and the other two in
another. These *halves* are widened after each *run* of chunks. They may wrap on the way, but by Cauchy-Schwarz they
end in range if weights and inputs keep to the limits below. The levels are small, so a run at 4 bits can be longer.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from core.backends import cpu
from core.backends.fused import jit, vectors
from core.backends.fused.jit import CACHE_LINE, I8, I16, I32, I64, Builder, broadcast, call, emitted, pointer
from core.backends.fused.vectors import INTEGERS, LANES, Vector, across, full, largest, load, maximum
from core.backends.quantization import Floats

Bytes = NDArray[np.int8]

TILE = CHUNK = LANES
STEP, STEPS, SLAB = 4, 8, 8  # inputs in a step, steps in a chunk, chunks in a slab
HALF_STEP = STEP * TILE // 2  # bytes, which at 4 bits is a whole step
RECORD = SLAB * CHUNK + CACHE_LINE  # bytes for a slab of one row: its integers, then where each run's sums start
# The 16 Lloyd-Max levels of a Gaussian (Max, 1960), in units of the smallest.
LEVELS = (-21, -16, -13, -10, -7, -5, -3, -1, 1, 3, 5, 7, 10, 13, 16, 21)

RUN = {8: 1, 4: 4}  # chunks, by the weights' bits
WEIGHT_NORM = {8: 215, 4: 107}  # Euclidean, of a run's half
INPUT_NORM = 152  # of a chunk's half: times √RUN and WEIGHT_NORM, it is under 2**15
INPUT_PAIR = 128  # |x0| + |x1| of neighbours: 255 times this is under 2**15 too
LONE_SWEEPS = 5  # up to this many, unpacking again beats storing: where the two costs crossed at 4 bits on a Zen 3
PREFETCH_LEAD = 2048  # bytes beyond the next slab's start


class Dot(NamedTuple):
    """One kind of CPU's instructions, and the shape of a sweep that fills its registers without spilling."""

    features: set[str]
    outputs: int  # in a register
    registers: int  # of weights, in a step of a sweep
    rows: int  # in a sweep
    multiply: str  # if there is none, each product is widened to 16 bits
    lookup: str  # in a table of 16 bytes
    widen: str = ""  # from the 16-bit sums of pairs
    offset: int = 128

    @property
    def is_narrow(self) -> bool:
        return bool(self.widen or not self.multiply)  # its sums have 16 bits


_X86, _ARM = "llvm.x86.", "llvm.aarch64.neon."
_SHUFFLE_512, _SHUFFLE_256 = _X86 + "avx512.pshuf.b.512", _X86 + "avx2.pshuf.b"
_PAIRS_512 = (_X86 + "avx512.pmaddubs.w.512", _SHUFFLE_512, _X86 + "avx512.pmaddw.d.512")
DOTS = {  # fastest first
    "AVX-512 VNNI": Dot({"avx512bw", "avx512vnni"}, 16, 2, 12, _X86 + "avx512.vpdpbusd.512", _SHUFFLE_512),
    "AVX-512": Dot({"avx512bw"}, 16, 2, 12, *_PAIRS_512),
    "AVX-VNNI": Dot({"avxvnni"}, 8, 2, 5, _X86 + "avx512.vpdpbusd.256", _SHUFFLE_256),
    "AVX2": Dot({"avx2"}, 8, 2, 5, _X86 + "avx2.pmadd.ub.sw", _SHUFFLE_256, _X86 + "avx2.pmadd.wd"),
    "Arm dot product": Dot({"dotprod"}, 4, 4, 6, _ARM + "sdot.v4i32.v16i8", _ARM + "tbl1.v16i8", offset=0),
    "Arm": Dot(set(), 4, 2, 3, "", _ARM + "tbl1.v16i8", offset=0),
}
DOT = next(dot for dot in DOTS.values() if dot.features <= cpu.compiled_features())
SWEEP_ROWS = DOT.rows
RUN_HERE = RUN if DOT.is_narrow else dict.fromkeys(RUN, SLAB)  # sums of 32 bits last for a whole slab


@jit.jit
def multiply(sums: NDArray[np.int32], tile: Bytes, records: Bytes, unpacked: Bytes, run: int) -> None:
    """sums[row, output] = Σ x[row, input] × weight[output, input], over one tile. `records` is [slab][row]."""
    rows, size = len(sums), tile.strides[0]
    sharing = rows - rows % SWEEP_ROWS if rows > LONE_SWEEPS * SWEEP_ROWS else 0  # rows that share unpacked weights
    sums[:] = 0
    for chunk in range(0, len(tile), SLAB):
        slab, x, bits = tile[chunk : chunk + SLAB], records[chunk // SLAB], tile.shape[2] // STEP
        for row in range(0, rows, SWEEP_ROWS):
            # Each sweep prefetches its share of the next slab, so that memory is never idle.
            some, share = min(SWEEP_ROWS, rows - row), size // rows + 1
            ahead = SLAB * size + PREFETCH_LEAD + row * share * len(slab)
            if row < sharing:
                _sharing_sweep(0 if row else bits, sums[row:], slab, x[row:], unpacked, run, ahead, some * share)
            else:
                _lone_sweep(some, bits, sums[row:], slab, x[row:], unpacked, run, ahead, some * share)


@emitted(types.void)
def _lone_sweep(builder: Builder, rows: ir.Value, bits: ir.Value, *arguments: Any) -> None:
    for known_bits in jit.cases(builder, bits, (4, 8)):
        for known_rows in jit.cases(builder, rows, range(1, DOT.rows + 1)):
            sweep(builder, known_rows, known_bits, *arguments, keep=False)


@emitted(types.void)
def _sharing_sweep(builder: Builder, bits: ir.Value, *arguments: Any) -> None:
    for known_bits in jit.cases(builder, bits, (4, 8, 0)):
        sweep(builder, DOT.rows, known_bits or None, *arguments)


def sweep(builder: Builder, rows: int, bits: int | None, *arguments: Any, keep: bool = True) -> None:
    """Add a slab's products to some rows' sums. `keep` leaves its weights in `unpacked`, for a sweep without `bits`."""
    sums, slab, x, unpacked, run, ahead, share = arguments
    size, groups, chunks = STEP * DOT.outputs, TILE // DOT.outputs // DOT.registers, jit.length(builder, slab)
    kind = ir.VectorType(I16, size // 2 if DOT.multiply else size) if DOT.is_narrow else ir.VectorType(I32, DOT.outputs)
    # A group of registers holds some low nibbles' outputs and as many high ones'. These are their bytes in a step.
    places = [high + low * size for low in range(DOT.registers // 2) for high in (0, HALF_STEP)]
    held = [[cgutils.alloca_once(builder, kind) for _ in places] for _ in range(rows)]
    cursor, share = cgutils.alloca_once_value(builder, ahead), builder.udiv(builder.add(share, I64(1)), I64(groups))
    with (
        cgutils.for_range_slice(builder, I64(0), chunks, run) as (first, _),
        cgutils.for_range_slice(builder, I64(0), I64(HALF_STEP), I64(HALF_STEP // groups)) as (group, _),
    ):
        # 1. Start a run's sums.
        for row, registers in enumerate(held):
            word = builder.load(pointer(builder, x.data, I32, row * RECORD + SLAB * CHUNK, builder.mul(first, I64(4))))
            start = builder.bitcast(broadcast(builder, word, DOT.outputs), kind) if DOT.offset else kind(None)
            for register in registers:
                builder.store(start, register)
        # 2. For each chunk, prefetch `share` bytes, and multiply each step's weights by every row's four inputs.
        end = call(builder, "llvm.umin.i64", I64, chunks, builder.add(first, run))
        with cgutils.for_range_slice(builder, first, end, I64(1)) as (chunk, _):
            builder.store(builder.add(fetched := builder.load(cursor), share), cursor)
            with cgutils.for_range_slice(builder, fetched, builder.load(cursor), I64(CACHE_LINE)) as (line, _):
                jit.prefetch(builder, slab.data, line)
            packed = pointer(builder, jit.row_of(builder, slab, chunk), I8, group)
            kept = pointer(builder, unpacked.data, I8, builder.mul(chunk, I64(CHUNK * TILE)), group)
            for step in range(STEPS):
                weights = [_weights(builder, bits, keep, packed, kept, step, place) for place in places]
                for row, registers in enumerate(held):
                    four = pointer(builder, x.data, I32, builder.mul(chunk, I64(CHUNK)), row * RECORD + STEP * step)
                    inputs = builder.bitcast(broadcast(builder, builder.load(four), DOT.outputs), weights[0].type)
                    _add_products(builder, registers, weights, inputs)
        # 3. Add the run's sums to those in memory.
        for row, registers in enumerate(held):
            for register, place in zip(registers, places, strict=True):
                more = _widened(builder, builder.load(register))
                total = pointer(builder, sums.data, more.type, row * 4 * TILE + place, group)
                builder.store(builder.add(builder.load(total, align=4), more), total, align=4)


def _weights(builder: Builder, bits: int | None, keep: bool, packed: Any, kept: Any, step: int, place: int) -> ir.Value:
    """A register of weights as the multiplication takes them."""
    kind, half = ir.VectorType(I8, STEP * DOT.outputs), HALF_STEP
    kept = pointer(builder, kept, kind, 2 * half * step + place)
    if bits is None:
        return builder.load(kept, align=1)
    if bits == 8:
        weights = builder.load(pointer(builder, packed, kind, 2 * half * step + place), align=1)
        weights = builder.xor(weights, kind(-DOT.offset))
    else:
        both = builder.load(pointer(builder, packed, kind, half * step + place % half), align=1)
        codes = builder.lshr(both, kind(4)) if place >= half else builder.and_(both, kind(15))
        weights = call(builder, DOT.lookup, kind, kind([n ^ -DOT.offset for n in LEVELS] * (kind.count // 16)), codes)
    if keep:
        builder.store(weights, kept, align=1)
    return weights


def _add_products(builder: Builder, registers: list[ir.Value], weights: list[ir.Value], inputs: ir.Value) -> None:
    sums = [builder.load(register) for register in registers]
    kind = sums[0].type
    if not DOT.multiply:
        products = [builder.mul(builder.sext(each, kind), builder.sext(inputs, kind)) for each in weights]
        sums = list(map(builder.add, sums, products))
    elif DOT.widen:
        sums = list(map(builder.add, sums, [call(builder, DOT.multiply, kind, each, inputs) for each in weights]))
    else:
        sums = [call(builder, DOT.multiply, kind, *each, inputs) for each in zip(sums, weights, strict=True)]
    for each, register in zip(sums, registers, strict=True):
        if DOT.multiply:  # no instruction, but it keeps LLVM from starting on later steps, which would spill sums
            each = builder.asm(ir.FunctionType(kind, [kind]), "", "=v,0" if DOT.offset else "=w,0", [each], True)
        builder.store(each, register)


def _widened(builder: Builder, sums: ir.Value) -> ir.Value:
    """One 32-bit sum for each output."""
    wide = ir.VectorType(I32, DOT.outputs)
    if DOT.multiply:
        return call(builder, DOT.widen, wide, sums, sums.type(1)) if DOT.widen else sums
    fours = across(builder, Builder.add, builder.sext(sums, ir.VectorType(I32, sums.type.count)), (1, 2))
    return builder.shuffle_vector(fours, fours, wide(list(range(0, sums.type.count, STEP))))


@jit.jit
def encode(x: Floats, records: Bytes, run: int) -> float:
    """Round one row to integers within the limits, a record for each slab. Returns what one of them stands for."""
    pairs, squares = full(0), full(0)
    for at in range(0, len(x), CHUNK):
        chunk = load(x, at)
        pairs, squares = maximum(pairs, _pair_sums(vectors.absolute(chunk))), maximum(squares, _half_squares(chunk))
    # Rounding can add 1 to a pair, and 2 to the norm of a half.
    step = max(largest(pairs) / (INPUT_PAIR - 1.5), math.sqrt(largest(squares)) / (INPUT_NORM - 2), 1e-20)
    for first in range(0, len(x) // CHUNK, run):
        record, summed = records[first // SLAB], full(0)
        for index in range(first, min(first + run, len(x) // CHUNK)):
            summed += _store_rounded(record, index % SLAB, load(x, index * CHUNK) * (1 / step))
        _store_start(record, first % SLAB, summed)
    return float(step)


_HALF = (16, 8, 4, 1)  # the distances between the lanes of a half
_half_squares = emitted(Vector)(lambda builder, x: across(builder, Builder.fadd, builder.fmul(x, x), _HALF))
_pair_sums = emitted(Vector)(lambda builder, x: across(builder, Builder.fadd, x, (1,)))


@emitted(Vector)
def _store_rounded(builder: Builder, record: Any, chunk: ir.Value, x: ir.Value) -> ir.Value:
    whole, kind = vectors.rounded(builder, x), ir.VectorType(I8, CHUNK)
    place = pointer(builder, record.data, kind, builder.mul(chunk, I64(CHUNK)))
    builder.store(builder.trunc(builder.fptosi(whole, INTEGERS), kind), place, align=1)
    return whole


@emitted(types.void)
def _store_start(builder: Builder, record: Any, chunk: ir.Value, summed: ir.Value) -> None:
    """-128 × Σx of the run that begins with this chunk: of each half in 16 bits, or of both in 32."""
    starts = builder.mul(across(builder, Builder.add, builder.fptosi(summed, INTEGERS), _HALF), INTEGERS(-128))
    halves = builder.shuffle_vector(starts, starts, ir.VectorType(I32, 2)([0, 2]))
    whole = call(builder, "llvm.vector.reduce.add.v2i32", I32, halves)
    word = builder.trunc(halves, ir.VectorType(I16, 2)) if DOT.is_narrow else whole
    builder.store(word, pointer(builder, record.data, word.type, SLAB * CHUNK, builder.mul(chunk, I64(4))), align=4)
