"""Why a model can't race, as far as its small files tell. Each refusal names the way out."""

import math
import re
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from safetensors import SafetensorError, safe_open

from core.backends.llama import why_not_llama
from core.backends.openvino import MODEL_FILE
from core.errors import Setting, UserError
from core.models.store.source import Source, read_json

RECURRENT = re.compile(r"mamba|rwkv|recurrent|linear_attention|conv|ssm|xlstm|lfm2|falcon_h1|jamba|bamba|zamba")
WRAPPER_PREFIX = re.compile(r"(_orig_mod|module|base_model\.model)\.")  # torch.compile, DataParallel, PEFT
CACHED_TASK = "text-generation-with-past"
# The tests convert these, which spares the seconds that it takes to import the exporter and ask.
KNOWN_TO_EXPORT = re.compile(r"gemma|gemma2|gemma3_text|gpt2|gpt_neox|granite|llama|mistral|phi3|qwen2|qwen3|smollm3")
FUSED_ONLY = ("granitemoehybrid",)  # optimum-intel takes these for recurrent, even with no recurrent layer
SUGGESTION = "such as a Llama, Qwen, Mistral or Phi-3"
# Their repositories still carry the code that transformers has since taken in. optimum-intel never runs it.
ADOPTED = ("falcon", "mpt", "phi", "phi3")
LEAST_WINDOW = 256  # tokens; a chat template and a question can fill less


def check_model(source: Source, trust_remote_code: bool) -> None:
    config = source.config
    _check_architecture(source.name, config)
    _check_attention(source)
    _check_class(source, trust_remote_code)
    if source.converted:
        if b'variable_id="past_key_values' not in (source.folder / MODEL_FILE).read_bytes():
            raise UserError(
                f"{source.name} was exported without a KV cache of its own. Export it again with `optimum-cli export "
                f"openvino --task {CACHED_TASK}` and without --disable-stateful, or give its transformers original."
            )
        return
    if isinstance(quantization := config.get("quantization_config"), dict):
        cause = f"{source.name} is already quantized, by {quantization.get('quant_method', 'another tool')}."
        raise UserError(f"{cause} Give the model that it was made from, with ", Setting("precision", "int4"), ".")
    _check_tensors(source)


def stock_class(config: dict[str, Any]) -> str | None:
    """The name of transformers' own class for this model_type."""
    return _stock_classes().get(str(config.get("model_type")))


def _stock_classes() -> dict[str, str]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return dict(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def has_own_code(config: dict[str, Any]) -> bool:
    """Whether the architecture is defined by the model's own files, whatever its model_type says."""
    own, stock = config.get("auto_map") or {}, stock_class(config)
    if stock is None:
        return bool(own)
    if config["model_type"] in ADOPTED:
        return str(own.get("AutoModelForCausalLM", stock)).rpartition(".")[2].lower() != stock.lower()
    return "AutoModelForCausalLM" in own or "AutoConfig" in own


def require_trust(name: str, trust_remote_code: bool) -> None:
    if not trust_remote_code:
        raise UserError(f"{name} runs code of its own. If you trust it, add ", Setting("trust_remote_code", True), ".")


def _check_architecture(name: str, config: dict[str, Any]) -> None:
    kind = config.get("model_type")
    if not isinstance(kind, str):
        raise UserError(f"The config.json of {name} has no model_type. Save the model with save_pretrained().")
    if not isinstance(config.get("auto_map") or {}, dict):
        raise UserError(f"The auto_map in the config.json of {name} is no mapping. Save it with save_pretrained().")
    if RECURRENT.search(" ".join([kind, *(config.get("layer_types") or [])])):
        raise UserError(
            f"{name} has recurrent layers, whose state can't be rolled back after a wrong guess. "
            f"Choose an attention-only model, {SUGGESTION}."
        )
    if "vision_config" in config or "audio_config" in config:
        raise UserError(f"{name} is a multimodal {kind} model. Choose one that takes text alone, {SUGGESTION}.")
    heads = config.get("architectures") or ["ForCausalLM"]
    continues_text = any(head.endswith(("ForCausalLM", "LMHeadModel")) for head in heads)
    if stock_class(config):
        if continues_text or "AutoModelForCausalLM" in (config.get("auto_map") or {}):
            return
    elif has_own_code(config):
        return
    elif continues_text and "architectures" in config:
        raise UserError(f"{name} is a {kind} model, which our transformers doesn't know. Choose another, {SUGGESTION}.")
    raise UserError(
        f"{name} is a {kind} model that doesn't continue text. Choose a causal language model, {SUGGESTION}."
    )


def _check_attention(source: Source) -> None:
    config, window = source.config, source.attention_window
    if config["model_type"] == "gpt_oss" or any("sink" in key and value for key, value in config.items()):
        raise UserError(f"{source.name} has attention sinks, which Draftrace can't run. Choose another, {SUGGESTION}.")
    if window and window < min(LEAST_WINDOW, (source.trained_length or math.inf) / 2):
        raise UserError(
            f"{source.name} attends to a window of only {window} tokens, and Draftrace can't race past a window's "
            f"end, so hardly any text would fit. Choose another, {SUGGESTION}."
        )


def _check_class(source: Source, trust_remote_code: bool) -> None:
    """transformers would quietly build its own class of this model_type, whichever the model names."""
    name, config = source.name, source.config
    kind, stock = config["model_type"], stock_class(config)
    if source.converted and stock:  # its graph is its architecture
        return
    if has_own_code(config):
        if kind in ADOPTED:
            raise UserError(
                f"{name} is a {kind} model with code of its own, and optimum-intel would convert it as a plain "
                f"{stock}. Choose another, {SUGGESTION}."
            )
        require_trust(name, trust_remote_code)
        return
    known = {each.lower() for each in _stock_classes().values()}
    heads = config.get("architectures") or []
    if heads and not any(head.removeprefix("FSDP").lower() in known for head in heads):  # FSDP renames what it trains
        raise UserError(
            f"{name} is a {heads[0]}, whose code is neither in transformers nor in its auto_map. "
            f'If it is a plain {stock}, put that under "architectures" in its config.json.'
        )


def _check_tensors(source: Source) -> None:
    """A sharded model lists its tensors in an index, and a file on disk in its header."""
    index = source.folder / "model.safetensors.index.json"
    names: set[str] = set()
    files = {"model.safetensors"} if (source.folder / "model.safetensors").exists() else set()
    if not files and index.exists() and "model.safetensors" not in source.downloads:
        shards = read_json(index).get("weight_map", {})
        names, files = set(shards), set(shards.values()) - set(source.downloads)
    for file in sorted(files):
        try:
            with safe_open(source.folder / file, "numpy") as tensors:
                names.update(tensors.keys())
        except (OSError, SafetensorError) as error:
            raise UserError(f"{source.folder / file} is missing or cut short ({error}). Download it again.") from error
    if names and all(map(WRAPPER_PREFIX.match, names)):
        raise missing_weights(source.name, (WRAPPER_PREFIX.sub("", name, count=1) for name in names), names)


def missing_weights(name: str, missing: Iterable[str], unexpected: Iterable[str]) -> UserError:
    """transformers would fill the gaps with random numbers, and say so only in its log."""
    absent, strangers = sorted(missing), sorted(unexpected)
    if wrapper := next(filter(None, map(WRAPPER_PREFIX.match, strangers)), None):
        advice = f"Its names begin with {wrapper[0]!r}, so it was saved from a wrapper. Save the model inside that."
    else:
        advice = "Save the whole model, with its language-model head, and the config.json that goes with it."
    return UserError(
        f"{name} is missing {len(absent):,} of its weights, such as {', '.join(absent[:3])}, "
        f"and would run on random ones. {advice}"
    )


def check_exportable(source: Source) -> None:
    """optimum-intel keeps a range of transformers versions for each family, and ours may lie outside it."""
    name, kind = source.name, source.config["model_type"]
    if kind in FUSED_ONLY:
        cause = f"{name} is a {kind} model, which OpenVINO can't run. Only the fused pass can, on a CPU at INT8 or INT4"
        raise UserError(f"{cause}. But {why}." if (why := why_not_llama(source.config)) else f"{cause}.")
    if KNOWN_TO_EXPORT.fullmatch(kind):
        return
    import optimum.exporters.openvino.model_configs  # noqa: F401  (fills the table)
    from optimum.exporters.tasks import TasksManager
    from optimum.intel.utils.import_utils import is_transformers_version

    try:
        exporter = TasksManager.get_exporter_config_constructor(
            "openvino", task=CACHED_TASK, model_type=kind, library_name="transformers"
        ).func
    except (KeyError, ValueError):
        raise UserError(f"optimum-intel can't convert {name}, a {kind} model. Choose another, {SUGGESTION}.") from None
    for outside, bound in (("<", "MIN_TRANSFORMERS_VERSION"), (">", "MAX_TRANSFORMERS_VERSION")):
        limit = getattr(exporter, bound, None)
        if limit and is_transformers_version(outside, str(limit)):
            needed = f"transformers{'>=' if outside == '<' else '<='}{limit}"
            # A newer OpenVINO could write a model that ours can't read.
            packages = f'optimum-intel openvino=={version("openvino")} "{needed}"'
            raise UserError(
                f"{name} is a {kind} model, which optimum-intel converts only with {needed}, and Draftrace has "
                f"{version('transformers')}. In a new virtual environment, run `pip install {packages}` and "
                f"`optimum-cli export openvino --model {name} --task {CACHED_TASK} --weight-format int8 FOLDER`, "
                "then give Draftrace that FOLDER. An OpenVINO conversion from the Hub works too."
            )
