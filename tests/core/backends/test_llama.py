"""Which configs the fused pass takes, and that it then gives transformers' logits."""

from itertools import repeat

import numpy as np
import pytest

from core.backends.fused import weights
from core.backends.fused.model import FusedModel
from core.backends.llama import ALLOWED_VALUES, FAMILIES, Checkpoint, linears, why_not_llama
from tests.core.backends.test_fused import afresh
from tests.tiny_models import DENSE_GRANITE_4, GRANITE, LLAMA_3_ROPE, fusable

SMALL = {"model_type": "llama", "hidden_size": 128, "intermediate_size": 96, "num_attention_heads": 2}
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_parameters": YARN | {"rope_type": "yarn"}}, "rope_type = 'yarn'"),
        ({"rope_scaling": YARN | {"type": "yarn"}, "rope_parameters": {"rope_type": "default"}}, "'yarn'"),
        ({"rope_scaling": {"short_factor": [1.0] * 32, "type": "longrope"}}, "'longrope'"),
        ({"rope_parameters": {"rope_type": "proportional"}}, "'proportional'"),
        ({"rope_parameters": {"rope_type": "linear", "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, "full_attention"),
        ({"partial_rotary_factor": 0.25}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"is_causal": False}, "is_causal = False"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"a_key_of_next_year": 2}, "a_key_of_next_year"),
    ],
)
def test_a_key_that_is_not_implemented_is_refused_by_name(changes, named):
    assert named in why_not_llama(SMALL | changes)


def test_keys_of_published_configs_that_change_nothing_are_taken():
    harmless = {"_name_or_path": "x", "transformers.js_config": {}, "unsloth_fixed": True, "rope_scaling": None}
    assert why_not_llama(SMALL | harmless | {"partial_rotary_factor": 1.0, "use_mrope": False}) is None


@pytest.mark.parametrize(
    "changes", [{"layer_types": ["attention", "mamba"]}, {"num_local_experts": 8}, {"position_embedding_type": None}]
)
def test_only_a_dense_granite_4_with_rope_is_taken(changes):
    dense = SMALL | DENSE_GRANITE_4 | {"model_type": "granitemoehybrid"}
    assert why_not_llama(dense) is None and "neither Mamba layers nor experts" in why_not_llama(dense | changes)


def assert_gives_transformers_logits(model, folder, request):
    import torch

    config, tokens = model.config.to_dict(), np.random.default_rng(0).integers(100, size=120).tolist()
    assert why_not_llama(config) is None
    tensors = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    widths = {name: tensors[f"model.layers.0.{each[0]}.weight"].shape[1] for name, each in linears(config).items()}
    seen = {name: np.ones((2, width), np.float32) for name, width in (widths | {"head": widths["qkv"]}).items()}
    weights.write(folder, Checkpoint(config, model.model.rotary_emb.inv_freq.numpy(), tensors.get, repeat(seen)), 8)
    fused = FusedModel(folder, len(tokens), 1, request.config.cache.mkdir("draftrace") / "compiled")
    with torch.no_grad():
        expected = model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()
    assert np.abs(afresh(fused, tokens) - expected).mean() < 0.06 * expected.std()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_transformers_logits(family, tmp_path, request):
    assert_gives_transformers_logits(fusable(family, 100), tmp_path, request)


@pytest.mark.parametrize("kind", ALLOWED_VALUES["rope_type"])
def test_each_type_of_rope_gives_transformers_logits(kind, tmp_path, request):
    rope = LLAMA_3_ROPE if kind == "llama3" else {"rope_type": kind, "rope_theta": 1e4}
    rope = rope | ({} if kind == "default" else {"factor": 4.0})
    assert_gives_transformers_logits(fusable("qwen2", 100, rope_parameters=rope), tmp_path, request)


def test_another_familys_keys_change_nothing_as_in_transformers(tmp_path, request):
    assert_gives_transformers_logits(fusable("llama", 100, no_rope_layers=[0, 0], **GRANITE), tmp_path, request)
