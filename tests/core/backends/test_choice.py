"""Converted models on the fused pass: which get it, the check at load, and what is said."""

import numpy as np
import pytest

from core import UserError, load_pair, race
from core.backends import cpu
from core.backends.fused.model import FusedModel
from core.backends.llama import why_not_llama
from core.backends.selfcheck import divergence
from core.backends.uncached import read_afresh
from core.models import selection
from core.models.loading import FUSED_VARIANT, OPENVINO_VARIANT, needs_another_target, variant
from core.models.spec import PairSpec
from core.models.store import prepare
from core.models.store.checks import FUSED_ONLY
from core.progress import silent
from demo.view import wording
from tests.models import run_job_here
from tests.tiny_models import FUSABLE, write_fusable

PROMPT = "The sky is blue, and the sea is blue too. " * 3


@pytest.fixture(scope="module", autouse=True)
def jobs_in_this_process():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prepare, "run_job", run_job_here)
        patch.setattr(selection, "run_job", run_job_here)
        yield


@pytest.mark.slow
@pytest.mark.parametrize("family", [family for family in FUSABLE if family not in FUSED_ONLY])
def test_a_family_gives_transformers_logits_with_no_original_at_hand(family, tmp_path):
    import torch

    original = write_fusable(tmp_path, family)
    converted = prepare.prepare_pair(PairSpec(str(tmp_path), None), lambda _: None).target.folder
    (tmp_path / "model.safetensors").unlink()
    pair = load_pair(target=str(converted), kernels="fused")
    text = pair.encode(PROMPT, raw=True)[:100]
    with torch.no_grad():
        expected = original(torch.tensor([text])).logits[0].numpy()
    assert (pair.setup.target.kernels, pair.setup.bit_identical) == ("fused", True)
    assert divergence(expected, read_afresh(pair.target, text, len(text))).mean() < 0.005


def test_the_draft_is_fused_by_default_and_never_changes_the_text(qwen):
    fused, standard = load_pair(**qwen), load_pair(**qwen, draft_kernels="standard")
    assert (fused.setup.target.kernels, fused.setup.draft.kernels) == (standard.setup.target.kernels, "fused")
    assert standard.setup.draft.kernels != "fused" and "draft_kernels=" in standard.setup.draft_path_reason
    for settings in ({}, {"temperature": 0.8}):
        ours, theirs = (
            race(pair, PROMPT, k=3, drafter="model", max_new_tokens=30, **settings) for pair in (fused, standard)
        )
        assert ours.speculative.token_ids == theirs.speculative.token_ids and ours.speculative.accepted > 15


def test_a_fused_target_gives_a_mac_trees_and_the_same_text(qwen, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    pair = load_pair(**qwen, kernels="fused")
    record = race(pair, PROMPT, max_new_tokens=30, temperature=1)
    assert pair.target.can_branch and pair.draft.can_branch and record.identical and record.setup.bit_identical


@pytest.mark.parametrize("kernels", ["auto", "fused"])
def test_the_paper_keeps_both_models_on_openvino_and_loads_them_on_first_use(qwen, kernels):
    pair = load_pair(**qwen, kernels=kernels)
    assert not pair.variants and needs_another_target(pair, OPENVINO_VARIANT) == (kernels == "fused")
    record = race(pair, PROMPT, baseline="paper", max_new_tokens=12)
    paper, lane = pair.variants[OPENVINO_VARIANT], record.autoregressive
    assert not any(isinstance(model, FusedModel) for model in (paper.target, paper.draft))
    assert (paper.target is pair.target) == (lane.target is None) == (kernels == "auto")
    assert lane.draft == paper.setup.draft and lane.accepted and record.speculative.draft is None
    assert "(fused)" in wording.models(record.setup)


def test_the_fused_variant_is_the_same_target_on_the_fused_pass(qwen, tiny_pair):
    pair = load_pair(**qwen)
    assert pair.setup.can_fuse and needs_another_target(pair, FUSED_VARIANT)
    fused = variant(pair, FUSED_VARIANT, silent)
    assert isinstance(fused.target, FusedModel) and fused.draft is not pair.draft
    assert variant(fused, FUSED_VARIANT, silent) is fused
    assert not tiny_pair.setup.can_fuse
    with pytest.raises(UserError, match="can't run on the fused pass, because the fused pass needs heads"):
        variant(tiny_pair, FUSED_VARIANT, silent)


def test_a_wrong_pass_is_caught_at_load(qwen, monkeypatch):
    run = FusedModel._run
    monkeypatch.setattr(FusedModel, "_run", lambda self, rows: np.roll(run(self, rows), 1, axis=1))
    setup = load_pair(**qwen, kernels="fused").setup
    assert "fused" not in (setup.target.kernels, setup.draft.kernels)
    assert (
        "too far from the original's" in setup.path_reason and "too far from the original's" in setup.draft_path_reason
    )


def test_what_stays_on_openvino_says_why(qwen, tiny, tiny_pair, monkeypatch):
    assert "heads of 64 or 128, and this model's have 32" in tiny_pair.setup.draft_path_reason
    assert "stays on OpenVINO, because the fused pass needs heads" in load_pair(**tiny, kernels="fused").setup.notes[-1]
    assert "this one is gpt2" in why_not_llama({"model_type": "gpt2"})
    assert "multiples of 32" in why_not_llama({"model_type": "llama", "hidden_size": 64, "intermediate_size": 100})
    monkeypatch.setattr(cpu, "features", lambda: frozenset({"sse4.2"}))
    assert "needs AVX2" in load_pair(**qwen).setup.draft_path_reason
    with pytest.raises(UserError, match="draft_kernels must be one of auto, standard, fused"):
        load_pair(**qwen, draft_kernels="integer")
