"""Numbers and names, written the same way everywhere."""

import json
import math

from core.drafters import DRAFTERS
from core.drafters.drafter import Drafter
from core.models.setup import ModelInfo, Setup
from core.racing.contenders import CONTENDERS
from core.racing.record import Record
from core.racing.steps import Lane

MISSING = "–"


def times(value: float | None) -> str:
    return MISSING if value is None else f"{value:.2f}×"


def percent(value: float | None) -> str:
    if value is None:
        return MISSING
    return "under 1%" if 0 < value < 0.005 else "over 99%" if 0.995 <= value < 1 else f"{value:.0%}"


def number(value: float | None, digits: int = 1, unit: str = "", scale: float = 1) -> str:
    """A value too small for `digits` gets as many as it needs, so that only nothing reads as 0."""
    if value is None:
        return MISSING
    value *= scale
    if value and not round(value, digits):
        digits = -math.floor(math.log10(abs(value)))
    return f"{value:,.{digits}f} {unit}".strip()


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 'es' if noun.endswith('s') else 's'}"


def quoted(text: str) -> str:
    return f"“{json.dumps(text, ensure_ascii=False)[1:-1]}”"


def listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def names(record: Record) -> tuple[str, str]:
    """The baseline and the challenger, inside a sentence. Each is named by what sets it apart from the other."""

    def name(own: str, other: str) -> str:
        if (own, other) == ("plain", "no-cache"):
            return "cached decoding"
        if (own, other) == ("plain", "fp16") and record.setup.target.precision.startswith("int"):
            return "the quantized model"
        label = CONTENDERS[own].label
        return label[0].lower() + label[1:]

    duel = record.autoregressive.contender, record.speculative.contender
    first, second = name(*duel), name(*reversed(duel))
    return (first, second) if first != second else (f"{first} A", f"{second} B")


def drafter(name: str) -> type[Drafter]:
    return next(each for each in DRAFTERS if each.name == name)


def models(setup: Setup, *lanes: Lane) -> str:
    """Those that were loaded, or with `lanes`, the weights and backends that these ran on."""
    targets = [lane.target or setup.target for lane in lanes] or [setup.target]
    drafts = [lane.draft or setup.draft for lane in lanes if lane.method.drafts] if lanes else [setup.draft]
    return ", drafted by ".join(
        f"{runs[0].name.rsplit('/', 1)[-1]} "
        + " vs ".join(dict.fromkeys(f"{run.precision.upper()} ({backend(run)})" for run in runs))
        for runs in (targets, [*filter(None, drafts)])
        if runs
    ) + ", with no draft model" * (setup.draft is None)


def backend(model: ModelInfo) -> str:
    return "fused" if model.kernels == "fused" else "OpenVINO"


def hardware(setup: Setup) -> str:
    return f"{setup.device}: {setup.processor}" + (f", {count(setup.threads, 'thread')}" * (setup.device == "CPU"))
