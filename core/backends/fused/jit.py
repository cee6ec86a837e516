"""How this package's functions are compiled, and cached."""

import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils, serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])
Builder: TypeAlias = ir.IRBuilder
I8, I16, I32, I64, F16, F32 = *map(ir.IntType, (8, 16, 32, 64)), ir.HalfType(), ir.FloatType()
CACHE_LINE = 64

# Without Numba's runtime nothing is allocated, and threads don't contend for arrays' reference counts.
OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
# For a function that only compiled code calls.
jit: Callable[[Function], Function] = numba.njit(no_cpython_wrapper=True, **OPTIONS)


@cache
def entry_point(function: Function, cache_folder: Path) -> Function:
    """For a function that Python calls. It releases the GIL, and its machine code is kept on disk."""
    compiled = numba.njit(function, nogil=True, **OPTIONS)
    compiled._cache = CodeCache(cache_folder / function.__name__)
    return cast(Function, compiled)


class CodeCache(NullCache):
    """Numba's own cache watches one source file, fails on a full disk, and runs damaged code."""

    def __init__(self, stem: Path) -> None:
        self._stem = stem

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        sources = [file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))]
        key = (sources, signature, context.codegen().magic_tuple(), numba.__version__, sys.version)
        self._file = Path(f"{self._stem}-{sha256(repr(key).encode()).hexdigest()[:16]}.nbc")
        with suppress(OSError):
            stored = self._file.read_bytes()
            if stored[:32] == sha256(stored[32:]).digest():
                return CompileResult._rebuild(context, *pickle.loads(stored[32:]))

    def save_overload(self, _: Any, compiled: Any) -> None:
        """Numba calls this after a miss, under its compiler's lock."""
        code = serialize.dumps(compiled._reduce())
        with suppress(OSError):  # nowhere to write only means compiling at each start
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.write_bytes(sha256(code).digest() + code)


def emitted(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)`, which writes LLVM's IR, a function that compiled code can call.

    It is given arrays as Numba's structures, with `data`, `shape` and `strides`, and integers as 64 bits wide.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Builder, signature: Any, packed: Any) -> Any:
            def unpacked(value: ir.Value, kind: Any) -> Any:
                if isinstance(kind, numba.types.Array):
                    return context.make_array(kind)(context, builder, value)
                is_integer = isinstance(kind, numba.types.Integer)
                return context.cast(builder, value, kind, numba.int64) if is_integer else value

            return emit(builder, *map(unpacked, cgutils.unpack_tuple(builder, packed[0]), signature.args[0]))

        def typed(_: Any, *arguments: Any) -> Any:
            return result(numba.types.StarArgTuple.from_types(arguments)), generate

        return intrinsic(typed)

    return decorate


def call(builder: Builder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def cases(builder: Builder, value: ir.Value, options: Sequence[int]) -> Iterator[int]:
    """A switch: the loop's body emits the code for each option. Any other value counts as the last."""
    blocks, done = [builder.append_basic_block() for _ in options], builder.append_basic_block()
    switch = builder.switch(value, blocks[-1])
    for option, block in zip(options, blocks, strict=True):
        switch.add_case(I64(option), block)
        builder.position_at_end(block)
        yield option
        builder.branch(done)
    builder.position_at_end(done)


def pointer(builder: Builder, start: ir.Value, kind: ir.Type, *offsets: ir.Value | int) -> ir.Value:
    """To a value of this kind, some bytes after `start`."""
    place = builder.bitcast(start, I8.as_pointer())
    for offset in offsets:
        place = builder.gep(place, [I64(offset) if isinstance(offset, int) else offset])
    return builder.bitcast(place, kind.as_pointer())


def row_of(builder: Builder, array: Any, row: ir.Value) -> ir.Value:
    return pointer(builder, array.data, I8, builder.mul(row, builder.extract_value(array.strides, 0)))


def length(builder: Builder, array: Any) -> ir.Value:
    return builder.extract_value(array.shape, 0)


def broadcast(builder: Builder, value: ir.Value, count: int) -> ir.Value:
    first = builder.insert_element(ir.VectorType(value.type, count)(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, count)(None))


def swapped(builder: Builder, x: ir.Value, distance: int) -> ir.Value:
    """Each lane trades places with the one at this distance."""
    return builder.shuffle_vector(x, x, ir.VectorType(I32, x.type.count)([n ^ distance for n in range(x.type.count)]))


def prefetch(builder: Builder, start: ir.Value, *offsets: ir.Value | int) -> None:
    """Ask for a cache line. It reads nothing, so any address is safe."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer(builder, start, I8, *offsets), I32(0), I32(3), I32(1))
