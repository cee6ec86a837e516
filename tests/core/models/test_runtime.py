"""Real models on OpenVINO."""

from contextlib import closing
from typing import get_args

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

from core import generate, load_pair, race
from core.backends import cpu
from core.backends.base import Feed, UnsupportedError
from core.backends.openvino import graph, integer
from core.backends.openvino.openvino_core import openvino_core
from core.backends.selfcheck import SAMPLE, divergence, widest_exact_pass
from core.backends.uncached import read_afresh
from core.engine.batch import Batch
from core.models import costs
from tests.core.engine.test_batch import run, submit
from tests.models import FULL_PRECISION, GPT2, NEOX, SMALL, SMOL
from tests.toy import ToyModel, random_logits

PROMPT = "Explain in a few sentences why the sky is blue."


@pytest.fixture(scope="module")
def small_pair():
    return load_pair(**SMALL)


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr(costs, "measure", lambda *_: costs.Costs())
    monkeypatch.setattr(costs, "cheapest_width", lambda _: 1)
    monkeypatch.setattr(costs, "NOISY", -1)  # so that these aren't kept


@pytest.mark.slow
def test_full_precision_matches_transformers_token_for_token(untimed):
    import torch
    from transformers import AutoModelForCausalLM

    pair = load_pair(**FULL_PRECISION)
    inputs = pair.tokenizer.pretrained.apply_chat_template(
        [{"role": "user", "content": PROMPT}], add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    original = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    expected = original.generate(**inputs, max_new_tokens=40, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert race(pair, PROMPT, max_new_tokens=40).autoregressive.token_ids == expected.tolist()


@pytest.mark.parametrize("settings", [{}, {"k": 16}, {"temperature": 0.8, "top_p": 0.95, "k": 3, "drafter": "model"}])
def test_both_lanes_write_the_same_text(small_pair, settings):
    record = race(small_pair, PROMPT, max_new_tokens=32, **settings)
    assert record.setup.bit_identical and record.identical
    assert "blue" in record.speculative.text


@pytest.mark.slow
@pytest.mark.parametrize("models", [GPT2, NEOX], ids=["gpt2", "neox"])
def test_other_architectures_continue_a_text(models, untimed):
    pair = load_pair(**models, threads=2)
    record = race(pair, "one, two, three, four, five, six, seven. one, two, three, four, five,", max_new_tokens=16, k=4)
    assert record.speculative.text.startswith(" six, seven")
    assert (record.identical, record.setup.bit_identical, record.setup.target.kernels) == (True, True, "standard")
    assert record.speculative.accepted > 0


@pytest.mark.parametrize("cut_at", [None, 2])
def test_logits_are_bit_identical_however_tokens_are_grouped(small_pair, monkeypatch, cut_at):
    model, text = small_pair.target, small_pair.tokenizer.encode(SAMPLE)[:48]
    if cut_at:
        monkeypatch.setattr(model, "exact_width", cut_at)

    def in_passes_of(kept):
        with closing(model.open(64)) as sequence:
            model.forward([Feed(sequence, text[:24], is_prompt=True)])
            rows = []
            for start in range(24, 48, kept):
                fed = text[start : start + kept] + [777] * (kept // 2)
                rows.append(model.forward([Feed(sequence, fed, len(fed))])[0][:kept])
                sequence.roll_back(start + kept)
            return np.concatenate(rows)

    singly = in_passes_of(1)
    for kept in (2, 3, 12):
        np.testing.assert_array_equal(in_passes_of(kept), singly)


def test_the_pool_gets_its_blocks_back(tiny_pair):
    model = tiny_pair.target
    sequences = [model.open(512) for _ in range(3)]
    assert not model.pool.has_room(512)
    for sequence in sequences:
        sequence.close()
    assert model.pool.has_room(3 * 512)


@pytest.mark.slow
def test_integer_kernels_stay_close_and_exact(small_pair, untimed):
    pair = load_pair(**SMALL | {"kernels": "integer", "draft": None})
    text = pair.encode(PROMPT, raw=False) + race(small_pair, PROMPT, max_new_tokens=40).speculative.token_ids
    assert (pair.setup.target.kernels, pair.setup.bit_identical) == ("integer", True)
    assert 0 < divergence(*(read_afresh(each.target, text, 40) for each in (small_pair, pair))).mean() < 0.03


@pytest.mark.parametrize("form", get_args(integer.Form))
def test_each_form_of_integer_product_gives_the_float_product(form):
    chance = np.random.default_rng(0)
    weights, seen = (chance.normal(size=(rows, 256)).astype(np.float32) for rows in (96, 40))
    seen[:, 7] *= 50  # an outlier
    x = ops.parameter([-1, 1, 256], np.float32)
    product = integer.multiply(x.output(0), integer.quantize(weights, seen), form)
    compiled = openvino_core().compile_model(ov.Model([product], [x]), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    expected = seen @ weights.T
    assert np.abs(compiled(seen[:, None])[0][:, 0] - expected).mean() < 0.01 * np.abs(expected).mean()


@pytest.mark.parametrize(
    ("features", "parameters", "form"),
    [
        ("avx2 sse4a", 1.7e9, "convolution"),  # Zen 3
        ("avx2 avx512bw", 1.7e9, "matmul"),  # Skylake
        ("avx2 avx512bw avx512vnni sse4a", 1.7e9, "matmul"),  # Zen 4
        ("avx2 avx512bw avx512vnni", 1.7e9, None),  # Ice Lake
        ("avx2 avxvnni", 1.7e9, None),  # Alder Lake
        ("avx2 sse4a", 360e6, None),
    ],
)
def test_integer_kernels_are_chosen_by_the_cpus_features(monkeypatch, features, parameters, form):
    monkeypatch.setattr(cpu, "features", lambda: frozenset(features.split()))
    assert (integer.best_form() if integer.pays(parameters) else None) == form


def test_a_refused_fast_path_falls_back_and_says_so(monkeypatch, tiny, tiny_pair):
    def refuse(_):
        raise RuntimeError("no pattern matched")

    monkeypatch.setattr(graph, "paged_attention_transformation", refuse)
    pair = load_pair(**tiny)
    record = race(pair, "Count from one to twenty in words.", max_new_tokens=16, k=4, drafter="model")
    assert (record.setup.target.kernels, len(record.speculative.token_ids)) == ("stateful", 16)
    assert "slower path, because OpenVINO has no paged attention" in " ".join(record.setup.notes)
    text = pair.encode(record.prompt, raw=False)
    with closing(pair.target.open(100)) as sequence:
        pair.target.forward([Feed(sequence, [*text[:-1], 5, 6, 7], is_prompt=True)])
        sequence.roll_back(len(text) - 1)
        (logits,) = pair.target.forward([Feed(sequence, text[-1:])])
    assert divergence(read_afresh(tiny_pair.target, text, 1), logits)[0] < 0.03


def test_the_check_at_load_finds_rounding_and_wrong_logits():
    class Rounding(ToyModel):
        def forward(self, feeds):
            return [rows + 1e-4 * (len(rows) > 4) for rows in super().forward(feeds)]

    class WideRounding(ToyModel):
        def forward(self, feeds):
            return [rows + 1e-4 * (len(rows) > 40) for rows in super().forward(feeds)]

    class Forgetful(ToyModel):
        def forward(self, feeds):
            return [rows if feeds[0].is_prompt else -rows for rows in super().forward(feeds)]

    class LastRowRounding(ToyModel):
        def forward(self, feeds):
            (rows,) = super().forward(feeds)
            rows[-1] += 1e-4 * (len(rows) == 9)
            return [rows]

    logits, sample = random_logits(1, 50), list(range(50))
    assert widest_exact_pass(ToyModel(logits), sample) == 64
    assert widest_exact_pass(WideRounding(logits), sample) == 32
    assert widest_exact_pass(Rounding(logits), sample) == 4
    assert widest_exact_pass(LastRowRounding(logits), sample) == 8
    with pytest.raises(UnsupportedError, match="wrong"):
        widest_exact_pass(Forgetful(logits), sample)


def test_all_models_share_one_core_so_that_ctrl_c_finds_its_signal_stack(tiny, tiny_pair, monkeypatch):
    monkeypatch.setattr(ov, "Core", lambda: pytest.fail("a second Core was made"))
    for path in ("auto", "stateful"):
        assert race(load_pair(**tiny, kernels=path), "x", max_new_tokens=2).identical


@pytest.mark.slow
def test_a_real_model_is_fused_and_stays_close(small_pair, untimed):
    pair = load_pair(target=SMOL, draft=SMOL, kernels="fused", threads=2, max_context=512)
    record = race(pair, "Explain in a few sentences why the sky is blue.", max_new_tokens=40, k=4)
    assert (record.setup.target.kernels, record.setup.draft.kernels, record.identical) == ("fused", "fused", True)
    text = pair.encode(record.prompt) + record.speculative.token_ids
    assert 0 < divergence(*(read_afresh(each.target, text, 40) for each in (small_pair, pair))).mean() < 0.015
    assert (small_pair.setup.draft.kernels, small_pair.setup.draft.precision) == ("fused", "int4")


@pytest.mark.slow
def test_on_a_real_model_requests_that_join_and_leave_get_the_tokens_they_get_alone(small_pair):
    prompts = ["Name three colours.", "Count to ten. " * 30, "Who are you?", "Count to ten. " * 29]
    settings = [{"max_new_tokens": 6 + 2 * n, "temperature": 0.4 * n, "seed": n, "k": 3} for n in range(4)]
    batch, requests = Batch(), []
    for prompt, values, drafter in zip(prompts, settings, ["auto", "none"] * 2, strict=True):
        requests.append(submit(small_pair, batch, prompt, "me", drafter=drafter, **values))
        run(small_pair, batch, 1)
    run(small_pair, batch)
    for request, prompt, values in zip(requests, prompts, settings, strict=True):
        assert request.answer.output_ids == generate(small_pair, prompt, owner=None, **values).token_ids
    assert requests[3].answer.cached_tokens
