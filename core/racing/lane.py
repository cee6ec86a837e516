"""A lane is a request on a clock of its own, whose steps are recorded. Every lane is built by `open_lanes`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from core.backends.base import Logits
from core.backends.uncached import Uncached
from core.conversation import PromptLike
from core.decoding.answer import Answer
from core.decoding.sampling import distribution, penalize, softmax
from core.decoding.work import StepOutput
from core.drafters.fitted import FITTED
from core.engine.batch import Batch
from core.engine.engine import engine_of
from core.engine.request import Request, Timing
from core.models.loading import variant
from core.models.pair import EncodedPrompt, Pair
from core.models.tokenizer import Tokenizer
from core.progress import Report, silent
from core.racing.contenders import BASELINE, CONTENDERS, Contender
from core.racing.steps import Guess, Lane, Probabilities, Step, Token
from core.settings import NO_DRAFTER, Settings

ALTERNATIVES = 3  # top tokens kept of each distribution

View = tuple[NDArray[np.float64], list[tuple[str, float]]]  # every token's probability, and the top tokens


class Entrant(NamedTuple):
    pair: Pair
    settings: Settings
    contender: Contender

    def predicting(self, prediction: str) -> "Entrant":
        """With a prompt's own prediction, if it has one."""
        return self._replace(settings=self.settings.but(prediction=prediction)) if prediction else self


class TimedLane:
    """Its clock is its batch's, counted from when it joined. By default it has the batch to itself."""

    def __init__(
        self,
        entrant: Entrant,
        prompt: EncodedPrompt,
        owner: str | None,
        explain: bool = False,
        report: Report = silent,
        batch: Batch | None = None,
    ) -> None:
        contender, settings = entrant.contender, entrant.contender.settings(entrant.settings)
        drafter = settings.drafter if contender.drafts else NO_DRAFTER
        is_plain = contender.drafts and drafter == NO_DRAFTER and not contender.variant
        self._contender = CONTENDERS[BASELINE] if is_plain else contender
        self.engine, self._usual = engine_of(entrant.pair), entrant.pair.setup
        pair = variant(entrant.pair, contender.variant, report)  # may take minutes, so outside the engine's lock
        if not contender.cached:
            pair, owner = replace(pair, target=Uncached(pair.target), draft=pair.draft and Uncached(pair.draft)), None
        answer = Answer(pair, prompt, settings, owner=owner)
        self.request, self.batch = Request(pair, answer, drafter, self._record), Batch() if batch is None else batch
        self.batch.waiting.append(self.request)
        self.steps: list[Step] = []
        self._given = 0  # steps; the engine may have run further, to make room for others
        self.joined, self._explainer = self.batch.clock, Explainer(pair.tokenizer, answer, explain)

    @property
    def clock(self) -> float:
        return self.steps[self._given - 1].clock if self._given else 0.0

    @property
    def finished(self) -> bool:
        return self.request.is_closed and not self.request.error and self._given == len(self.steps)

    def step(self) -> Step | None:
        """None if it was cancelled meanwhile."""
        self.engine.step(self.batch, unless=lambda: self._given < len(self.steps))
        if self._given < len(self.steps):
            self._given += 1
            return self.steps[self._given - 1]
        if self.request.error:
            raise self.request.error
        return None

    def result(self, whole: bool = False) -> Lane:
        """Of the steps that `step` has given, or with `whole`, of all."""
        answer, ours = self.request.answer, self.request.pair.setup
        steps = self.steps[: None if whole else self._given]
        tokens = [token for step in steps for token in step.tokens]
        return Lane(
            contender=self._contender.name,
            text="".join(token.text for token in tokens),
            finish_reason=(len(tokens) == len(answer.output_ids) and answer.finish_reason) or "stopped",
            steps=steps,
            reused=answer.cached_tokens,
            target=None if ours.target == self._usual.target else ours.target,
            draft=None if ours.draft == self._usual.draft else ours.draft,
            draft_asleep=self._why_the_draft_was_unused(),
        )

    def _record(self, output: StepOutput, timing: Timing) -> None:
        guesses, tokens = self._explainer.describe(output)
        cached, draft = self._contender.cached, self.request.draft
        seconds = timing._replace(clock=timing.clock - self.joined)._asdict()
        step = Step(
            kind=output.kind,
            **{name: round(value, 6) for name, value in seconds.items()},
            guesses=guesses,
            kept=output.kept,
            tokens=tokens,
            target_cache=self.request.cache.length if cached else 0,
            draft_cache=draft.cache.length if draft and cached else 0,
            draft_cache_peak=max(draft.peak_length, draft.cache.length) if draft and cached else 0,
        )
        self.steps.append(step)

    def _why_the_draft_was_unused(self) -> str | None:
        pair, context = self.request.pair, self.request.answer.prompt_length
        if not self.request.draft or any(step.draft_seconds for step in self.steps):
            return None
        if not pair.costs.saving(FITTED.first_choice, context):
            return (
                f"One pass of the draft model costs {pair.costs.draft_pass(context):.2f} of the target's "
                "here, too much for its guesses to pay."
            )
        return "What it could add to the other guesses would not have repaid its prefill."


class Explainer:
    """A step's guesses and tokens as the record holds them. It runs while the lane's clock is stopped."""

    def __init__(self, tokenizer: Tokenizer, answer: Answer, with_probabilities: bool) -> None:
        self._tokenizer, self._answer, self._with_probabilities = tokenizer, answer, with_probabilities
        self._views: dict[int, View] = {}  # by the identity of a row of logits, which siblings share

    def describe(self, outcome: StepOutput) -> tuple[list[Guess], list[Token]]:
        self._views = {}
        added, rows = len(outcome.tokens), outcome.logits or []
        before = self._answer.token_ids[: len(self._answer.token_ids) - added]
        if self._with_probabilities:
            rows = [self._answer.constraints.apply(row, before + outcome.tokens[:at]) for at, row in enumerate(rows)]
        guesses = []
        for node in outcome.guesses:
            parent = outcome.guesses.index(node.parent) if node.parent in outcome.guesses else -1
            text = before + [earlier.token for earlier in node.path[:-1]]
            verified = parent < min(outcome.kept, added - 1)  # the target got as far as its parent
            guess = Guess(
                id=node.token,
                text=self._tokenizer.piece(node.token),
                source=node.source,
                parent=parent,
                chance=None if node.chance is None else round(min(1.0, node.chance), 4),
                match=node.match,
                draft=self._probabilities(node.logits, text, node.token),
                target=self._probabilities(rows[parent + 1] if verified else None, text, node.token),
            )
            guesses.append(guess)
        corrected = any(guess.parent == outcome.kept - 1 for guess in guesses)
        origins = [guess.source for guess in guesses[: outcome.kept]]
        origins.append("correction" if corrected else "bonus" if guesses else "target")
        pieces = self._answer.transcript.pieces[len(self._answer.transcript.pieces) - added :]
        tokens = [
            Token(
                id=token,
                text=pieces[place],
                origin=origins[place],
                target=self._probabilities(rows[place], before + outcome.tokens[:place], token),
                logprobs=self._answer.logprobs[place - added] if self._answer.logprobs else None,
            )
            for place, token in enumerate(outcome.tokens)
        ]
        return guesses, tokens

    def _probabilities(self, logits: Logits | None, text: list[int], token: int) -> Probabilities | None:
        """From the distribution that was sampled; for greedy decoding, from the one at temperature 1."""
        if logits is None or not self._with_probabilities:
            return None
        if id(logits) not in self._views:
            settings, chances = self._answer.settings, np.zeros(len(logits))
            if settings.temperature == 0:
                chances = softmax(penalize(logits, text, settings.repetition_penalty))
            else:
                chances.put(*distribution(logits, text, settings))
            best = np.argpartition(chances, -ALTERNATIVES)[-ALTERNATIVES:].tolist()
            best.sort(key=lambda at: (-chances[at], at))
            top = [(self._tokenizer.piece(at), round(float(chances[at]), 5)) for at in best if chances[at]]
            self._views[id(logits)] = chances, top
        chances, top = self._views[id(logits)]
        return Probabilities(probability=round(float(chances[token]), 5) if token < len(chances) else 0, top=top)


@contextmanager
def open_lanes(
    prompt: PromptLike,
    entrants: Mapping[str, Entrant],
    owner: str | None = None,
    reuse_limit: int | None = None,
    explain: bool = False,
    report: Report = silent,
) -> Iterator[dict[str, TimedLane]]:
    """A lane for each entrant. With `explain`, steps hold both models' probabilities.

    With an `owner`, every lane reuses the same number of cached tokens, and at most `reuse_limit`.
    """
    lanes, prompts = dict[str, TimedLane](), dict[object, EncodedPrompt]()
    try:
        for name, entrant in entrants.items():
            pair, settings = entrant.pair, entrant.settings
            # Once for all the lanes that phrase it alike, since a template may tell the time.
            phrasing = pair.tokenizer, pair.target.max_context, settings.system, settings.raw, settings.think
            if phrasing not in prompts:
                prompts[phrasing] = pair.encode_prompt(prompt, settings)
            lanes[name] = TimedLane(entrant, prompts[phrasing], owner, explain, report)
        _share_prefix(list(lanes.values()), reuse_limit)
        yield lanes
    finally:
        for lane in lanes.values():
            lane.engine.cancel(lane.request)


def _share_prefix(lanes: list[TimedLane], limit: int | None) -> None:
    """Give every lane the same cached prefix, before one's prefill adds blocks that the others would then find."""
    with lanes[0].engine.lock():
        shared = min(lane.request.reusable for lane in lanes)
        for lane in lanes:
            lane.request.reuse_limit = shared if limit is None else min(shared, limit)
            if shared:  # so they all have this engine
                lane.engine.admit(lane.batch)
            if shared and not lane.request.is_closed:
                lane.request.begin()
                shared = lane.request.answer.cached_tokens


def prefill_follow_up(lanes: Iterable[TimedLane], should_stop: Callable[[], bool] = lambda: False) -> None:
    """Between turns, prefill the lanes' answers, so that a follow-up finds them in the prefix cache too."""
    for lane in lanes:
        pair, answer = lane.request.pair, lane.request.answer
        if answer.owner is not None and answer.output_ids:
            tokens = [*answer.token_ids, 0, 0][: pair.target.max_context - 1]  # a prompt's last two aren't cached
            turn = Answer(pair, EncodedPrompt(tokens), Settings(max_new_tokens=1), owner=answer.owner)
            prefill = Request(pair, turn, NO_DRAFTER)
            batch = Batch()
            batch.waiting.append(prefill)
            try:
                while len(batch) and not (prefill.is_cached or should_stop()):
                    lane.engine.step(batch)
            finally:
                lane.engine.cancel(prefill)
