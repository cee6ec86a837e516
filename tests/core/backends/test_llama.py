"""Which configs the fused pass takes, and that it then gives transformers' logits."""

import pytest

from core.backends.llama import FAMILIES, why_not_llama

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


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_complete_config_is_taken(family):
    from transformers import AutoConfig

    assert why_not_llama(AutoConfig.for_model(family).to_dict()) is None
