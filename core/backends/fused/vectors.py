"""32 floats as one value, which LLVM keeps in as many registers as this CPU needs for them.

Every element takes the same instructions, so a result never depends on where in an array it stands.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from core.backends import cpu
from core.backends.fused import jit
from core.backends.fused.jit import F16, F32, I32, I64, Builder, broadcast, call, emitted, pointer, swapped

Operation = Callable[..., ir.Value]

LANES, ALL = 32, (16, 8, 4, 2, 1)  # and all the distances between two lanes
FLOATS, HALVES, INTEGERS = (ir.VectorType(kind, LANES) for kind in (F32, F16, I32))
LARGEST_HALF = 65504.0
# Rows whose sums fit in the registers, beside what they are multiplied by.
REGISTER_ROWS = 8 if "avx512f" in cpu.compiled_features() else 2


class VectorType(types.Type):
    """Numba's type for FLOATS."""


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, FLOATS)


Vector = VectorType("Vector")


def _as_vector(builder: Builder, value: ir.Value) -> ir.Value:
    """A number stands for a vector that is full of it."""
    if value.type == FLOATS:
        return value
    number = builder.sitofp(value, F32) if value.type == I64 else builder.fptrunc(value, F32)
    return broadcast(builder, number, LANES)


def _larger(builder: Builder, a: ir.Value, b: ir.Value, comparison: str = ">") -> ir.Value:
    """`b` where `a` is not a number."""
    return builder.select(builder.fcmp_ordered(comparison, a, b), a, b)


def _clamped(builder: Builder, x: ir.Value, limit: float) -> ir.Value:
    return _larger(builder, _larger(builder, x, FLOATS(-limit)), FLOATS(limit), "<")


def _multiply_add(builder: Builder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


def rounded(builder: Builder, x: ir.Value) -> ir.Value:
    return call(builder, f"llvm.rint.v{LANES}f32", FLOATS, x)


def _elementwise(operation: Operation) -> Any:
    return emitted(Vector)(lambda builder, *values: operation(builder, *(_as_vector(builder, x) for x in values)))


def across(builder: Builder, operation: Operation, x: ir.Value, distances: tuple[int, ...] = ALL) -> ir.Value:
    """Combine the lanes that lie these distances apart. Each of them gets the result."""
    return reduce(lambda x, distance: operation(builder, x, swapped(builder, x, distance)), distances, x)


def _define(symbol: Operation, operation: Operation) -> None:
    function = _elementwise(operation)
    overload(symbol, jit_options=jit.OPTIONS)(lambda a, b: (lambda a, b: function(a, b)) if Vector in (a, b) else None)


_define(operator.add, Builder.fadd)
_define(operator.iadd, Builder.fadd)
_define(operator.sub, Builder.fsub)
_define(operator.mul, Builder.fmul)
_define(operator.truediv, Builder.fdiv)
full = _elementwise(lambda _, x: x)
maximum = _elementwise(_larger)
absolute = _elementwise(lambda builder, x: call(builder, f"llvm.fabs.v{LANES}f32", FLOATS, x))
total = emitted(types.float32)(lambda builder, x: builder.extract_element(across(builder, Builder.fadd, x), I32(0)))
largest = emitted(types.float32)(lambda builder, x: builder.extract_element(across(builder, _larger, x), I32(0)))


@emitted(Vector)
def load(builder: Builder, array: Any, start: ir.Value) -> ir.Value:
    """From an array of floats, or of 32-bit integers."""
    kind = ir.VectorType(array.data.type.pointee, LANES)
    values = builder.load(pointer(builder, builder.gep(array.data, [start]), kind), align=4)
    return values if kind == FLOATS else builder.sitofp(values, FLOATS)


@emitted(types.void)
def store(builder: Builder, array: Any, start: ir.Value, x: ir.Value) -> None:
    builder.store(x, pointer(builder, builder.gep(array.data, [start]), FLOATS), align=4)


@emitted(types.void)
def store_halves(builder: Builder, array: Any, x: ir.Value) -> None:
    """As 16-bit floats, along a row or a column. They are kept finite, so that zero times any of them is zero."""
    halves = builder.fptrunc(_clamped(builder, x, LARGEST_HALF), HALVES)
    for lane in range(LANES):
        place = pointer(builder, jit.row_of(builder, array, I64(lane)), F16)
        builder.store(builder.extract_element(halves, I32(lane)), place)


@emitted(Vector)
def exp(builder: Builder, x: ir.Value) -> ir.Value:
    """Within 4 parts in a million. It is exactly 0 under e**-60, so that no product is a slow subnormal number."""
    power = builder.fmul(_clamped(builder, x, 60.0), FLOATS(math.log2(math.e)))
    whole = rounded(builder, power)
    rest, series = builder.fsub(power, whole), FLOATS(0.0)
    for order in reversed(range(6)):  # Taylor's series for 2**rest
        series = _multiply_add(builder, series, rest, FLOATS(math.log(2) ** order / math.factorial(order)))
    exponent = builder.shl(builder.fptosi(whole, INTEGERS), INTEGERS(23))
    result = builder.bitcast(builder.add(builder.bitcast(series, INTEGERS), exponent), FLOATS)
    return builder.select(builder.fcmp_ordered(">", x, FLOATS(-60.0)), result, FLOATS(0.0))


@emitted(Vector)
def hadamard(builder: Builder, x: ir.Value) -> ir.Value:
    """The fast Walsh-Hadamard transform, not normalized."""
    for distance in reversed(ALL):
        signs = FLOATS([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        x = _multiply_add(builder, x, signs, swapped(builder, x, distance))
    return x


@emitted(types.void)
def add_product(builder: Builder, out: Any, a: Any, b: Any, ahead: Any) -> None:
    """out[:, :LANES] += a[:, :len(b)] @ b, where b is LANES wide and of 16-bit floats. Meanwhile, fetch `ahead`.

    Rows share each load of b, and every element is summed in the order of b's rows.
    """
    rows = jit.length(builder, out)
    with cgutils.for_range_slice(builder, I64(0), rows, I64(REGISTER_ROWS)) as (first, _):
        for count in jit.cases(builder, builder.sub(rows, first), range(1, REGISTER_ROWS + 1)):
            numbers = [builder.add(first, I64(row)) for row in range(count)]
            outs = [pointer(builder, jit.row_of(builder, out, row), FLOATS) for row in numbers]
            sums = [cgutils.alloca_once_value(builder, builder.load(each, align=4)) for each in outs]
            with cgutils.for_range(builder, jit.length(builder, b)) as loop:
                line = builder.mul(loop.index, I64(2 * LANES))
                jit.prefetch(builder, ahead.data, line)
                floats = builder.fpext(builder.load(pointer(builder, b.data, HALVES, line), align=2), FLOATS)
                for row, summed in zip(numbers, sums, strict=True):
                    factor = builder.load(builder.gep(pointer(builder, jit.row_of(builder, a, row), F32), [loop.index]))
                    factor = broadcast(builder, factor, LANES)
                    builder.store(_multiply_add(builder, factor, floats, builder.load(summed)), summed)
            for each, summed in zip(outs, sums, strict=True):
                builder.store(builder.load(summed), each, align=4)
