"""What one lane of a race did, step by step: its guesses, its tokens and its clock."""

from collections.abc import Callable, Collection
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, computed_field, model_validator

from core.backends.base import MAX_WIDTH
from core.decoding.answer import FinishReason
from core.decoding.logprobs import TokenLogprobs
from core.models.setup import Count, Frozen, ModelInfo
from core.racing.contenders import BASELINE, CONTENDERS, Contender
from core.settings import drafter_names

TICK = 1e-6  # clocks are rounded to this


def _measurable(seconds: float) -> float:
    if 0 < seconds < TICK:
        raise ValueError("no clock reads so short a time")
    return seconds


def _one_of(names: Callable[[], Collection[str]]) -> AfterValidator:
    """A name from a table, which is read each time, since a drafter may have been added to it."""

    def check(name: str) -> str:
        if name not in names():
            raise ValueError(f"it must be one of {', '.join(names())}")
        return name

    return AfterValidator(check)


Drafted = Annotated[str, _one_of(lambda: drafter_names()[1:-1])]
Origin = Annotated[str, _one_of(lambda: ["target", "correction", "bonus", *drafter_names()[1:-1]])]
Seconds = Annotated[float, Field(ge=0, le=1e7), AfterValidator(_measurable)]
Probability = Annotated[float, Field(ge=0, le=1)]


class Probabilities(Frozen):
    """A model's distribution at one position: one token's probability, and the top tokens with theirs."""

    probability: Probability
    top: list[tuple[str, Probability]]


class Token(Frozen):
    id: Count
    text: str  # what it added to the answer: nothing for a stop token or the start of a split character
    origin: Origin
    target: Probabilities | None = None
    logprobs: TokenLogprobs | None = Field(default=None, exclude_if=lambda value: value is None)  # if asked for


class Guess(Frozen):
    id: Count
    text: str
    source: Drafted
    parent: int = Field(ge=-1)  # the place of the guess that it follows, or -1 for the text's last token
    chance: Probability | None = None  # of being kept if its parent is, as estimated when it was made
    draft: Probabilities | None = None  # lookup has none
    target: Probabilities | None = None  # none for a guess that follows a rejected one
    match: Count = 0  # if lookup suggested it: how many tokens before it had been seen together


class Step(Frozen):
    """One chunk of a prefill, or one round."""

    kind: Literal["prefill", "draft_prefill", "round"]
    clock: Seconds  # the lane's own, when the step ended
    target_seconds: Seconds = 0
    draft_seconds: Seconds = 0
    cpu_seconds: Seconds = 0
    guesses: list[Guess] = Field(default=[], max_length=MAX_WIDTH - 1)
    kept: Count = 0
    tokens: list[Token] = []
    target_cache: Count = 0  # tokens in each KV cache after the step
    draft_cache: Count = 0
    draft_cache_peak: Count = 0  # before the rollback

    @property
    def rejected(self) -> bool:
        """Whether the round ended on wrong guesses, and not where its branch or the answer ran out."""
        return any(guess.parent == self.kept - 1 for guess in self.guesses)

    @property
    def branches(self) -> int:
        """The guesses that no other follows: one, in a chain."""
        return len(self.guesses) - len({guess.parent for guess in self.guesses} - {-1})

    @property
    def depths(self) -> list[int]:
        """For each guess: 1 if it follows the text's last token, 2 if it follows such a guess, and so on."""
        depths: list[int] = []
        for guess in self.guesses:
            depths.append(1 if guess.parent < 0 else depths[guess.parent] + 1)
        return depths

    @model_validator(mode="before")
    @classmethod
    def _a_chain_by_default(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(guesses := data.get("guesses"), list):
            chained = [{"parent": at - 1} | each if isinstance(each, dict) else each for at, each in enumerate(guesses)]
            return data | {"guesses": chained}
        return data

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        if not self.kept <= min(len(self.guesses), len(self.tokens)) or len(self.tokens) > self.kept + 1:
            raise ValueError("its guesses, kept count and tokens disagree")
        if self.kind == "round" and not self.tokens:
            raise ValueError("every round adds a token")
        for place, guess in enumerate(self.guesses):
            is_kept = place < self.kept
            if guess.parent >= place or (is_kept and (guess.parent, guess.id) != (place - 1, self.tokens[place].id)):
                raise ValueError("its guesses are no tree with the kept path first")
        return self


class Lane(Frozen):
    contender: Annotated[str, _one_of(lambda: CONTENDERS)] = BASELINE
    text: str
    finish_reason: FinishReason
    steps: list[Step]
    reused: Count = 0  # tokens of the prompt whose KV cache came from the prefix cache
    target: ModelInfo | None = None  # only if it ran on other weights or kernels than the setup's
    draft: ModelInfo | None = None  # likewise
    draft_asleep: str | None = None  # why the draft model never guessed, if it could have

    @model_validator(mode="after")
    def _clock_runs_forward(self) -> Self:
        if any(later - earlier < TICK / 2 for earlier, later in pairwise([0, *(step.clock for step in self.steps)])):
            raise ValueError("its clock runs backwards, or stands still")
        return self

    @property
    def method(self) -> Contender:
        return CONTENDERS[self.contender]

    @property
    def tokens(self) -> list[Token]:
        return [token for step in self.steps for token in step.tokens]

    @property
    def rounds(self) -> list[Step]:
        return [step for step in self.steps if step.kind == "round"]

    def until(self, clock: float) -> "Lane":
        steps = [step for step in self.steps if step.clock <= clock]
        if len(steps) == len(self.steps):
            return self
        text = "".join(token.text for step in steps for token in step.tokens)
        return self.model_copy(update={"text": text, "finish_reason": "stopped", "steps": steps})

    @computed_field  # type: ignore[prop-decorator]
    @property
    def token_ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def target_passes(self) -> int:
        """The passes that yielded tokens. Of a prefill, that is the last."""
        return sum(bool(step.tokens) for step in self.steps)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def drafted(self) -> int:
        return sum(len(step.guesses) for step in self.steps)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def accepted(self) -> int:
        return sum(step.kept for step in self.steps)
