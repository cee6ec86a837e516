"""One decoder against the baseline over many prompts, and the advice that follows from several of these."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from core.errors import Notice
from core.racing import metrics, noise
from core.racing.steps import Lane

Cell = str | int | float | None


@dataclass(frozen=True)
class Comparison:
    races: list[tuple[Lane, Lane]]  # for each prompt: the baseline's lane, and the decoder's
    clusters: noise.Conversations = None  # races with the same number count as one in an interval

    @property
    def lanes(self) -> list[Lane]:
        return [lane for _, lane in self.races]

    @property
    def gain(self) -> noise.Gain:
        """The end-to-end speed-up, with its likely range."""
        gain = noise.compare(self.races, conversations=self.clusters)
        assert gain  # each of our answers has a first token
        return gain

    @property
    def decode_speedup(self) -> float | None:
        return metrics.decode_speedup(self.races)

    @property
    def is_faster(self) -> bool:
        return self.gain.standing == "faster"

    def over(self, other: "Comparison") -> "Comparison":
        """With the other decoder as the baseline."""
        return replace(self, races=list(zip(other.lanes, self.lanes, strict=True)))

    def interval(self, figure: noise.Figure = metrics.speedup) -> tuple[float, float] | None:
        return noise.interval(self.races, figure, self.clusters)

    def cells(self) -> dict[str, Cell]:
        return {"speedup": rounded(metrics.speedup(self.races)), "speedup_interval": span(self.interval())}


def ranked(results: Mapping[str, Comparison]) -> list[str]:
    """The fastest first."""
    return sorted(results, key=lambda name: -results[name].gain.ratio)


def advise(choices: Mapping[str, Comparison]) -> Notice:
    """The first of these settings that beats plain decoding beyond noise, if any does."""
    for settings, result in choices.items():
        if result.is_faster:
            return Notice(f"For {result.gain} the plain speed, prefill included, use: ", settings)
    gain = choices[best := ranked(choices)[0]].gain
    if gain.ratio > 1 + noise.MARGIN and gain.may_be_faster:
        return Notice("Can't tell whether any beats plain decoding: ", best, f" measured {gain}. Use more prompts.")
    return Notice(f"None beats plain decoding beyond noise here: the best measured {gain}, so decode plainly.")


def span(bounds: tuple[float, float] | None) -> str | None:
    return "{:.2f}–{:.2f}".format(*bounds) if bounds else None


def rounded(value: float | None, digits: int = 2) -> float | None:
    """A value too small for `digits` keeps one of its own, so that only nothing reads as 0."""
    return None if value is None else round(value, digits) or float(f"{value:.1g}")
