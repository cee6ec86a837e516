"""The fields of a request that are decoding settings. Their ranges are those of `Settings`."""

from collections.abc import Callable, Mapping
from typing import Any

from core import Settings
from core.decoding.settings import SEEDS
from demo.api.errors import ApiError

UNTIL_THE_CONTEXT_IS_FULL = 1_000_000


def _same(value: Any) -> Any:
    return value


def _token_limit(tokens: Any) -> Any:
    return min(tokens, UNTIL_THE_CONTEXT_IS_FULL) if type(tokens) is int else tokens


def _predicted_text(prediction: Any) -> Any:
    if prediction["type"] != "content":
        raise ValueError
    content = prediction["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


# Each field's setting, and what turns a client's value into ours. Of two fields for one setting, the later wins.
SETTINGS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "max_tokens": ("max_new_tokens", _token_limit),
    "max_completion_tokens": ("max_new_tokens", _token_limit),
    "top_p": ("top_p", lambda share: 1e-9 if share == 0 else share),
    "top_k": ("top_k", lambda count: 0 if count == -1 else count),
    # -1 asks for a fresh seed, as in llama.cpp and vLLM.
    "seed": ("seed", lambda seed: seed % SEEDS if type(seed) is int and seed != -1 else seed),
    "stop": ("stop", lambda texts: [text for text in texts if text != ""] if type(texts) is list else texts or ()),
    "prediction": ("prediction", _predicted_text),
    **{name: (name, _same) for name in ("temperature", "repetition_penalty", "drafter", "k", "think")},
}
SHAPES = {"seed": "a whole number", "prediction": '{"type": "content", "content": …}, with {}'}


def settings_of(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords for `generate`, from those fields that are given."""
    given = {field for field in SETTINGS if fields.get(field) is not None}
    return {name: checked(each, fields[each], name, ours) for each, (name, ours) in SETTINGS.items() if each in given}


def checked(field: str, value: Any, name: str, ours: Callable[[Any], Any] = _same) -> Any:
    """A field's value as that of the setting `name`."""
    try:
        return getattr(Settings(**{name: ours(value)}), name)
    except (ValueError, TypeError, KeyError):
        rule = SHAPES.get(field, "{}").replace("{}", str(Settings.model_fields[name].description))
        raise ApiError(400, f"{field} must be {rule}.", field, "invalid_value") from None
