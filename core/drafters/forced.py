"""Guessing by the grammar: where it allows one token only, that token is certain."""

import numpy as np

from core.decoding.answer import Answer
from core.drafters.drafter import Drafter, Suggestion
from core.errors import Notice, Setting
from core.models.pair import Pair

USUAL_SPELLING = 0.9  # the chance that forced text takes its usual token; the best on replays of scripts.extraction


class Forced(Drafter):
    name = "grammar"
    label = "the grammar"
    unserved = Notice("There is no grammar to guess by. Give a ", Setting("schema"), ".")

    @classmethod
    def serves(cls, pair: Pair, answer: Answer) -> bool:
        return answer.grammar is not None

    @staticmethod
    def narrate(text: str, match: int) -> str:
        return f"The grammar called for {text} next."

    def draft(self, guessed: list[int]) -> list[Suggestion]:
        assert self.answer.grammar
        allowed = self.answer.grammar.allowed(self.answer.token_ids + guessed)
        if np.count_nonzero(allowed) == 1:
            return [Suggestion(int(allowed.argmax()), 1.0)]
        token = self.answer.grammar.forced_start(guessed)
        return [] if token is None else [Suggestion(token, USUAL_SPELLING)]
