"""The fused pass on small random Llamas, against the same model in plain NumPy. No converter is needed."""

import multiprocessing
import os
import shutil
import threading
import time
from contextlib import closing
from functools import cache

import numpy as np
import pytest

from core.backends.base import Feed, Sequence, UnsupportedError
from core.backends.blocks import BLOCK, CacheFullError
from core.backends.fused import arrays, model, team, weights
from core.backends.fused.dot import CHUNK, INPUT_NORM, INPUT_PAIR, WEIGHT_NORM
from core.backends.fused.model import FusedModel
from core.backends.llama import Llama, Projection
from tests.core.backends.test_dot import half_norms, pair_sums

VOCABULARY, CONTEXT, LAYERS = 75, 400, 2
SHAPES = {  # hidden, heads, KV heads, head size, MLP, whether heads are normalized
    "grouped": (96, 6, 2, 64, 384, False),
    "wide heads": (128, 2, 2, 128, 160, True),
}
TEXT = np.random.default_rng(0).integers(VOCABULARY, size=CONTEXT).tolist()


@cache
def random_llama(shape):
    hidden, heads, kv_heads, size, inner, normalized = SHAPES[shape]
    chance = np.random.default_rng(1)

    def normal(*shape, scale=1.0, mean=0.0):
        return chance.normal(mean, scale, shape).astype(np.float32)

    def projection(outputs, inputs, has_norm):
        gains = normal(inputs, scale=0.2 * has_norm, mean=1)
        return Projection(
            normal(outputs, inputs, scale=inputs**-0.5), normal(outputs, scale=0.1), gains, normal(9, inputs)
        )

    sizes = {
        "qkv": ((heads + 2 * kv_heads) * size, hidden, True),
        "output": (hidden, heads * size, False),
        "gate_up": (2 * inner, hidden, True),
        "down": (hidden, inner, False),
        "head": (VOCABULARY, hidden, True),
    }
    projections = {(name, layer): projection(*each) for name, each in sizes.items() for layer in range(LAYERS)}
    return Llama(
        layers=LAYERS,
        heads=heads,
        kv_heads=kv_heads,
        epsilon=1e-5,
        embeddings=chance.integers(-127, 128, (VOCABULARY, hidden), np.int8),
        embedding_scales=normal(VOCABULARY, scale=0.001, mean=0.005),
        frequencies=(1e4 ** -np.arange(0, 1, 2 / size)).astype(np.float32),
        has_rope=[True, not normalized],
        head_gains=normal(LAYERS * normalized, 2, size, scale=0.2, mean=1),
        projection=lambda name, layer: projections[name, layer],
    )


def in_numpy(llama, tokens):
    def norm(x):
        return x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + llama.epsilon)

    def linear(name, layer, x):
        projection = llama.projection(name, layer)
        return (x * projection.gains) @ projection.weights.T + projection.biases

    def rope(x):
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * np.outer(places, llama.frequencies))
        return np.concatenate([turned.real, turned.imag], axis=-1)

    size, places = 2 * len(llama.frequencies), np.arange(len(tokens))
    x = llama.embeddings[tokens] * llama.embedding_scales[tokens, None].astype(float)
    for layer in range(llama.layers):
        heads = linear("qkv", layer, norm(x)).reshape(len(x), -1, size).swapaxes(0, 1)
        q, k, v = np.split(heads, [llama.heads, llama.heads + llama.kv_heads])
        if llama.head_gains.size:
            q, k = norm(q) * llama.head_gains[layer, 0], norm(k) * llama.head_gains[layer, 1]
        if llama.has_rope[layer]:
            q, k = rope(q), rope(k)
        k, v = (np.repeat(each, llama.heads // llama.kv_heads, axis=0) for each in (k, v))
        shares = np.exp(q @ k.swapaxes(1, 2) / size**0.5) * (places[:, None] >= places)
        attended = shares / shares.sum(axis=-1, keepdims=True) @ v
        x = x + linear("output", layer, attended.swapaxes(0, 1).reshape(len(x), -1))
        gate, up = np.split(linear("gate_up", layer, norm(x)), 2, axis=1)
        x = x + linear("down", layer, gate / (1 + np.exp(-gate)) * up)
    return linear("head", 0, norm(x))


@pytest.fixture(scope="module", params=SHAPES)
def shape(request):
    return request.param


@pytest.fixture(scope="module")
def folder(shape, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fused")
    weights.save(random_llama(shape), folder)
    return folder


@pytest.fixture
def load(folder, request):
    compiled = request.config.cache.mkdir("draftrace") / "compiled"
    return lambda threads=2, context=CONTEXT: FusedModel(folder, context, threads, compiled)


def afresh(fused, text, width=CONTEXT):
    with closing(fused.open(len(text))) as sequence:
        parts = [text[start : start + width] for start in range(0, len(text), width)]
        return np.concatenate([fused.forward([Feed(sequence, part, len(part))])[0] for part in parts])


def test_the_pass_gives_the_models_logits(load, shape):
    expected, logits = in_numpy(random_llama(shape), TEXT[:200]), afresh(load(), TEXT[:200])
    assert logits.shape == expected.shape
    assert np.abs(logits - expected).mean(axis=1).max() < 0.06 * expected.std()  # each product rounds by 1.4%


def test_logits_are_bit_identical_at_every_width_and_on_any_number_of_threads(load):
    singly = afresh(load(1), TEXT[:180], width=1)
    for threads, width in [(1, 180), (2, 2), (3, 5), (3, 17), (2, 33), (16, 9), (16, 180)]:
        np.testing.assert_array_equal(afresh(load(threads), TEXT[:180], width), singly)


def test_weights_and_inputs_keep_to_the_limits_of_the_dot_product(load, monkeypatch):
    chance, seen = np.random.default_rng(0), []
    spiky = (chance.normal(size=(64, 128)) ** 5).astype(np.float32)
    tiles = weights.quantize(Projection(spiky, np.zeros(64), np.ones(128), spiky)).tiles
    assert 0.95 * WEIGHT_NORM < half_norms(tiles.transpose(0, 3, 1, 2, 4).reshape(64, -1)).max() <= WEIGHT_NORM

    def noting(*arguments):
        team.run_together(*arguments)
        records, hidden = arguments[-1].records, arguments[-1].hidden.shape[1]
        seen.append(records[: hidden // CHUNK, :, :CHUNK].swapaxes(0, 1).reshape(-1, hidden))

    monkeypatch.setattr(model, "run_together", noting)
    afresh(load(), TEXT)
    inputs = np.concatenate(seen)
    assert INPUT_NORM - 3 < half_norms(inputs).max() <= INPUT_NORM
    assert INPUT_PAIR - 3 < pair_sums(inputs).max() <= INPUT_PAIR


@pytest.fixture
def fences(monkeypatch):
    """Puts NaNs around and in all that the pass writes to, so that a stray read spoils logits and a write is seen."""
    made = []

    def fenced(shape, dtype=np.float32):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        made.append(np.full(size + 2 * 4096, 0xFF, np.uint8))
        return made[-1][4096 : 4096 + size].view(dtype).reshape(shape)

    for module in (arrays, model):
        monkeypatch.setattr(module, "aligned", fenced)
    yield
    assert made and all((buffer[:4096] == 0xFF).all() and (buffer[-4096:] == 0xFF).all() for buffer in made)


def bad_feeds(sequence, other):
    here = sequence.length
    return [
        *(Feed(sequence, [1, token]) for token in (-1, VOCABULARY, 2**40)),
        *(Feed(sequence, [1, 2], rows) for rows in (-1, 0, 3)),
        *(Feed(sequence, [1, 2], parents=each) for each in ([here - 1], [here, 0], [-2, 0], [here - 1, here + 1])),
        Feed(sequence, []),
        Feed(sequence, [1] * (sequence.capacity + 1)),
        Feed(other, [1]),
        Feed(Sequence(sequence.model, 10), [1]),
    ]


@pytest.mark.parametrize("seed", range(3))
def test_random_trees_rollbacks_and_bad_feeds_in_shared_passes(load, fences, seed):
    """Every row must be what its own text gives alone, and a refused pass must change nothing."""
    chance, fused, alone = np.random.default_rng(seed), load(1 + seed, context=96), load(1)
    texts = {fused.open(capacity): [] for capacity in (33, 70, 96)}  # for each slot, the text that ends in it
    for _ in range(40):
        feeds = []
        for sequence, held in texts.items():
            tokens, parents = chance.integers(VOCABULARY, size=chance.integers(1, 24)).tolist(), []
            for token in tokens:
                parent = len(held) - 1 - min(len(held), int(chance.geometric(0.6)) - 1)
                while parent >= 0 and len(held[parent]) == sequence.capacity:
                    parent -= 1
                parents.append(parent)
                held.append([*(held[parent] if parent >= 0 else []), token])
            feeds.append(Feed(sequence, tokens, int(chance.integers(1, len(tokens) + 1)), parents=parents))
        bad = bad_feeds(feeds[-1].sequence, feeds[0].sequence)
        with pytest.raises(ValueError, match=r"."):
            fused.forward([feeds[0], bad[chance.integers(len(bad))]])

        for feed, logits in zip(feeds, fused.forward(feeds), strict=True):
            row = chance.integers(-feed.logits_to_keep, 0)
            np.testing.assert_array_equal(logits[row], afresh(alone, texts[feed.sequence][row])[-1])

        for sequence, held in texts.items():
            if chance.random() < 0.5:
                slot = int(chance.integers(len(held) // 2, len(held)))
                sequence.keep(slot)
                held[:] = [held[slot][:end] for end in range(1, len(held[slot]) + 1)]
    for sequence in texts:
        sequence.close()
    assert sorted(fused.pool.free) == list(range(fused.pool.end))


def test_a_tree_that_overfills_the_cache_is_refused_and_changes_no_sequence(load, fences):
    fused = load(context=33)
    with closing(fused.open(33)) as other, closing(fused.open(33)) as sequence:
        fused.forward([Feed(sequence, TEXT[:32])])
        leaves = fused.pool.end * BLOCK
        with pytest.raises(CacheFullError):
            fused.forward([Feed(other, [1]), Feed(sequence, [1] * leaves, parents=[31] * leaves)])
        assert (other.length, sequence.length) == (0, 32)
        (logits,) = fused.forward([Feed(sequence, list(range(70)), parents=[31] * 70)])
    np.testing.assert_array_equal(logits[0], afresh(load(), [*TEXT[:32], 69])[-1])


@pytest.mark.parametrize("file", ["qkv-tiles", "down-factors", "head-scales", "embeddings", "frequencies", "has_rope"])
def test_weights_of_the_wrong_shape_are_refused(folder, tmp_path, file):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    np.save(tmp_path / f"{file}.npy", np.load(folder / f"{file}.npy")[..., 1:])
    with pytest.raises(UnsupportedError, match="not of the shape"):
        weights.load(tmp_path)


def test_a_pass_goes_on_without_a_thread_that_is_held_up(load):
    fused, released = load(3), threading.Event()
    expected = afresh(fused, TEXT[:40], width=8)
    team._worker(0).put((released.wait, ()))
    try:
        np.testing.assert_array_equal(afresh(fused, TEXT[:40], width=8), expected)
    finally:
        released.set()  # it now runs those passes late, beside the next ones
    np.testing.assert_array_equal(afresh(fused, TEXT[:40], width=8), expected)


def threads_that_wrote(fused, monkeypatch):
    """Over passes, until all have had a share or ten seconds are up. Each has its own row of `rotated`, for one."""
    wrote, expected, deadline = set(), afresh(fused, TEXT), time.monotonic() + 10

    def noting(*arguments):
        arguments[-1].rotated[:] = np.nan
        team.run_together(*arguments)
        wrote.update(np.flatnonzero(~np.isnan(arguments[-1].rotated[:, 0])).tolist())

    monkeypatch.setattr(model, "run_together", noting)
    while len(wrote) < fused.threads and time.monotonic() < deadline:
        np.testing.assert_array_equal(afresh(fused, TEXT), expected)
    return wrote


def test_a_second_thread_shares_the_work_even_after_a_job_failed_on_it(load, monkeypatch):
    team._worker(0).put((int, ("not a number",)))
    assert threads_that_wrote(load(2), monkeypatch) == {0, 1}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_starts_threads_of_its_own(load, monkeypatch):
    fused = load(2)
    afresh(fused, TEXT)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(len(threads_that_wrote(fused, monkeypatch))), daemon=True
    )
    child.start()
    child.join(30)
    assert child.exitcode == 2


@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="needs a clock for each thread")
def test_idle_threads_use_no_cpu(load):
    afresh(load(3), TEXT[:40])
    drained = threading.Barrier(3)
    for number in range(2):
        team._worker(number).put((drained.wait, ()))
    drained.wait()
    clocks = [time.pthread_getcpuclockid(each.ident) for each in threading.enumerate() if each.name.startswith("fused")]
    before = sum(map(time.clock_gettime, clocks))
    time.sleep(0.3)
    assert len(clocks) >= 2 and sum(map(time.clock_gettime, clocks)) - before < 0.01
