"""Recorded answers, and a replay of the drafting policy on them against any CPU's costs.

    python -m scripts.answers record PROMPTS OUT.npz     # runs the default pair once, for a few minutes
    python -m scripts.answers replay OUT.npz             # the decode speed-up that each table of costs should give

A recording holds each answer, and both models' logits at each of its positions. Off the answer's path
the logits are unknown, and no guess can be kept. Others of a like shape stand in.
A replay leaves out Python's own time, and so reads a few percent high.
"""

import random
import sys
from collections import defaultdict
from dataclasses import dataclass, fields
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from core import Settings, load_pair
from core.backends.base import Feed, LanguageModel, Logits, Sequence
from core.backends.blocks import BlockPool
from core.backends.uncached import read_afresh
from core.decoding.answer import Answer
from core.drafters.lookup import Lookup
from core.engine.batch import Batch
from core.engine.engine import engine_of
from core.engine.request import Request
from core.models.costs import Costs
from core.models.pair import EncodedPrompt, Pair
from core.prompts import read_prompts

TOP = 12
NEW_TOKENS = 128


def _table(widths: dict[int, float], **others: float) -> Costs:
    by_width = np.interp(range(1, max(widths) + 1), list(widths), list(widths.values()))
    return Costs.model_validate({"by_width": by_width.tolist()} | others)


# In plain passes, as `costs.measure` found them on two cores of a Skylake Xeon, with the default pair.
CPUS = {
    "a fused draft": _table(
        {1: 1, 2: 1.11, 4: 1.14, 6: 1.38, 8: 1.73, 10: 1.93, 12: 2.16, 17: 2.77},
        change=0.164, attention=7e-5, draft=0.088, draft_attention=3e-5, draft_prefill=0.009,
    ),
    "both fused": _table(
        {1: 1, 2: 1.04, 4: 1.14, 6: 1.52, 8: 1.58, 10: 1.92, 12: 2.55, 17: 3.11},
        attention=2.2e-5, draft=0.115, draft_attention=4.2e-5, draft_prefill=0.0125,
    ),
}  # fmt: skip


@dataclass
class Recorded:
    """Only the tokens that matter to an answer are kept, and numbered afresh, which keeps its logits short."""

    group: str
    prompt: list[int]
    answer: list[int]
    stop_tokens: list[int]
    prediction: list[int]
    target: Logits  # a row before each token of the answer
    draft: Logits

    @classmethod
    def of(cls, group: str, texts: list[list[int]], target: Logits, draft: Logits) -> "Recorded":
        kept = np.unique([*chain(*texts), *np.argpartition(-draft, TOP)[:, :TOP].flat])
        prompt, answer, stops, prediction = (np.searchsorted(kept, tokens).tolist() for tokens in texts)
        return cls(group, prompt, answer, stops, prediction, target[:, kept], draft[:, kept])


def serve(requests: list[Request]) -> None:
    batch = Batch(12)
    batch.waiting += requests
    while len(batch):
        engine_of(requests[0].pair).step(batch)
    for request in requests:
        if request.error:
            raise request.error


def record(prompts: Path) -> list[Recorded]:
    pair, chosen, recorded = load_pair(), read_prompts(prompts), []
    assert pair.draft
    settings = Settings(max_new_tokens=NEW_TOKENS)
    answers = [Answer(pair, pair.encode_prompt(prompt.messages, settings), settings) for prompt in chosen]
    target: list[list[Logits]] = [[] for _ in answers]
    notes = (lambda output, _, rows=rows: rows.extend(output.logits or []) for rows in target)
    serve([Request(pair, answer, "none", note) for answer, note in zip(answers, notes, strict=True)])
    for prompt, written, rows in zip(chosen, answers, target, strict=True):
        asked, answer, stops = written.token_ids[: written.prompt_length], written.output_ids, list(pair.stop_tokens)
        draft = read_afresh(pair.draft, asked + answer[:-1], len(answer))
        texts = [asked, answer, stops, pair.tokenizer.encode_part(prompt.prediction)]
        recorded.append(Recorded.of(prompt.group, texts, np.array(rows), draft))
    return recorded


def write(file: Path, answers: list[Recorded]) -> None:
    arrays: dict[str, Any] = {
        f"{name}{n}": value for n, each in enumerate(answers) for name, value in vars(each).items()
    }
    np.savez(file, **arrays)


def read(file: Path) -> list[Recorded]:
    with np.load(file) as arrays:
        names = [field.name for field in fields(Recorded)]
        rows = [[arrays[f"{name}{n}"] for name in names] for n in range(len(arrays) // len(names))]
    return [Recorded(*(value if value.ndim == 2 else value.tolist() for value in row)) for row in rows]  # type: ignore[arg-type]


class Replayed(LanguageModel):
    """Gives the recorded logits after each start of the answer, and counts what its passes would cost."""

    can_branch = True

    def __init__(self, recorded: Recorded, costs: Costs, is_target: bool) -> None:
        logits = recorded.target if is_target else recorded.draft
        self.vocabulary, self.max_context, self.cache_bytes_per_token = logits.shape[1], 1 << 20, 0
        self.pool, self.spent, self._width = BlockPool(8192, 0), 0.0, 1
        self._recorded, self._logits, self._costs, self._is_target = recorded, logits, costs, is_target
        self._held: list[int] = []

    def commit_branch(self, sequence: Sequence, slots: list[int], position: int) -> None:
        self._held[position:] = [self._held[slot] for slot in slots]

    def forward(self, feeds: list[Feed]) -> list[Logits]:
        (feed,) = feeds
        sequence, costs = feed.sequence, self._costs
        self._held[sequence.length :] = feed.tokens
        if self._is_target and not feed.is_prompt:
            width = max(feed.width, len(feed.tokens))
            self.spent += costs.verify(width, sequence.length) + costs.change * (width != self._width)
            self._width = width
        elif not self._is_target:
            self.spent += costs.draft_pass(sequence.length) + costs.draft_prefill * max(0, len(feed.tokens) - 4)
        return [
            np.array([self._after(*sequence.branch(slot)) for slot in sequence.extend(feed)[-feed.logits_to_keep :]])
        ]

    def _after(self, on_trunk: int, branch: list[int]) -> Logits:
        written = self._held[len(self._recorded.prompt) : on_trunk] + [self._held[slot] for slot in branch]
        if written == self._recorded.answer[: len(written)]:
            return cast(Logits, self._logits[len(written) % len(self._logits)])
        return self._stand_in(self._recorded.prompt + written)

    def _stand_in(self, text: list[int]) -> Logits:
        """Another position's logits, moved to other tokens so that they teach the policy nothing.

        They agree with lookup as often as it claims. If they never did, they would give away every wrong branch.
        """
        draw = random.Random(repr(text[len(self._recorded.prompt) :]))
        logits = self._logits[draw.randrange(len(self._logits))]
        suggested = Lookup(cast(Any, None), cast(Any, SimpleNamespace(token_ids=text))).draft([])
        agrees = suggested and draw.random() < suggested[0].chance
        favourite = suggested[0].token if agrees else draw.randrange(self.vocabulary)
        return np.roll(logits, favourite - logits.argmax())


def replay(recorded: Recorded, costs: Costs, **settings: Any) -> tuple[float, float]:
    """What plain and speculative decoding would spend on the tokens after the first."""
    target, draft = Replayed(recorded, costs, is_target=True), Replayed(recorded, costs, is_target=False)
    mute = SimpleNamespace(stream=lambda *_, **__: SimpleNamespace(add=lambda *_, **__: ""))
    mute.encode_part = lambda _: recorded.prediction
    pair = Pair(target, draft, cast(Any, mute), frozenset(recorded.stop_tokens), cast(Any, None), costs)
    chosen_settings = Settings(max_new_tokens=NEW_TOKENS, **{"prediction": "…" * bool(recorded.prediction)} | settings)
    answer = Answer(pair, EncodedPrompt(recorded.prompt), chosen_settings)
    serve([Request(pair, answer, chosen_settings.drafter)])
    assert answer.output_ids == recorded.answer
    plain = sum(costs.verify(1, len(recorded.prompt) + place) for place in range(len(recorded.answer) - 1))
    return plain, target.spent + draft.spent


def speedups(answers: list[Recorded], costs: Costs, **settings: Any) -> dict[str, float]:
    spent: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for recorded in answers:
        both = replay(recorded, costs, **settings)
        for group in ("overall", recorded.group):
            spent[group].append(both)
    return {group: sum(plain for plain, _ in all_) / sum(ours for _, ours in all_) for group, all_ in spent.items()}


def main(command: str, *files: str) -> None:
    if command == "record":
        write(Path(files[1]), record(Path(files[0])))
        return
    for cpu, costs in CPUS.items():
        print(cpu, {group: round(gain, 2) for group, gain in speedups(read(Path(files[0])), costs).items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
