"""What a distillation came to, in words and as a model card."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from core.models.spec import PairSpec
from core.models.store.source import local_folder
from core.racing import noise

CHOSEN_ON_HELD = (
    "An earlier Draftrace began this training, and it chose checkpoints on the held-out prompts. "
    "That flatters the new draft. For an unbiased figure, run `lab drafts` on other prompts."
)
OUT_OF_TIME = "The time ran out before training began. Repeat the command with more minutes."
TRAINED = """, trained by `draftrace distill` to imitate {target} ({precision}). It learned from that model's top
log-probabilities on its own {answers} answers ({tokens:,} tokens) to {trained_on} prompts. In {minutes:.1f} minutes it
was shown an answer {seen:,} times. Its checkpoint was chosen on {choice} prompts."""
UNTRAINED = ", with its weights unchanged. `draftrace distill` was to teach it to imitate {target} ({precision})."
MODEL_CARD = """---
library_name: transformers
tags: [draftrace, speculative-decoding, distillation]
---

# A draft for {target}

This is {draft}{history} The licences of both models apply.

| on {result.held_out} held-out prompts, {result.raced} of them raced | before | after |
| --- | --- | --- |
{rows}

{result.conclusion}

Give this folder to Draftrace as the draft. It is meant for guessing, not for answering.
"""


@dataclass(frozen=True)
class DraftFigures:
    agreement: float
    tokens_per_pass: float | None
    decode_speedup: float | None


@dataclass(frozen=True)
class Distilled:
    before: DraftFigures
    after: DraftFigures
    held_out: int
    raced: int
    identical: bool
    conclusion: str
    skipped: list[str]


def conclude(before: DraftFigures, after: DraftFigures, gain: noise.Gain) -> str:
    """`gain` is the new draft's speed over the old one's."""
    points = 100 * (after.agreement - before.agreement)
    speed = f"speed {gain.ratio - 1:+.0%} (likely {gain.low - 1:+.0%} to {gain.high - 1:+.0%})"
    changes, is_faster = f"agreement {points:+.1f} points, {speed}", gain.standing == "faster"
    if is_faster and points > 0:
        return f"The new draft is better on the held-out prompts: {changes}."
    if is_faster:
        return f"The new draft ran faster, but guesses no better: {changes}. Confirm that with `lab drafts`."
    if points > 0 and gain.may_be_faster:
        return f"The new draft guesses better, but its speed is within noise: {changes}. Settle it with `lab drafts`."
    return f"The new draft is no better than the old one: {changes}. Try more minutes, or more prompts of one kind."


def conclude_run(state: dict[str, Any], before: DraftFigures, after: DraftFigures, gain: noise.Gain) -> str:
    if not state["seen"]:
        return OUT_OF_TIME
    sentences = [conclude(before, after, gain)]
    if not state["last_seen"]:
        sentences.append(f"The last round changed nothing. {OUT_OF_TIME}")
    elif not state["learned"]:
        sentences.append("No checkpoint guessed better than the untrained one, which was kept.")
    return " ".join(sentences if state["chosen_on"] else [*sentences, CHOSEN_ON_HELD])


def model_card(spec: PairSpec, state: dict[str, Any], layers: int | None, result: Distilled) -> str:
    target, draft = (Path(name).name if local_folder(name) else name for name in (spec.target, spec.draft or ""))
    rows = [
        f"| {name.replace('_', ' ')} | {asdict(result.before)[name] or 0:.3f} | {value or 0:.3f} |"
        for name, value in asdict(result.after).items()
    ]
    choice = f"{state['chosen_on']} other" if state["chosen_on"] else "the held-out"
    history = TRAINED if state["learned"] else UNTRAINED
    return MODEL_CARD.format(
        target=target,
        draft=draft + (f", cut to {layers} layers" if layers else ""),
        history=history.format(target=target, precision=spec.precision.upper(), choice=choice, **state),
        rows="\n".join(rows),
        result=result,
    )
