"""Fit the constants of `core/drafters/fitted.py` again, from recorded answers.

python -m scripts.answers record scripts/fitting-prompts.jsonl answers.npz
python -m scripts.fit answers.npz
"""

import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from core.decoding.sampling import softmax
from core.drafters.chances import agreement, shortlist
from core.drafters.drafter import Suggestion
from core.drafters.fitted import FITTED
from core.drafters.lookup import Lookup
from core.drafters.prediction import Prediction
from scripts.answers import CPUS, Recorded, read, speedups

STEPS = (1.4, 1.15)  # factors by which a constant is moved


def climb(names: list[str], score: Callable[[], float]) -> None:
    """Move one constant at a time, for as long as the score rises."""
    best = score()
    for step in STEPS:
        for name in names:
            for factor in (step, 1 / step):
                while True:
                    old = getattr(FITTED, name)
                    setattr(FITTED, name, old * factor)
                    if (new := score()) <= best + 1e-4:
                        setattr(FITTED, name, old)
                        break
                    best = new


def looked_up(recorded: Recorded) -> list[list[Suggestion]]:
    """Lookup's suggestions before each token of an answer."""
    answer = SimpleNamespace(token_ids=list(recorded.prompt))
    lookup, suggestions = Lookup(cast(Any, None), cast(Any, answer)), []
    for token in recorded.answer:
        suggestions.append(lookup.draft([]))
        answer.token_ids.append(token)
    return suggestions


def chance_of(token: int, suggested: list[Suggestion]) -> float:
    chances = {each.token: each.chance for each in suggested}
    return max(1e-9, chances.get(token, 1 - sum(chances.values())))


def lookup_likelihood(answers: list[Recorded]) -> float:
    chances = [
        chance_of(*each) for recorded in answers for each in zip(recorded.answer, looked_up(recorded), strict=True)
    ]
    return float(np.log(chances).mean())


def prediction_likelihood(answers: list[Recorded]) -> float:
    chances = []
    for recorded in filter(lambda each: each.prediction, answers):
        pair = SimpleNamespace(tokenizer=SimpleNamespace(encode_part=lambda tokens: tokens))
        answer = SimpleNamespace(token_ids=[], prompt_length=0, settings=recorded)
        prediction = Prediction(cast(Any, pair), cast(Any, answer))
        for token in recorded.answer:
            chances.append(chance_of(token, prediction.draft([])))
            answer.token_ids.append(token)
    return float(np.log(chances).mean())


def draft_likelihood(answers: list[Recorded], suggestions: list[list[list[Suggestion]]]) -> float:
    """Of the target's token among the draft's shortlist."""
    chances = []
    for recorded, suggested in zip(answers, suggestions, strict=True):
        for place in range(1, len(recorded.answer)):
            logits, others = recorded.draft[place], {each.token: each.chance for each in suggested[place]}
            tokens = shortlist(logits)
            scores = logits[tokens] + agreement(tokens, others)
            chances.append(softmax(scores, FITTED.draft_temperature)[tokens == recorded.answer[place]].sum())
    return float(np.log(np.maximum(chances, 1e-4)).mean())


def main(file: str) -> None:
    answers = read(Path(file))
    climb(["match_weight", "match_growth", "back_off"], lambda: lookup_likelihood(answers))
    climb(
        ["prediction_growth", "prediction_distance", "resuming"],
        lambda: prediction_likelihood(answers),
    )
    suggestions = list(map(looked_up, answers))
    climb(["draft_temperature", "agreement_bonus"], lambda: draft_likelihood(answers, suggestions))
    FITTED.first_choice = float(np.concatenate([each.draft.argmax(axis=1) == each.answer for each in answers]).mean())
    climb(
        ["expansion_yield", "draft_share", "persistence", "prediction_weight", "steadiness"],
        lambda: float(np.mean([np.log(speedups(answers, costs)["overall"]) for costs in CPUS.values()])),
    )
    for name, value in asdict(FITTED).items():
        print(f"{name} = {value:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
