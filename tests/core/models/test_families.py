"""The families that people bring, as tiny models, against transformers."""

import pytest

from core import UserError, load_pair, race
from core.models import costs
from tests.tiny_models import FAMILIES, write_model

CONVERSATION = [
    {"role": "user", "content": "The sky is blue"},
    {"role": "assistant", "content": "Été 🍎"},
    {"role": "user", "content": "and the sea is blue too"},
]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers_and_races(family, tmp_path, converting_here, monkeypatch):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    monkeypatch.setattr(costs, "measure", lambda *_: costs.Costs())
    folder = write_model(tmp_path / "Modèle d'été [v2] 模型", family)
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        CONVERSATION, add_generation_prompt=True, return_tensors="pt"
    )
    original = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = original.generate(**prompt, max_new_tokens=40)[0, prompt["input_ids"].shape[1] :].tolist()
    assert len(set(expected)) > 5

    pair = load_pair(target=str(folder), draft=str(folder), precision="fp32")
    record = race(pair, CONVERSATION, max_new_tokens=40, drafter="model", k=4)
    assert record.autoregressive.token_ids == record.speculative.token_ids == expected
    assert record.speculative.accepted > 20
    assert pair.setup.bit_identical or not pair.spec.on_x86

    # Past a sliding window or LongRoPE's original length, what the cache holds would go stale.
    limit = 128 if family in ("mistral", "phi3", "gemma2", "gemma3_text") else 256
    with pytest.raises(UserError, match=f"the context holds {limit} "):
        race(pair, "x" * 300)
