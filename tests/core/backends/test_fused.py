"""The fused pass on small random Llamas, against the same model in plain NumPy. No converter is needed."""

import json
import multiprocessing
import os
import shutil
import threading
import time
from contextlib import closing
from itertools import repeat

import numpy as np
import pytest

from core.backends.base import Feed, Sequence, UnsupportedError
from core.backends.blocks import BLOCK, CacheFullError
from core.backends.fused import arrays, model, team, weights
from core.backends.fused.dot import INPUT_NORM, INPUT_PAIR, TILE
from core.backends.fused.model import FusedModel
from core.backends.llama import Checkpoint, linears
from core.backends.quantization import rotation, smooth_and_rotate
from tests.core.backends.test_dot import decoded, half_norms, pair_sums

VOCABULARY, CONTEXT, LAYERS = 75, 400, 2
SHAPES = {  # family, hidden, heads, KV heads, head size, MLP, bits
    "grouped": ("smollm3", 96, 6, 2, 64, 384, 8),
    "wide heads": ("qwen3", 128, 2, 2, 128, 160, 8),
    "four bits": ("qwen3", 288, 4, 2, 64, 608, 4),
}
TEXT = np.random.default_rng(0).integers(VOCABULARY, size=CONTEXT).tolist()


def random_llama(shape):
    family, hidden, heads, kv_heads, size, inner, _ = SHAPES[shape]
    config = {"model_type": family, "num_hidden_layers": LAYERS, "rms_norm_eps": 1e-5, "no_rope_layers": [1, 0]}
    config |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    chance = np.random.default_rng(1)

    def normal(*shape, scale=1.0, mean=0.0):
        return chance.normal(mean, scale, shape).astype(np.float32)

    inputs = {"qkv": hidden, "output": heads * size, "gate_up": hidden, "down": inner, "head": hidden}
    outputs = {
        "qkv": [heads * size, *[kv_heads * size] * 2],
        "output": [hidden],
        "gate_up": [inner] * 2,
        "down": [hidden],
    }
    matrices, norms = {"lm_head": (VOCABULARY, hidden)}, {"model.norm": hidden}
    for layer in (f"model.layers.{layer}." for layer in range(LAYERS)):
        for name, modules in linears(config).items():
            matrices |= {layer + each: (rows, inputs[name]) for each, rows in zip(modules, outputs[name], strict=True)}
        norms |= {layer + norm: hidden for norm in weights.NORMS.values()}
        norms |= {f"{layer}self_attn.{each}_norm": size for each in "qk"}
    tensors = {f"{name}.weight": normal(*each, scale=each[1] ** -0.5) for name, each in matrices.items()}
    tensors |= {f"{name}.bias": normal(each[0], scale=0.1) for name, each in matrices.items()}
    tensors |= {f"{name}.weight": normal(width, scale=0.2, mean=1) for name, width in norms.items()}
    tensors["model.embed_tokens.weight"] = normal(VOCABULARY, hidden, scale=0.4)
    seen = repeat({name: normal(9, width) for name, width in inputs.items()})
    return Checkpoint(config, (1e4 ** -np.arange(0, 1, 2 / size)).astype(np.float32), tensors.get, seen)


def in_numpy(llama, tokens):
    config, size, places = llama.config, 2 * len(llama.frequencies), np.arange(len(tokens))
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]

    def norm(name, x):
        return x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + 1e-5) * llama.tensor(f"{name}.weight")

    def linear(name, x):
        return x @ llama.tensor(f"{name}.weight").T + llama.tensor(f"{name}.bias")

    def rope(x):
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * np.outer(places, llama.frequencies))
        return np.concatenate([turned.real, turned.imag], axis=-1)

    x = llama.tensor("model.embed_tokens.weight")[tokens].astype(float)
    for number in range(LAYERS):
        layer = f"model.layers.{number}"
        normed = norm(f"{layer}.input_layernorm", x)
        q, k, v = (
            linear(f"{layer}.self_attn.{n}_proj", normed).reshape(len(x), -1, size).swapaxes(0, 1) for n in "qkv"
        )
        if config["model_type"] == "qwen3":
            q, k = norm(f"{layer}.self_attn.q_norm", q), norm(f"{layer}.self_attn.k_norm", k)
        if config["model_type"] != "smollm3" or config["no_rope_layers"][number]:
            q, k = rope(q), rope(k)
        k, v = (np.repeat(each, heads // kv_heads, axis=0) for each in (k, v))
        shares = np.exp(q @ k.swapaxes(1, 2) / size**0.5) * (places[:, None] >= places)
        attended = shares / shares.sum(axis=-1, keepdims=True) @ v
        x = x + linear(f"{layer}.self_attn.o_proj", attended.swapaxes(0, 1).reshape(len(x), -1))
        normed = norm(f"{layer}.post_attention_layernorm", x)
        gate, up = linear(f"{layer}.mlp.gate_proj", normed), linear(f"{layer}.mlp.up_proj", normed)
        x = x + linear(f"{layer}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
    return linear("lm_head", norm("model.norm", x))


@pytest.fixture(scope="module", params=SHAPES)
def shape(request):
    return request.param


@pytest.fixture(scope="module")
def folder(shape, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fused")
    weights.write(folder, random_llama(shape), bits=SHAPES[shape][-1])
    return folder


@pytest.fixture
def load(folder, request):
    compiled = request.config.cache.mkdir("draftrace") / "compiled"
    return lambda threads=2, context=CONTEXT, folder=folder: FusedModel(folder, context, threads, compiled)


def afresh(fused, text, width=CONTEXT):
    with closing(fused.open(len(text))) as sequence:
        parts = [text[start : start + width] for start in range(0, len(text), width)]
        return np.concatenate([fused.forward([Feed(sequence, part, len(part))])[0] for part in parts])


def assert_near(logits, expected, bits):
    """Each product rounds by 1.4% at 8 bits, and by 10% at 4."""
    assert logits.shape == expected.shape
    assert np.abs(logits - expected).mean(axis=1).max() < {8: 0.06, 4: 0.35}[bits] * expected.std()


def test_the_pass_gives_the_models_logits(load, shape, folder):
    _, hidden, *_, inner, bits = SHAPES[shape]
    assert weights.load(folder).down.tiles.nbytes == LAYERS * hidden * inner * bits // 8
    assert_near(afresh(load(), TEXT[:200]), in_numpy(random_llama(shape), TEXT[:200]), SHAPES[shape][-1])


def test_weights_of_the_first_format_still_run(load, shape, folder, tmp_path):
    """They were rotated in blocks of up to 128 inputs, and their fused.json has no number."""
    llama = random_llama(shape)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    settings = json.loads((folder / "fused.json").read_text())
    (tmp_path / "fused.json").write_text(json.dumps({key: settings[key] for key in ("epsilon", "kv_heads", "group")}))

    def first_format(name, modules, norm):
        floats = np.concatenate([llama.tensor(f"{module}.weight") for module in modules])
        rotated, smoothing = smooth_and_rotate(np.pad(floats, [(0, -len(floats) % TILE), (0, 0)]), seen[name])
        scales = np.maximum(np.abs(rotated).max(axis=1) / 127, half_norms(rotated) / 213).astype(np.float32) + 1e-20
        gains = llama.tensor(f"{norm}.weight")
        factors = (
            (1 if gains is None else gains) * smoothing * np.resize(rotation(len(smoothing))[:, 0], len(smoothing))
        )
        integers = np.rint(rotated / scales[:, None]).astype(np.int8)
        return integers.reshape(-1, TILE, len(smoothing) // 32, 8, 4).transpose(0, 2, 3, 1, 4), scales, factors

    seen = next(llama.inputs)
    stacks = {"head": [first_format("head", ["lm_head"], "model.norm")]}
    for name, modules in linears(llama.config).items():
        stacks[name] = [
            first_format(name, [layer + each for each in modules], layer + weights.NORMS.get(name, ""))
            for layer in (f"model.layers.{layer}." for layer in range(LAYERS))
        ]
    for name, layers in stacks.items():
        for field, each in zip(("tiles", "scales", "factors"), zip(*layers, strict=True), strict=True):
            np.save(tmp_path / f"{name}-{field}.npy", np.ascontiguousarray(np.stack(each)))
    assert_near(afresh(load(folder=tmp_path), TEXT[:40]), in_numpy(llama, TEXT[:40]), 8)


def test_logits_are_bit_identical_at_every_width_and_on_any_number_of_threads(load):
    singly = afresh(load(1), TEXT[:180], width=1)
    for threads, width in [(1, 180), (2, 2), (3, 5), (3, 17), (2, 33), (16, 9), (16, 180)]:
        np.testing.assert_array_equal(afresh(load(threads), TEXT[:180], width), singly)


def test_inputs_keep_to_the_limits_of_the_dot_product(load, monkeypatch):
    seen = []

    def noting(*arguments):
        team.run_together(*arguments)
        seen.append(decoded(arguments[-1].records, arguments[-1].hidden.shape[1]))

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
        wrote.update(np.flatnonzero(~np.isnan(arguments[-1].rotated[:, 0, 0])).tolist())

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
