"""How likely each guess is to be kept: its drafter's estimate, corrected by how that drafter has fared."""

from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from core.backends.base import Logits
from core.decoding.answer import Answer
from core.decoding.rules import gumbel_noise
from core.decoding.sampling import filtered, penalize, softmax
from core.decoding.tree import Node
from core.drafters.draft_model import DraftModel
from core.drafters.drafter import Drafter
from core.drafters.fitted import FITTED

SUREST = 0.98  # no guess is certain, unless a grammar forces it
SHORTLIST = 40  # of the draft's tokens are ranked; the rest are too unlikely to repay the time
SHORTLIST_SPAN = 10.0  # in logits under the best: a quick first cut
FAN = 5  # children of a node; the target's token is among the draft's first five 92% of the time
PRIOR_WEIGHT = 4.0  # a drafter's own estimate counts for this many right guesses
MEMORY = 0.99  # each round; as evidence fades, a draft that was given up on gets another try
RETRY_FACTOR = 4  # the answer grows this much between a useless draft's tries, which keeps them near 1% of its time
BANDS = 4  # a free drafter's sure guesses and its doubtful ones are scored apart


class Calibration:
    """For each kind of guess in this answer: how many were right, over how many were expected to be."""

    def __init__(self) -> None:
        self._tallies: dict[Hashable, tuple[float, float]] = {}

    def __getitem__(self, kind: Hashable) -> float:
        right, expected = self._tallies.get(kind, (0.0, 0.0))
        return (right + PRIOR_WEIGHT) / (expected + PRIOR_WEIGHT)

    def observe(self, kind: Hashable, chance: float, was_right: bool) -> None:
        right, expected = self._tallies.get(kind, (0.0, 0.0))
        self._tallies[kind] = right + was_right, expected + chance

    def fade(self) -> None:
        self._tallies = {kind: (right * MEMORY, due * MEMORY) for kind, (right, due) in self._tallies.items()}


class BackOff:
    """A real draft has the target's token on its shortlist 99 times in 100.

    One that has missed, and never yet had it, gets one pass at growing intervals, and none of its guesses is verified.
    """

    def __init__(self) -> None:
        self.shortlists: dict[Node, NDArray[np.intp]] = {}  # this round's, by the node that they follow
        self._misses, self._has_hit = 0, False
        self._next_try = 0  # a length of the answer

    @property
    def credit(self) -> float:
        """How far the draft's own confidence is believed."""
        if self._has_hit:
            return 1.0
        return 0.0 if self._misses else FITTED.first_choice

    def allows_a_pass(self, generated: int) -> bool:
        return self.credit > 0 or (generated >= self._next_try and not self.shortlists)

    def accept(self, truth: dict[Node, int], generated: int) -> None:
        for node in self.shortlists.keys() & truth.keys():
            if truth[node] in self.shortlists[node]:
                self._has_hit = True
            else:
                self._misses += 1
                self._next_try = RETRY_FACTOR * generated if self._misses > 1 else 0
        self.shortlists = {}


class Chances:
    def __init__(self, answer: Answer, model: DraftModel | None, others: list[Drafter]) -> None:
        self._answer, self._model, self._others = answer, model, others
        self._calibration, self._back_off = Calibration(), BackOff()
        self._claims: list[tuple[Node, Hashable, int, float]] = []  # this round's: parent, kind, token, chance

    @property
    def first_choice(self) -> float:
        """The chance that the draft model's next first choice, not yet seen, is right."""
        if not self._back_off.allows_a_pass(len(self._answer.output_ids)):
            return 0.0
        return min(SUREST, FITTED.first_choice * self._calibration["first choice"])

    def free_guesses(self, parent: Node) -> list[Node]:
        """What the drafters that cost nothing suggest after a node, likeliest first."""
        guessed, guesses = [guess.token for guess in parent.path], dict[int, Node]()
        for drafter in self._others:
            for token, claimed, match in drafter.allowed_draft(guessed):
                if claimed == 1:
                    return [Node(token, parent, drafter.name, 1.0)]
                kind = drafter.name, int(claimed * BANDS)
                self._claims.append((parent, kind, token, claimed))
                chance = min(SUREST, claimed * self._calibration[kind])
                guess = guesses.setdefault(token, Node(token, parent, drafter.name, chance, match=match))
                if _takes_credit(chance, _chance(guess)):
                    guess.source, guess.match = drafter.name, match
                guess.chance = max(chance, _chance(guess))
        ranked, left = sorted(guesses.values(), key=_chance, reverse=True), 1.0
        for guess in ranked:  # two drafters may each be sure of another token
            guess.chance = min(left, _chance(guess))
            left -= guess.chance
        return ranked

    def with_draft(self, parent: Node, free: list[Node], logits: Logits) -> list[Node]:
        """A node's children once the draft model has expanded it. Free guesses that stay keep their nodes."""
        assert self._model
        text = self._answer.token_ids + [guess.token for guess in parent.path]
        steered = self._answer.constraints.steer(logits, text)
        self._back_off.shortlists[parent] = tokens = shortlist(steered)
        if self._answer.settings.same_text:
            drafted = self._ranked(parent, text, free, steered, tokens)
        else:  # rejection sampling needs one guess, really drawn from the draft's distribution
            drafted = [self._model.draw(parent, logits)]
            drafted[0].chance = FITTED.first_choice
        self._claims.append((parent, "first choice", drafted[0].token, FITTED.first_choice))
        self._claims.append((parent, "confidence", drafted[0].token, _chance(drafted[0])))
        trust = self._back_off.credit * self._calibration["confidence"]
        guesses, alone = {guess.token: guess for guess in free}, {guess: _chance(guess) for guess in free}
        for guess in free:  # the less the draft is trusted, the more the others' own estimates count
            guess.chance = _chance(guess) * max(0.0, 1 - trust)
        scale = min(trust, SUREST / sum(map(_chance, drafted)))
        for new in drafted:
            guess = guesses.setdefault(new.token, new)
            from_others, from_draft = (0.0 if guess is new else _chance(guess)), scale * _chance(new)
            guess.chance, guess.logits, guess.drawn_from = from_others + from_draft, steered, new.drawn_from
            if _takes_credit(from_draft, alone.get(guess, 0.0)) or new.drawn_from:
                guess.source = new.source
        if not self._answer.settings.same_text:
            return [guesses[drafted[0].token]]
        return sorted(guesses.values(), key=_chance, reverse=True)

    def accept(self, truth: dict[Node, int]) -> None:
        """Score every claim, verified or not, by the tokens that really followed these nodes."""
        self._calibration.fade()
        for parent, kind, token, chance in self._claims:
            if parent in truth:
                self._calibration.observe(kind, chance, token == truth[parent])
        self._back_off.accept(truth, len(self._answer.output_ids))
        self._claims = []

    def _ranked(
        self, parent: Node, text: list[int], free: list[Node], logits: Logits, tokens: NDArray[np.intp]
    ) -> list[Node]:
        """The likeliest of the draft's shortlisted tokens.

        Under the coupled rule the target takes the token with the highest logit + temperature × noise,
        and the noise is known in advance. So the draft's logits get the same noise, and what is left in
        doubt is only how far they are from the target's, just as in greedy decoding.
        """
        assert self._model
        settings = self._answer.settings
        penalized = penalize(logits, text, settings.repetition_penalty)[tokens]
        scores = penalized + agreement(tokens, {guess.token: _chance(guess) for guess in free})
        if settings.temperature:
            allowed = filtered(penalized, settings).tokens
            tokens, scores = tokens[allowed], scores[allowed]
            scores += settings.temperature * gumbel_noise(settings.seed, len(text), tokens)
        chances = softmax(scores, FITTED.draft_temperature)
        likeliest = np.argsort(-chances)[:FAN]
        return [Node(int(tokens[at]), parent, self._model.name, float(chances[at])) for at in likeliest]


def agreement(tokens: NDArray[np.intp], suggested: dict[int, float]) -> Logits:
    """What the other drafters' chances add to the draft's logits for these tokens."""
    added = np.zeros(len(tokens), np.float32)
    for token, chance in suggested.items():
        added[tokens == token] += FITTED.agreement_bonus * chance
    return added


def shortlist(logits: Logits) -> NDArray[np.intp]:
    near = np.flatnonzero(logits > logits.max() - SHORTLIST_SPAN)
    return near if len(near) <= SHORTLIST else near[np.argpartition(logits[near], -SHORTLIST)[-SHORTLIST:]]


def _takes_credit(later: float, earlier: float) -> bool:
    """A guess stays with the first drafter that thought it likely, or else goes to the surest."""
    return earlier < min(0.5, later)


def _chance(guess: Node) -> float:
    return guess.chance or 0.0
