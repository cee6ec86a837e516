"""When one way of decoding counts as faster than another. The verdict, `bench`, the lab and `distill` all ask here.

A speed-up is *beyond noise* if the whole of its likely range is more than MARGIN away from 1, and
the faster side did something that could make it so.

    slower ◄──────┤ 0.97   1   1.03 ├──────► faster
                       ├────●────┤              level
                          ├──────●──────┤       unclear
                                      ├──●──┤   faster

The speed-up is that of the whole answer, prefill included. With enough prompts, the range is a 95%
interval over them. With fewer, it comes from how unsteady the passes were, and it speaks for those prompts only.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

import numpy as np

from core.racing import metrics
from core.racing.record import Record
from core.racing.steps import Lane

MARGIN = 0.03  # by choice: a smaller difference is not worth acting on, however steady
FEWEST_PROMPTS = 3  # for an interval over prompts

Races = Sequence[tuple[Lane, Lane]]  # for each prompt: the baseline's lane, and the challenger's
Conversations = Sequence[int] | None  # which one each race is a turn of; by default, each is its own
Run = TypeVar("Run")
Figure = Callable[[Races], float | None]
Standing = Literal["faster", "slower", "level", "unclear"]


@dataclass(frozen=True)
class Gain:
    """The challenger's speed over the baseline's."""

    ratio: float
    low: float
    high: float
    over_prompts: bool = False  # whether the range is an interval over prompts
    has_cause: bool = True  # whether the side that is ahead did anything that could put it there

    @property
    def standing(self) -> Standing:
        if not self.has_cause:
            return "level"
        if self.low > 1 + MARGIN:
            return "faster"
        if self.high < 1 - MARGIN:
            return "slower"
        return "level" if self.low >= 1 - MARGIN and self.high <= 1 + MARGIN else "unclear"

    @property
    def may_be_faster(self) -> bool:
        """Whether more prompts could still show a gain."""
        return self.has_cause and self.high > 1 + MARGIN

    def __str__(self) -> str:
        if math.isinf(self.high):
            return f"{self.ratio:.2f}× (too few passes to tell from noise)"
        return f"{self.ratio:.2f}× ({'95% interval' if self.over_prompts else 'likely'} {self.low:.2f}–{self.high:.2f})"


def compare(races: Races, figure: Figure = metrics.speedup, conversations: Conversations = None) -> Gain | None:
    """None where there is nothing to compare."""
    ratio = figure(races)
    if not ratio:
        return None
    has_cause = any(_could_win(*(race if ratio < 1 else race[::-1])) for race in races)
    if bounds := interval(races, figure, conversations):
        return Gain(ratio, *bounds, True, has_cause)
    spread = 1 + _unsteadiness(races)
    return Gain(ratio, ratio / spread, ratio * spread, False, has_cause)


def of_race(record: Record) -> Gain | None:
    gain = compare([record.lanes])
    return replace(gain, has_cause=False) if gain and record.is_mirror else gain


def interval(races: Races, figure: Figure, conversations: Conversations = None) -> tuple[float, float] | None:
    """A 95% interval over prompts. The turns of a conversation are alike, so together they count as one."""
    grouped = defaultdict(list)
    for conversation, race in zip(conversations or range(len(races)), races, strict=True):
        grouped[conversation].append(race)
    runs = [turns for turns in grouped.values() if figure(turns)]
    seconds = [sum(_seconds(race, figure) for race in turns) for turns in runs]
    ratio = figure(races)
    spread = jackknife(runs, lambda some: figure([race for turns in some for race in turns]), seconds)
    return (ratio / spread, ratio * spread) if ratio and spread else None


def jackknife(runs: list[Run], figure: Callable[[list[Run]], float | None], seconds: list[float]) -> float | None:
    """The factor by which a ratio of sums may be off: a 95% t interval on its logarithm. None for too few runs.

    Long runs outweigh short ones in a sum, so the degrees of freedom come from their effective number (Kish's).
    """
    if len(runs) < FEWEST_PROMPTS:
        return None
    without_each = np.log(np.array([figure(runs[:out] + runs[out + 1 :]) for out in range(len(runs))], float))
    error = without_each.std() * math.sqrt(len(runs) - 1)
    effective = sum(seconds) ** 2 / sum(each**2 for each in seconds)
    return math.exp(_student(max(1.0, effective - 1)) * error)


def _seconds(race: tuple[Lane, Lane], figure: Figure) -> float:
    """How much of both lanes' time the figure counts."""
    both = [sum(clocks) for clocks in zip(*map(metrics.token_clocks, race), strict=False)] or [0.0]
    return both[-1] - (both[0] if figure is metrics.decode_speedup else 0)


def _student(freedom: float) -> float:
    """The standard errors that a 95% interval reaches either way."""
    from scipy.special import stdtrit  # slow to import, and a command's start has no need of it

    return float(stdtrit(freedom, 0.975))


def _unsteadiness(races: Races) -> float:
    """The share by which the machine may have moved the ratio of the two sides' clocks."""
    # Where both lanes prefill in the same way, any gap between their first tokens is noise.
    apart = [
        (metrics.first_token_seconds(one) or 0) - (metrics.first_token_seconds(other) or 0)
        for one, other in races
        if _same_passes(one, other)
    ]
    clocks = [metrics.waits(race) or (0, 0) for race in races]
    prefill = metrics.ratio(2 * math.hypot(*apart), min(map(sum, zip(*clocks, strict=True)))) or 0
    return math.hypot(prefill, *(_scatter(side) for side in zip(*races, strict=True)))


def _scatter(lanes: Sequence[Lane]) -> float:
    """The share by which one side's passes may be off in all. It is infinite if there are too few to tell.

    A pass is the same work as the one before, but for its number of guesses. The rest is the machine's doing.
    """
    rounds = [lane.rounds for lane in lanes]
    longer = np.concatenate([np.diff([step.target_seconds for step in steps]) for steps in rounds])
    wider = np.concatenate([np.diff([len(step.guesses) for step in steps]) for steps in rounds])
    freedom = len(longer) - bool(wider.any())
    if freedom < 1:
        return math.inf
    unexplained = longer - wider * (wider @ longer) / max(1, wider @ wider)
    seconds = [step.target_seconds for steps in rounds for step in steps]
    error = math.sqrt(len(seconds) * (unexplained @ unexplained) / (2 * freedom))
    # Each pass is in two differences, which leaves about two thirds of their degrees of freedom.
    return _student(max(1.0, 2 * freedom / 3)) * (metrics.ratio(error, sum(seconds)) or 0)


def _same_passes(one: Lane, other: Lane) -> bool:
    return (one.method.cached, one.target) == (other.method.cached, other.target)


def _could_win(winner: Lane, loser: Lane) -> bool:
    """It kept a guess, ran on other weights or caches, or was spared the time that the other spent on guessing."""
    compared = metrics.token_clocks(winner)[: len(loser.token_ids)]  # a stopped race leaves the rest out
    if (compared and winner.until(compared[-1]).accepted) or not _same_passes(winner, loser):
        return True
    return loser.method.drafts and (loser.drafted > 0 or not winner.method.drafts)
