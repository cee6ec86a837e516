"""What passes cost on this machine, for the drafting policy to weigh against their gain."""

import statistics
import time
from collections import defaultdict
from contextlib import ExitStack, closing

import numpy as np
from pydantic import BaseModel, ConfigDict

from core.models.base import Feed, LanguageModel, Sequence

WIDTHS = (1, 2, 3, 4, 5, 6, 8, 12, 17)
SHORT, LONG = 64, 1024
REPEATS = 5


class Costs(BaseModel):
    """In units of one plain pass of the target at short context. The defaults suit a typical CPU."""

    model_config = ConfigDict(frozen=True)

    by_width: tuple[float, ...] = tuple(1 + 0.05 * extra for extra in range(WIDTHS[-1]))
    attention: float = 1e-4  # for each row of the pass and each token of context
    padded: float = 1.0  # a plain pass in exact mode, over one without it
    draft: float = 0.16
    draft_prefill: float = 0.02  # for each token

    def verify(self, width: int, context: int) -> float:
        return self.by_width[width - 1] + self.attention * width * max(0, context - SHORT)

    def shared_by(self, requests: int) -> "Costs":
        """One request's share, when this many like it fill each pass. Spare width is soon used up."""
        slope = (self.by_width[-1] - self.by_width[7]) / (len(self.by_width) - 8)
        wide = [*self.by_width, *(self.by_width[-1] + slope * extra for extra in range(1, WIDTHS[-1] * requests))]
        by_width = tuple(wide[width * requests - 1] / requests for width in range(1, WIDTHS[-1] + 1))
        draft = (self.draft + self.draft_prefill * (requests - 1)) / requests
        return self.model_copy(update={"by_width": by_width, "draft": draft})


def measure(target: LanguageModel, draft: LanguageModel | None) -> Costs:
    """Time passes in interleaved repeats, each against a plain pass of the same repeat."""
    long = min(LONG, target.max_context - WIDTHS[-1])
    short = min(SHORT, long // 2)
    ratios: dict[str | int, list[float]] = defaultdict(list)
    with ExitStack() as stack:
        sequence = stack.enter_context(closing(target.open(long + WIDTHS[-1])))
        drafted = stack.enter_context(closing(draft.open(short + 1))) if draft else None
        _seconds(sequence, 0, short, is_prompt=True)
        for _ in range(REPEATS):
            seconds: dict[str | int, float] = {width: _seconds(sequence, short, width) for width in WIDTHS[:0:-1]}
            # The least of three, since the first pays for a change of width, which plain decoding never does.
            plain = min(_seconds(sequence, short, 1) for _ in range(3))
            unpadded = min(_seconds(sequence, short, 1, exact=False) for _ in range(3))
            ratios["padded"].append(plain / unpadded)
            if target.can_skip_ahead:
                _seconds(sequence, short, 4)
                near = _seconds(sequence, short, 4)
                seconds["attention"] = (_seconds(sequence, long, 4) - near) / 4 / (long - short)
            if drafted:
                seconds["draft_prefill"] = _seconds(drafted, 0, short, is_prompt=True) / short
                seconds["draft"] = statistics.median(_seconds(drafted, short, 1) for _ in range(3))
            for name, taken in seconds.items():
                ratios[name].append(max(0.0, taken / plain))
    typical = {name: statistics.median(values) for name, values in ratios.items()}
    measured = np.maximum.accumulate([1.0, *(typical.pop(width) for width in WIDTHS[1:])])
    by_width = np.interp(range(1, WIDTHS[-1] + 1), WIDTHS, measured)
    return Costs.model_validate({"by_width": by_width.tolist(), **typical})


def _seconds(sequence: Sequence, context: int, width: int, is_prompt: bool = False, exact: bool = True) -> float:
    sequence.exact = exact
    sequence.length = context  # what the cache holds makes no difference to the time
    feed = Feed(sequence, [1] * width, 1 if is_prompt else width, is_prompt)
    began = time.perf_counter()
    sequence.model.forward([feed])
    return time.perf_counter() - began
