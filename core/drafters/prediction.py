"""Guessing from a prediction: a text that the caller expects the answer to be, roughly.

It keeps its place in that text. A match counts for more the longer it is, and the nearer to that place. So it goes
straight on while the answer agrees, picks up close by after an insertion or a deletion, and follows a move once
the match there is long enough.
"""

from bisect import bisect_left
from collections import defaultdict

from core.decoding.answer import Answer
from core.drafters.drafter import Drafter, Suggestion
from core.drafters.fitted import FITTED
from core.drafters.lookup import SUGGESTIONS, match_length
from core.models.pair import Pair

LONGEST_MATCH = 96  # longer than most repeats, so that the place it has followed outweighs them
NEIGHBOURS = 16  # occurrences of a token on each side of the place; bounds the cost in a long, repetitive text
PHRASE = 4  # tokens; a match this long is looked for anywhere in the prediction
FAR = 100  # tokens; such a match counts no less for being further away, so that one of 6 is believed


class Prediction(Drafter):
    name = "prediction"
    label = "the prediction"
    unserved = "There is no prediction to follow. Give one."

    def __init__(self, pair: Pair, answer: Answer) -> None:
        super().__init__(pair, answer)
        self.token_ids = pair.tokenizer.encode_part(answer.settings.prediction)
        self._places: dict[tuple[int, ...], list[int]] = defaultdict(list)  # where each token and each phrase ends
        for place, token in enumerate(self.token_ids):
            self._places[token,].append(place)
            if place >= PHRASE - 1:
                self._places[tuple(self.token_ids[place + 1 - PHRASE : place + 1])].append(place)
        self._output: list[int] = []  # the answer, as far as it has been followed
        self._place = 0  # of the token that should come next
        self._lost = 0  # tokens since the answer last agreed
        self._used, self._matched = set[int](), set[int]()  # places in the prediction, and in the answer

    @classmethod
    def serves(cls, pair: Pair, answer: Answer) -> bool:
        return bool(answer.settings.prediction)

    @staticmethod
    def narrate(text: str, match: int) -> str:
        return f"The prediction had {text} next."

    @property
    def used(self) -> int:
        """How many of its tokens the answer has so far, in runs too long or too near to be chance."""
        self._follow()
        return min(len(self._used), len(self._matched))  # either text may repeat what the other has once

    def draft(self, guessed: list[int]) -> list[Suggestion]:
        self._follow()
        odds = {place: each for place, (each, _) in self._matches(guessed).items()}
        if self._lost and not guessed:  # what came instead was put in, or stands for as many tokens
            for place in (self._place, self._place + self._lost):
                odds.setdefault(place, FITTED.resuming / self._lost)
        votes: dict[int, float] = defaultdict(float)
        for place, each in odds.items():
            if place < len(self.token_ids):
                votes[self.token_ids[place]] += each
        likeliest = sorted(votes, key=votes.__getitem__, reverse=True)[:SUGGESTIONS]
        return [Suggestion(token, votes[token] / (1 + sum(odds.values()))) for token in likeliest]

    def _follow(self) -> None:
        """Move the place along with the answer, wherever a match is more likely right than not."""
        for token in self.answer.token_ids[self.answer.prompt_length + len(self._output) :]:
            matches = self._matches([token])
            self._output.append(token)
            self._lost += 1
            if matches and matches[best := max(matches, key=matches.__getitem__)][0] > 1:
                self._place, self._lost = best, 0
                for places, end in ((self._used, best), (self._matched, len(self._output))):
                    places.update(range(end - matches[best][1], end))

    def _matches(self, guessed: list[int]) -> dict[int, tuple[float, int]]:
        """For each place just after the text's last token: the odds that it goes on there, and the match's length."""
        text = self._output[-LONGEST_MATCH:] + guessed
        expected, matches = self._place + len(guessed), {}
        for ending in {tuple(text[-1:]), tuple(text[-PHRASE:])}:
            places = self._places.get(ending, [])
            nearest = bisect_left(places, expected)
            for place in places[max(0, nearest - NEIGHBOURS) : nearest + NEIGHBOURS]:
                length = match_length(self.token_ids, place, text, LONGEST_MATCH)
                distance = 1 + abs(place + 1 - expected) + self._lost
                doubt = (min(distance, FAR) if length >= PHRASE else distance) ** FITTED.prediction_distance
                matches[place + 1] = FITTED.prediction_weight * length**FITTED.prediction_growth / doubt, length
        return matches
