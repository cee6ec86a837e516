"""A tiny random model of each family that people bring, built from its config, with a tokenizer of its kind."""

import json
from copy import deepcopy
from functools import partial

from tests.tiny_tokenizers import CHATML, byte_level, word_marks

SIZE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,  # large enough that the next token depends on the context
    "tie_word_embeddings": False,  # a tied random model only repeats its last token
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA_3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA_3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 16, "long_factor": [9.0] * 16}
GEMMA = {"head_dim": 48, "dtype": "bfloat16"}  # as published: its embeddings' scale must survive a 16-bit export
WINDOWED = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"]}
with_bos = partial(byte_level, bos=True, template="{{ bos_token }}" + CHATML)

FAMILIES = {  # by model_type
    "llama": (with_bos, {"rope_parameters": LLAMA_3_ROPE}),
    "qwen2": (byte_level, {}),
    "qwen3": (byte_level, {"head_dim": 48}),
    "mistral": (word_marks, {"sliding_window": 128}),
    "phi3": (word_marks, {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 128}),
    "gemma": (word_marks, GEMMA),
    "gemma2": (word_marks, GEMMA | WINDOWED),
    "gemma3_text": (word_marks, GEMMA | WINDOWED),
    "smollm3": (byte_level, {"no_rope_layer_interval": 2}),
}


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def write_model(folder, family="qwen2"):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    build_tokenizer, particulars = FAMILIES[family]
    tokenizer = build_tokenizer()
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, vocab_size=len(tokenizer), **SIZE, **particulars)
    model = AutoModelForCausalLM.from_config(config)
    model.lm_head.weight.data[:3] = 0  # no special token, and so no early end
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


GRANITE = {"embedding_multiplier": 3, "residual_multiplier": 0.4, "attention_multiplier": 0.05, "logits_scaling": 1.5}
DENSE_GRANITE_4 = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "position_embedding_type": "rope"}
DENSE_GRANITE_4 |= {"shared_intermediate_size": 160}
FUSABLE = {  # with heads that the fused pass takes
    "llama": {"rope_parameters": LLAMA_3_ROPE, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "mistral": {"head_dim": 128, "sliding_window": 128},
    "qwen2": {},
    "qwen3": {"head_dim": 128},
    "smollm3": {"no_rope_layer_interval": 2},
    "granite": GRANITE,
    "granitemoehybrid": GRANITE | DENSE_GRANITE_4,
}


def fusable(family, vocabulary, **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    size = deepcopy(SIZE | {"hidden_size": 128, "initializer_range": 0.1} | FUSABLE[family] | changes)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, vocab_size=vocabulary, **size))
    for name, vector in model.named_parameters():
        if vector.ndim == 1:  # as they start, leaving out a gain or a bias would change nothing
            vector.data = 0.3 * torch.randn_like(vector) + ("norm" in name)
    return model.eval()


def write_fusable(folder, family, **changes):
    tokenizer = byte_level()
    model = fusable(family, len(tokenizer), **changes)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model
