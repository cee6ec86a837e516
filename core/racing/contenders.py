"""The named ways to decode. A race is two of them: a baseline and a challenger."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from core.errors import UserError
from core.models.loading import FUSED_VARIANT, OPENVINO_VARIANT
from core.models.setup import Setup
from core.settings import PAPER, Settings

BASELINE, CHALLENGER = "plain", "speculative"


class Duel(NamedTuple):
    baseline: str = BASELINE
    challenger: str = CHALLENGER


@dataclass(frozen=True)
class Contender:
    name: str
    label: str  # for people; `name` is for flags and JSON
    about: str
    drafts: bool = False
    cached: bool = True
    variant: str | None = None  # of the pair: a precision or a backend
    overrides: Mapping[str, Any] = field(default_factory=dict)  # of the race's settings

    @property
    def precision(self) -> str | None:
        """Of its weights, if not those that are loaded."""
        return None if self.variant in (OPENVINO_VARIANT, FUSED_VARIANT) else self.variant

    def settings(self, given: Settings) -> Settings:
        return given.but(**self.overrides)


CONTENDERS = {
    each.name: each
    for each in (
        Contender("plain", "Plain decoding", "one token per forward pass"),
        Contender("no-cache", "Uncached decoding", "recomputes the whole text for every token", cached=False),
        Contender("fp16", "The unquantized model", "one token per forward pass, on FP16 weights", variant="fp16"),
        Contender("speculative", "Speculative decoding", "drafts ahead, then verifies", drafts=True),
        Contender("fused", "Fused speculation", "verifies on our fused pass", drafts=True, variant=FUSED_VARIANT),
        Contender(
            "paper",
            "The paper's method",
            "a small model drafts five tokens per pass",
            drafts=True,
            variant=OPENVINO_VARIANT,
            overrides=PAPER | {"shape": "auto"},
        ),
        Contender(
            "lookup",
            "Prompt lookup",
            "drafts what followed the same words earlier",
            drafts=True,
            overrides={"drafter": "lookup"},
        ),
        Contender(
            "fp16-no-cache",
            "Uncached FP16 decoding",
            "recomputes the whole text for every token, on FP16 weights",
            cached=False,
            variant="fp16",
        ),
    )
}


def contender(name: object) -> Contender:
    if not isinstance(name, str) or name not in CONTENDERS:
        raise UserError(f"No contender is called {name!r:.40}. Choose {', '.join(CONTENDERS)}.")
    return CONTENDERS[name]


def why_texts_may_differ(baseline: Contender, challenger: Contender, settings: Settings, setup: Setup) -> str | None:
    """None where the same text is promised."""
    both = baseline, challenger
    own = baseline.settings(settings)
    follows_timings = baseline.drafts and own.k == "auto" and own.same_text
    if baseline == challenger and not follows_timings:  # then both lanes make the very same passes
        return None
    if len({each.precision or setup.target.precision for each in both}) > 1:
        return "Quantization changes the weights and costs some accuracy, so the two texts can differ."
    if any(each.drafts and not each.settings(settings).same_text for each in both):
        return (
            "Rejection sampling keeps the target's distribution, but its text depends on what was drafted. "
            "The coupled rule gives the same text."
        )
    usual = FUSED_VARIANT if setup.target.kernels == "fused" else OPENVINO_VARIANT
    if len({usual if each.precision else each.variant or usual for each in both}) > 1:
        return "The fused pass rounds differently from OpenVINO, so the two texts can differ."
    if baseline.cached != challenger.cached:
        return "Computing the whole text at once rounds differently from using the cache, which can flip a near tie."
    if not settings.exact:
        return "Exact mode is off, so rounding can flip a near tie."
    if not setup.bit_identical:
        return "On this device, wider passes or masked guesses round differently, which can flip a near tie."
    return None
