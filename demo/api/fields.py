"""The fields of a request that are decoding settings. Their ranges are those of `Settings`."""

from collections.abc import Callable, Mapping
from typing import Any

from core import Settings
from core.decoding.settings import SEEDS
from demo.api.errors import ApiError

UNTIL_THE_CONTEXT_IS_FULL = 1_000_000


def _predicted_text(prediction: Any) -> str:
    content = prediction["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _schema(response_format: Any) -> Any:
    match response_format:
        case {"type": "json_schema", "json_schema": dict(named)} | ({"type": "json_object"} as named):
            return {"type": "object"} if named.get("schema") is None else named["schema"]
    if response_format not in ({"type": "text"}, {}):
        raise ValueError


def _token_limit(tokens: Any) -> Any:
    is_unlimited = type(tokens) is int and (tokens == -1 or tokens > UNTIL_THE_CONTEXT_IS_FULL)
    return UNTIL_THE_CONTEXT_IS_FULL if is_unlimited else tokens


SAME_NAMES = ["temperature", "top_p", "seed", "stop", "prediction", "frequency_penalty", "presence_penalty"]
SAME_NAMES += ["logit_bias", "top_k", "min_p", "repetition_penalty", "ignore_eos", "drafter", "k", "think"]
# Each field's setting. Of two fields for one setting, the later wins.
SETTINGS = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens", "response_format": "schema"}
SETTINGS |= {name: name for name in SAME_NAMES}
# By setting: what turns a client's value into ours. A seed of -1 asks for a fresh one, as in llama.cpp and vLLM.
TRANSLATIONS: dict[str, Callable[[Any], Any]] = {
    "max_new_tokens": _token_limit,
    "schema": _schema,
    "top_p": lambda share: 1e-9 if share == 0 else share,
    "top_k": lambda count: 0 if count == -1 else count,
    "seed": lambda seed: seed % SEEDS if type(seed) is int and seed != -1 else seed,
    "stop": lambda texts: [text for text in texts if text != ""] if type(texts) is list else texts or (),
    "prediction": _predicted_text,
}
SHAPES = {  # around a setting's own rule
    "seed": "a whole number",
    "max_new_tokens": "{}, or -1 for no limit",
    "prediction": '{"type": "content", "content": …}, with {}',
    "schema": 'of the type text, json_object, or json_schema with "json_schema": {"schema": …}, which is {}',
}


def settings_of(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords for `generate`, from those fields that are given."""
    return {name: checked(each, fields[each], name) for each, name in SETTINGS.items() if fields.get(each) is not None}


def checked(field: str, value: Any, name: str) -> Any:
    """A field's value as that of the setting `name`."""
    try:
        return getattr(Settings(**{name: TRANSLATIONS[name](value) if name in TRANSLATIONS else value}), name)
    except (ValueError, TypeError, KeyError):
        rule = SHAPES.get(name, "{}").replace("{}", str(Settings.model_fields[name].description))
        raise ApiError(400, f"{field} must be {rule}.", field, "invalid_value") from None
