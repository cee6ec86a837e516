"""Each CPU's dot product against NumPy, exactly. This file needs only NumPy, Numba and pytest."""

import errno
import os
import re
import subprocess
import sys
from functools import reduce
from pathlib import Path
from types import SimpleNamespace

import numba
import numpy as np
import pytest
from llvmlite import binding, ir

from core.backends import cpu
from core.backends.fused import dot, jit, vectors
from core.backends.fused.dot import CHUNK, DOTS, INPUT_NORM, INPUT_PAIR, LEVELS, RECORD, RUN, SLAB, TILE, WEIGHT_NORM
from core.backends.fused.rounding import tiled

ROWS, INPUTS = 63, (SLAB + 5) * CHUNK  # so that the last slab and the last run are partial
PROCESSORS = {
    "AVX-512 VNNI": ("x86_64-linux-gnu", "znver4", "vpdpbusd"),
    "AVX-512": ("x86_64-linux-gnu", "skylake-avx512", "vpmaddubsw"),
    "AVX-VNNI": ("x86_64-linux-gnu", "alderlake", "vpdpbusd"),
    "AVX2": ("x86_64-linux-gnu", "znver3", "vpmaddubsw"),
    "Arm dot product": ("aarch64-linux-gnu", "neoverse-n1", "sdot"),
    "Arm": ("aarch64-linux-gnu", "cortex-a72", "smlal"),
}


def half_norms(x, run=1):
    squares = np.square(np.pad(x.astype(float), [(0, 0), (0, -x.shape[1] % (run * CHUNK))]))
    return np.sqrt(squares.reshape(len(x), -1, 8 * run, 2, 2).sum(axis=(2, 4))).max(axis=(1, 2))


def pair_sums(x):
    return np.abs(x.astype(int)).reshape(len(x), -1, 2).sum(axis=2).max(axis=1)


def decoded(records, inputs):
    """The integers of each row."""
    return records[:, :, : SLAB * CHUNK].swapaxes(0, 1).reshape(records.shape[1], -1)[:, :inputs].astype(int)


def weights_at_the_limits(x, bits, chance):
    """As large as allowed, and along the inputs, against them, or at random."""
    weights = np.concatenate([x, -x, chance.normal(size=(TILE, INPUTS))])[:TILE]
    weights *= (WEIGHT_NORM[bits] / half_norms(weights, RUN[bits]))[:, None]
    if bits == 8:
        return weights.clip(-127, 127).astype(np.int8)
    sizes = np.array(LEVELS[8:])
    below = sizes[np.searchsorted(sizes, np.abs(0.99 * weights), "right").clip(1) - 1]
    return np.where(weights < 0, -below, below).astype(np.int8)


def assert_exact(monkeypatch, chosen):
    monkeypatch.setattr(dot, "DOT", chosen)
    monkeypatch.setattr(dot, "SWEEP_ROWS", chosen.rows)
    encode, multiply = (jit.jit(each.py_func) for each in (dot.encode, dot.multiply))

    @numba.njit
    def product(x, records, sums, tile, run):
        for row in range(len(x)):
            encode(x[row], records[:, row], run)
        multiply(sums, tile, records, np.empty(SLAB * CHUNK * TILE, np.int8), run)

    chance = np.random.default_rng(0)
    for bits in (8, 4):
        for rows in (*range(1, 14), 25, 26, 30, 60, ROWS):  # on both sides of where sweeps begin to share weights
            x = chance.normal(size=(rows, INPUTS)) * (
                chance.random((rows, INPUTS)) < chance.uniform(0.05, 1, (rows, 1))
            )
            x[:3] = np.array([np.ones(INPUTS), -np.ones(INPUTS), np.arange(INPUTS) % CHUNK < 2])[:rows]
            weights, sums = weights_at_the_limits(x, bits, chance), np.full((ROWS, TILE), 7, np.int32)
            records = np.zeros((2, rows, RECORD), np.int8)
            product(
                x.astype(np.float32),
                records,
                sums[:rows],
                tiled(weights, bits)[0],
                RUN[bits] if chosen.is_narrow else SLAB,
            )
            integers = decoded(records, INPUTS)
            assert half_norms(weights, RUN[bits]).max() <= WEIGHT_NORM[bits]
            assert half_norms(integers).max() <= INPUT_NORM and pair_sums(integers).max() <= INPUT_PAIR
            np.testing.assert_array_equal(sums[:rows], integers @ weights.astype(int).T)
            assert (sums[rows:] == 7).all()
            assert sums[0, 0] > 0.95 * 2**15 * 2 * INPUTS / CHUNK / RUN[bits]  # so the 16-bit sums were nearly full


def spelled_out(builder, name, kind, *values):
    """Each instruction as its manual defines it, for a CPU that lacks it."""

    def summed(a, b, extend_a):
        wide = ir.VectorType(jit.I32, a.type.count)
        products, group = builder.mul(extend_a(a, wide), builder.sext(b, wide)), a.type.count // kind.count
        lanes = (ir.VectorType(jit.I32, kind.count)([*range(first, wide.count, group)]) for first in range(group))
        return reduce(builder.add, (builder.shuffle_vector(products, products, each) for each in lanes))

    if "vpdpbusd" in name or "sdot" in name:
        return builder.add(values[0], summed(*values[1:], builder.sext if "sdot" in name else builder.zext))
    if "pmaddubs" in name:
        pairs = summed(*values, builder.zext)
        for bound, limit in (("smin", 2**15 - 1), ("smax", -(2**15))):
            pairs = jit.call(builder, f"llvm.{bound}.v{kind.count}i32", pairs.type, pairs, pairs.type(limit))
        return builder.trunc(pairs, kind)
    if "pmaddw" in name:
        return summed(*values, builder.sext)
    if "pshuf" in name or "tbl" in name:  # within each 16 bytes
        table, codes = values
        found = kind(None)
        for code in range(16):
            entry = builder.shuffle_vector(
                table, table, ir.VectorType(jit.I32, kind.count)([n // 16 * 16 + code for n in range(kind.count)])
            )
            found = builder.select(builder.icmp_unsigned("==", codes, kind(code)), entry, found)
        return found
    return jit.call(builder, name, kind, *values)


@pytest.mark.parametrize("name", DOTS)
def test_a_dot_product_is_exact_up_to_the_limits(name, monkeypatch):
    chosen = DOTS[name]
    if chosen is not dot.DOT:  # fewer rows compile sooner
        chosen = chosen._replace(rows=1)
    if not (chosen.features or {"neon"}) <= cpu.compiled_features():
        monkeypatch.setattr(dot, "call", spelled_out)
        monkeypatch.setattr(ir.IRBuilder, "asm", lambda *arguments, **_: arguments[4][0])
    assert_exact(monkeypatch, chosen)


def sweep_module(rows, bits):
    """One sweep as a function of raw pointers, which compiles for any processor."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [jit.I8.as_pointer()] * 4 + [jit.I64] * 2), "sweep")
    builder, (*pointers, chunks, run) = ir.IRBuilder(function.append_basic_block()), function.args
    shape = builder.insert_value(ir.ArrayType(jit.I64, 1)(None), chunks, 0)
    strides = ir.ArrayType(jit.I64, 1)([CHUNK * TILE * (bits or 8) // 8])
    arrays = [SimpleNamespace(data=each, shape=shape, strides=strides) for each in pointers]
    dot.sweep(builder, rows, bits, *arrays, run, jit.I64(4096), jit.I64(512))
    builder.ret_void()
    return module


def compiled_for(name, module):
    binding.initialize_all_targets(), binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(PROCESSORS[name][0]).create_target_machine(PROCESSORS[name][1], opt=3)
    parsed = binding.parse_assembly(str(module))
    parsed.triple = machine.triple
    parsed.verify()
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(parsed, passes)
    return machine, parsed


@pytest.mark.parametrize("bits", [8, 4, None])
@pytest.mark.parametrize("name", DOTS)
def test_a_full_sweep_keeps_its_sums_in_registers(name, bits, monkeypatch):
    monkeypatch.setattr(dot, "DOT", chosen := DOTS[name])
    machine, module = compiled_for(name, sweep_module(chosen.rows, bits))
    blocks = re.split(r"\n\.LBB\w+:", machine.emit_assembly(module))
    inner = max(blocks, key=lambda block: block.count(PROCESSORS[name][2]))
    assert inner.count(PROCESSORS[name][2]) >= 8 * chosen.rows * chosen.registers
    inner = inner[: inner.rindex(PROCESSORS[name][2])]
    assert not re.findall(r"[yz]mm\d+, -?\d*\(%rsp\)|st[rp]\tq.*\[sp", inner)  # no vector is spilled to the stack


def test_exp_is_close_and_is_zero_for_a_masked_score():
    x = np.array([*np.linspace(-59, 59, 30), -61, -np.inf], np.float32)
    out = np.ones_like(x)
    numba.njit(lambda x, out: vectors.store(out, 0, vectors.exp(vectors.load(x, 0))))(x, out)
    np.testing.assert_allclose(out[:30], np.exp(x[:30].astype(float)), rtol=1e-5)
    assert out[30:].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("triple", "processor", "listed", "has_dot"),
    [
        ("aarch64-unknown-linux-gnu", "neoverse-n1", "+crc,+fp-armv8,+lse,+neon", True),  # as LLVM lists a Graviton 2
        ("aarch64-unknown-linux-gnu", "cortex-a72", "+crc,+fp-armv8,+neon", False),
        ("aarch64-unknown-linux-gnu", "generic", "", False),
        ("arm64-apple-darwin", "apple-m1", "", True),
    ],
)
def test_arms_dot_product_is_used_wherever_llvm_can_compile_it(triple, processor, listed, has_dot):
    binding.initialize_all_targets(), binding.initialize_all_asmprinters()
    assert cpu.compiled_features((triple, processor, listed)) == ({"neon", "dotprod"} if has_dot else {"neon"})


@pytest.mark.skipif("avx2" not in cpu.features(), reason="needs a CPU with AVX2")
@pytest.mark.parametrize("setting", ["CPU_NAME=generic", "ENABLE_AVX=0", "CPU_FEATURES=+avx2", "DISABLE_JIT=1"])
def test_the_fused_pass_is_refused_where_numba_would_not_compile_it(setting):
    name, value = setting.split("=")
    code = "from core.backends import cpu; print('avx2' in cpu.features(), cpu.why_not_fused())"
    said = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {f"NUMBA_{name}": value}, text=True)
    assert said.startswith("True the fused pass needs") and cpu.why_not_fused() is None


def doubled(x):
    return 2 * x


def compile_doubled(folder):
    """Whether it came from the cache."""
    function = jit.entry_point.__wrapped__(doubled, folder)
    assert function(21) == 42
    return bool(function.stats.cache_hits)


@pytest.mark.parametrize(
    "damage",
    [lambda code: code[: len(code) // 2], lambda _: b"", lambda code: code[:600] + bytes(200) + code[800:]],
    ids=["truncated", "empty", "zeroed"],
)
def test_damaged_machine_code_is_compiled_again(tmp_path, damage):
    assert [compile_doubled(tmp_path), compile_doubled(tmp_path)] == [False, True]
    (file,) = tmp_path.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [compile_doubled(tmp_path), compile_doubled(tmp_path)] == [False, True]


def test_a_full_disk_only_means_that_machine_code_is_not_kept(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    assert [compile_doubled(tmp_path), compile_doubled(tmp_path)] == [False, False]
