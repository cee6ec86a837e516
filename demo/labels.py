"""What the page calls each setting, on its control and in messages."""

from core.errors import Setting, worded
from demo.flags import as_flag

LABELS = {
    "baseline": "Baseline",
    "challenger": "Challenger",
    "system": "System message",
    "stop": "Stop texts",
    "seed": "Seed",
    "max_new_tokens": "Max new tokens",
    "temperature": "Temperature",
    "top_p": "Top-p",
    "top_k": "Top-k (0 is off)",
    "repetition_penalty": "Repetition penalty",
    "drafter": "Drafter",
    "k": "K, guesses in a round",
    "shape": "Shape of a round",
    "rule": "Acceptance rule",
    "think": "Thinking",
    "raw": "Raw prompt",
    "exact": "Exact mode",
    "measure_first": "Measure first",
    "prediction": "Prediction",
}


def for_page(said: str | Exception) -> str:
    """A setting without a control is the operator's, so it is named by its flag."""
    return worded(said, _as_control)


def _as_control(setting: Setting) -> str:
    if setting.name not in LABELS:
        return as_flag(setting)
    value = ("off", "on")[setting.value] if isinstance(setting.value, bool) else setting.value
    return f"“{LABELS[setting.name]}”" + ("" if value is None else f" set to {value}")
