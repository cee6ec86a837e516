"""What passes cost on this machine, for the drafting policy to weigh against their gain."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from core.backends.base import MAX_K, MAX_WIDTH, Feed, LanguageModel, Sequence, chunks

WIDTHS = (1, 2, 4, 6, 8, 10, 12, 13, MAX_K + 1)  # OpenVINO's kernels take a step up after 12
WIDE = (MAX_WIDTH // 2, MAX_WIDTH)  # these take long, and so vary little: each is timed once
DRAFT_WIDTH = 4  # nodes that the draft expands in a pass: this many cost it little more than one
SHARED_DRAFT_WIDTH = 8  # the same, for all the requests of a batch together
SHORT, LONG = 64, 576  # tokens of context. A longer one would show more, but its prefill delays the first start
REPEATS = 5
NOISY = 0.12  # plain passes that stray this far from their median, on average, were timed on a busy machine
CLEARLY_FASTER = 0.98  # side by side, the median ratio of two passes strays by about 1.5%

OF_THE_DRAFT = {"draft", "draft_attention", "draft_prefill"}

Cost = Annotated[float, Field(ge=0, lt=1e6)]
Width = Annotated[float, Field(gt=0, lt=1e6)]


class Costs(BaseModel):
    """In units of one plain pass of the target at short context. The defaults suit a typical CPU."""

    model_config = ConfigDict(frozen=True)

    by_width: tuple[Width, ...] = Field(
        default=tuple(1 + 0.05 * extra for extra in range(MAX_K + 1)), min_length=MAX_K + 1, max_length=MAX_WIDTH
    )  # when the pass before had the same width
    change: Cost = 0.0  # more, when it had another
    attention: Cost = 1e-4  # for each row of the pass and each token of context
    padded: Cost = 1.0  # a plain pass in exact mode, over one without it
    draft: Cost = 0.16  # a pass over DRAFT_WIDTH nodes
    draft_attention: Cost = 0.0  # more, for each token of context
    draft_prefill: Cost = 0.02  # for each token
    noise: Cost = 0.0  # how far the plain passes strayed while these were measured
    requests: int = Field(default=1, exclude=True)  # that share each pass; see `shared_by`

    @property
    def widest(self) -> int:
        """A request's most rows. A shared pass stays within the widths that were measured, as more cost much."""
        return max(1, len(self.by_width) // self.requests)

    @property
    def draft_width(self) -> int:
        return min(DRAFT_WIDTH, max(1, SHARED_DRAFT_WIDTH // self.requests))

    def verify(self, width: int, context: int) -> float:
        return self.by_width[width - 1] + self.attention * width * max(0, context - SHORT)

    def draft_pass(self, context: int) -> float:
        return self.draft + self.draft_attention * max(0, context - SHORT)

    def saving(self, alpha: float, context: int) -> float:
        """What the best chain would spare of each token's time, if each guess were right with this chance."""
        change = self.change / 2 * (self.requests > 1)  # alone, it can keep the width steady; among others, hardly
        chains = (
            (k * self.draft_pass(context) + self.verify(k + 1, context) + change * (k > 0))
            / sum(alpha**kept for kept in range(k + 1))
            for k in range(min(MAX_K // 2, self.widest))
        )
        return self.verify(1, context) - min(chains)

    def shared_by(self, requests: int) -> "Costs":
        """One request's share, when this many like it fill each pass. A change of width it pays for alone."""
        rows = [min(width * requests, len(self.by_width)) for width in range(1, len(self.by_width) + 1)]
        # The first of a round's draft passes also takes the tokens that were kept: two or so for each request.
        draft = (self.draft + 2 * self.draft_prefill * (requests - 1)) / requests
        by_width = tuple(self.by_width[count - 1] / requests for count in rows)
        return self.model_copy(update={"by_width": by_width, "draft": draft, "requests": requests})


def measure(target: LanguageModel, draft: LanguageModel | None) -> Costs:
    """Time passes in interleaved repeats, each against the plain passes of the same repeat."""
    long = min(LONG, *(model.max_context - WIDTHS[-1] for model in (target, draft) if model))
    short = min(SHORT, long // 2)
    wide = [width for width in WIDE if width <= min(target.exact_width or 0, long + WIDTHS[-1] - short)]
    widths = (*WIDTHS, *wide)
    ratios: dict[str | int, list[float]] = defaultdict(list)
    plain_passes: list[float] = []
    with ExitStack() as stack:
        # The long context is really computed: pages that were never written all share one, which is always in cache.
        sequence, far = (stack.enter_context(_prefilled(target, length)) for length in (short, long))
        drafted = [stack.enter_context(_prefilled(draft, length)) for length in (short, long) if draft]
        for _ in range(REPEATS):
            before = _steady(sequence, short, 1)
            changed, steady = zip(*([_seconds(sequence, short, w) for _ in range(2)] for w in WIDTHS[1:]), strict=True)
            change = float(np.median(np.subtract(changed, steady)))
            # Less the change, a width's first pass is a second timing of it.
            timings: list[tuple[str | int, float]] = [
                *zip(WIDTHS[1:], steady, strict=True),
                *zip(WIDTHS[1:], np.subtract(changed, change), strict=True),
            ]
            seconds = {"change": change}
            after = _steady(sequence, short, 1)
            plain_passes += [before, after]
            ratios["padded"].append(after / _steady(sequence, short, 1, exact=False))
            seconds["attention"] = (_steady(far, long, 8) - _steady(sequence, short, 8)) / (long - short) / 8
            if drafted:
                seconds["draft_prefill"] = _seconds(drafted[0], 0, short, is_prompt=True) / short
                seconds["draft"] = _steady(drafted[0], short, DRAFT_WIDTH, exact=False)
                slower = _steady(drafted[1], long, DRAFT_WIDTH, exact=False) - seconds["draft"]
                seconds["draft_attention"] = slower / (long - short)
            for name, taken in [*timings, *seconds.items()]:
                ratios[name].append(max(0.0, taken / ((before + after) / 2)))
        for width in wide:  # a row costs no more than in a narrower pass, so more than that is noise
            most = statistics.median(ratios[WIDTHS[-1]]) * width / WIDTHS[-1]
            ratios[width].append(min(most, _steady(sequence, short, width) / _steady(sequence, short, 1)))
    typical = {name: statistics.median(values) for name, values in ratios.items()}
    typical["padded"] = min(ratios["padded"])  # it is shown to people, so only what every repeat found counts
    measured = np.maximum(1.0, [1.0, *(typical.pop(width) for width in widths[1:])])
    # A wider pass is never cheaper. Mending that from both ends keeps one unlucky timing from raising all after it.
    rising = (np.maximum.accumulate(measured) + np.minimum.accumulate(measured[::-1])[::-1]) / 2
    by_width = np.interp(range(1, widths[-1] + 1), widths, rising).tolist()
    noise = float(np.abs(np.array(plain_passes) / np.median(plain_passes) - 1).mean())
    return Costs.model_validate({"by_width": by_width, "noise": noise, **typical})


def cheapest_width(target: LanguageModel) -> int:
    """The rows that a plain pass should have. On Ice Lake, OpenVINO takes 5% longer over one than over two."""
    context = min(SHORT, target.max_context // 2)
    with _prefilled(target, context) as sequence:
        ratios = [
            _steady(sequence, context, 2, exact=False) / _steady(sequence, context, 1, exact=False)
            for _ in range(3 * REPEATS)
        ]
    return 2 if statistics.median(ratios) < CLEARLY_FASTER else 1


@contextmanager
def _prefilled(model: LanguageModel, length: int) -> Iterator[Sequence]:
    with closing(model.open(min(length + MAX_WIDTH, model.max_context))) as sequence:
        for chunk in chunks([1] * length, model.prefill_chunk):
            model.forward([Feed(sequence, chunk, is_prompt=True)])
        yield sequence


def _steady(sequence: Sequence, context: int, width: int, exact: bool = True) -> float:
    """The first pass pays for a change of width, so it is the faster of two that counts."""
    sequence.exact = exact
    seconds = min(_seconds(sequence, context, width) for _ in range(2))
    sequence.exact = True
    return seconds


def _seconds(sequence: Sequence, context: int, width: int, is_prompt: bool = False) -> float:
    sequence.roll_back(context)
    feed = Feed(sequence, [1] * width, 1 if is_prompt else width, is_prompt)
    began = time.perf_counter()
    sequence.model.forward([feed])
    return time.perf_counter() - began
