"""Each CPU's dot product against NumPy, exactly. This file needs only NumPy, Numba and pytest."""

import errno
import os
import platform
import subprocess
import sys
from functools import partial, reduce
from pathlib import Path

import numba
import numpy as np
import pytest
from llvmlite import binding, ir

from core.backends import cpu
from core.backends.fused import dot, jit, vectors
from core.backends.fused.dot import CHUNK, DOTS, INPUT_NORM, INPUT_PAIR, RECORD, TILE, WEIGHT_NORM
from core.backends.fused.weights import tiled

ROWS, INPUTS = 9, 4 * CHUNK
VNNI = ["AVX-512 VNNI", "AVX-VNNI"]


def half_norms(x):
    return np.sqrt(np.square(x.astype(float)).reshape(len(x), -1, 8, 2, 2).sum(axis=(2, 4))).max(axis=(1, 2))


def pair_sums(x):
    return np.abs(x.astype(int)).reshape(len(x), -1, 2).sum(axis=2).max(axis=1)


def at_the_limits(seed):
    """Rows that are as large as allowed, and weights that lie along them, against them, or at random."""
    chance = np.random.default_rng(seed)
    x = chance.normal(size=(ROWS, INPUTS)) * (chance.random((ROWS, INPUTS)) < np.linspace(0.05, 1, ROWS)[:, None])
    x[0], x[1], x[2] = 1, -1, np.arange(INPUTS) % CHUNK < 2
    x *= np.minimum(INPUT_NORM / half_norms(x), (INPUT_PAIR - 1) / np.abs(x).reshape(ROWS, -1, 2).sum(2).max(1))[
        :, None
    ]
    weights = np.concatenate([x, -x, chance.normal(size=(TILE - 2 * ROWS, INPUTS))])
    weights *= np.minimum(WEIGHT_NORM / half_norms(weights), 127 / np.abs(weights).max(axis=1))[:, None]
    return x.astype(np.int8), weights.astype(np.int8)


@numba.njit
def write_records(x, records):
    for row in range(len(x)):
        for chunk in range(len(records)):
            dot.store_chunk(records[chunk, row], vectors.load(x[row], chunk * CHUNK))


def assert_exact(name):
    multiply = jit.emitted(numba.void)(partial(dot.emit_multiply, DOTS[name]))
    compiled, largest = numba.njit(lambda sums, tile, records: multiply(sums, tile, records)), 0
    for seed in range(20):
        x, weights = at_the_limits(seed)
        records, sums = np.zeros((INPUTS // CHUNK, ROWS, RECORD), np.int8), np.zeros((ROWS, TILE), np.int32)
        write_records(x.astype(np.float32), records)
        rows = 1 + seed % ROWS
        compiled(sums[:rows], tiled(weights)[0], records)
        np.testing.assert_array_equal(sums[:rows], x[:rows].astype(int) @ weights.astype(int).T)
        assert not sums[rows:].any()
        largest = max(largest, sums.max())
    assert largest > 0.97 * 2**15 * 2 * INPUTS // CHUNK  # so the 16-bit sums were nearly full


@pytest.mark.parametrize("name", DOTS)
def test_a_dot_product_is_exact_up_to_the_limits(name):
    if not DOTS[name].features <= cpu.compiled_features():
        pytest.skip(f"This CPU has no {name}.")
    assert_exact(name)


@pytest.mark.parametrize("name", VNNI)
def test_vnni_is_exact_with_its_instruction_spelled_out(name, monkeypatch):
    """So that a CPU without it still checks the rest."""

    def vpdpbusd(builder, _, kind, sums, unsigned, signed):
        wide = ir.VectorType(jit.I32, unsigned.type.count)
        products = builder.mul(builder.zext(unsigned, wide), builder.sext(signed, wide))
        fours = (builder.shuffle_vector(products, products, kind([*range(first, wide.count, 4)])) for first in range(4))
        return reduce(builder.add, fours, sums)

    monkeypatch.setattr(dot, "call", vpdpbusd)
    assert_exact(name)


@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="Numba's LLVM has no x86 here")
@pytest.mark.parametrize(("name", "processor"), [(VNNI[0], "znver4"), (VNNI[1], "alderlake")])
def test_vnni_compiles_to_its_instruction(name, processor):
    bytes_, module = ir.VectorType(jit.I8, 4 * DOTS[name].outputs), ir.Module()
    kind = ir.FunctionType(ir.VectorType(jit.I32, DOTS[name].outputs), [bytes_, bytes_, jit.I8.as_pointer()])
    function = ir.Function(module, kind, "sums")
    builder, (weights, inputs, record) = ir.IRBuilder(function.append_basic_block()), function.args
    builder.ret(DOTS[name].emit(builder, [weights], [inputs], record))
    binding.initialize_native_target(), binding.initialize_native_asmprinter()
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    assembly = binding.Target.from_default_triple().create_target_machine(processor).emit_assembly(parsed)
    register = "zmm" if bytes_.count == 64 else "ymm"
    assert f"vpdpbusd\t%{register}1, %{register}0" in assembly  # the weights are the unsigned operand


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
