"""Which models are Llama-shaped, and how a checkpoint of each family maps to the fused pass."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from core.backends.quantization import Floats

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "granite", "granitemoehybrid")  # by model_type

# An allow-list: a key of config.json that is in none of these may change the arithmetic, so its model is refused.
ALLOWED_VALUES = {
    "hidden_act": ("silu",),
    "partial_rotary_factor": (1,),
    "normalization_function": ("rmsnorm",),
    # These only change RoPE's frequencies; "dynamic" does so past the trained length, where the context ends.
    "rope_type": ("default", "linear", "llama3", "dynamic"),
}
IMPLEMENTED = re.compile(  # a sliding window too, since the context ends there
    r"model_type|(vocab|hidden|intermediate)_size|num_(hidden_layers|attention_heads|key_value_heads)|head_dim"
    r"|rms_norm_eps|tie_word_embeddings|(attention|mlp)_bias|no_rope_layer(s|_interval)|layer_types|max_window_layers"
    r"|(use_)?sliding_window|(original_)?max_position_embeddings|rope_(theta|scaling|parameters)"
    r"|((low|high)_freq_)?factor|(embedding|residual|attention)_multiplier|logits_scaling|shared_intermediate_size"
    r"|num_local_experts|position_embedding_type"
)
NO_EFFECT = re.compile(  # on the logits that transformers gives
    r"(_|transformers|unsloth|output_).*|.*(_token_id|_dropout)|architectures|(torch_)?dtype|initializer_range|use_cache"
    r"|pretraining_tp|is_llama_config|rope_interleaved|use_mrope|return_dict|chunk_size_feed_forward|id2label|label2id"
    r"|is_encoder_decoder|gradient_checkpointing|max_length|init_method"
    r"|(mamba|time_step|router)_.*|num_experts_per_tok"
)


class Tensor(Protocol):
    """Weights that are read a few rows at a time, since a large model's head would fill the memory."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> Floats: ...


class Checkpoint(NamedTuple):
    config: dict[str, Any]  # as transformers completes it
    frequencies: Floats  # RoPE's, for half a head
    tensor: Callable[[str], Tensor | None]  # by transformers' name for it
    # What the linear layers saw of a calibration text, a row a token: each layer's in turn, and then the head's.
    inputs: Iterator[dict[str, Floats]]


def linears(config: dict[str, Any]) -> dict[str, list[str]]:
    """The modules of a layer that each of the pass's linear layers joins."""
    attention = {"qkv": [f"self_attn.{each}_proj" for each in "qkv"], "output": ["self_attn.o_proj"]}
    if config["model_type"] == "granitemoehybrid":
        return attention | {"gate_up": ["shared_mlp.input_linear"], "down": ["shared_mlp.output_linear"]}
    return attention | {"gate_up": ["mlp.gate_proj", "mlp.up_proj"], "down": ["mlp.down_proj"]}


def multiplier(config: dict[str, Any], module: str, head_size: int) -> float:
    """Granite's four multipliers, each as a factor of one module's outputs."""
    if not config["model_type"].startswith("granite"):
        return 1
    factors = dict.fromkeys(("o_proj", "down_proj", "output_linear"), config["residual_multiplier"])
    factors["q_proj"] = config["attention_multiplier"] * head_size**0.5  # it takes the place of 1 / √(head size)
    factors |= {"embed_tokens": config["embedding_multiplier"], "lm_head": 1 / config["logits_scaling"]}
    return float(factors.get(module.rpartition(".")[2], 1))


def why_not_llama(config: dict[str, Any]) -> str | None:
    """From a model's config.json. It ends a sentence after "because"."""
    if (family := config.get("model_type")) not in FAMILIES:
        return f"the fused pass runs Llama-shaped models, and this one is {family}"
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    for key, value in [("rope_type", rope.pop("rope_type", rope.pop("type", None))), *rope.items(), *config.items()]:
        is_known = IMPLEMENTED.fullmatch(key) or NO_EFFECT.fullmatch(key)
        if not is_known and value not in (None, *ALLOWED_VALUES.get(key, ())):
            return f"the fused pass does not implement {key} = {value!r:.40} in its config.json"
    hidden, inner = config.get("hidden_size", 0), config.get("intermediate_size", 0)
    if family == "granitemoehybrid":
        kinds, inner = set(config.get("layer_types") or ["mamba"]), config.get("shared_intermediate_size", 0)
        if (kinds, config.get("num_local_experts"), config.get("position_embedding_type")) != (
            {"attention"},
            0,
            "rope",
        ):
            return "the fused pass runs a Granite 4 only if it has RoPE, and neither Mamba layers nor experts"
    if (head := config.get("head_dim") or hidden // config.get("num_attention_heads", 1)) not in (64, 128):
        return f"the fused pass needs heads of 64 or 128, and this model's have {head}"
    if hidden % 32 or inner % 32:
        return f"the fused pass needs widths that are multiples of 32, and this model's are {hidden} and {inner}"
    return None
