"""What the page calls each setting, on its control and in messages."""

from core.errors import Setting, worded
from demo.flags import as_flag

AS_NAMED = ["baseline", "challenger", "drafter", "prediction", "measure_first"]
AS_NAMED += ["max_new_tokens", "temperature", "repetition_penalty", "seed"]
LABELS = {name: name.replace("_", " ").capitalize() for name in AS_NAMED} | {
    "system": "System message",
    "stop": "Stop texts",
    "schema": "JSON schema",
    "top_p": "Top-p",
    "top_k": "Top-k (0 is off)",
    "k": "K, guesses in a round",
    "shape": "Shape of a round",
    "rule": "Acceptance rule",
    "think": "Thinking",
    "raw": "Raw prompt",
    "exact": "Exact mode",
}


def for_page(said: str | Exception) -> str:
    """A setting without a control is the operator's, so it is named by its flag."""
    return worded(said, _as_control)


def _as_control(setting: Setting) -> str:
    if setting.name not in LABELS:
        return as_flag(setting)
    value = ("off", "on")[setting.value] if isinstance(setting.value, bool) else setting.value
    return f"“{LABELS[setting.name]}”" + ("" if value is None else f" set to {value}")
