"""What a drafter is: it begins, drafts, and learns what was accepted."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from core.decoding.answer import Answer
from core.decoding.tree import Node
from core.models.pair import Pair


class Suggestion(NamedTuple):
    token: int
    chance: float  # a rough one will do, since the policy corrects it by how the drafter fares; 1 is a promise
    match: int = 0  # how many tokens before it the drafter has seen together, if it works that way


class Drafter(ABC):
    """Guesses for one answer. It owns what it needs, and describes itself."""

    name: ClassVar[str]  # for --drafter and the record
    label: ClassVar[str]  # in a sentence
    unserved: ClassVar[str] = ""  # the cause and the fix, where `serves` says no

    def __init__(self, pair: Pair, answer: Answer) -> None:
        self.pair, self.answer = pair, answer

    @classmethod
    def serves(cls, pair: Pair, answer: Answer) -> bool:
        return True

    @staticmethod
    @abstractmethod
    def narrate(text: str, match: int) -> str:
        """A sentence on how it came to a guess. `text` is the guess, in quotation marks."""

    def begin(self) -> None:  # noqa: B027  (this and the rest are optional)
        """Before the prefill."""

    def draft(self, guessed: list[int]) -> list[Suggestion]:
        """What may follow the answer and then these guesses, likeliest first. It must cost next to nothing.

        A drafter that needs a model's pass subclasses `DraftModel` instead, so that its cost is weighed.
        """
        return []

    def allowed_draft(self, guessed: list[int]) -> list[Suggestion]:
        """The same, less what the grammar forbids."""
        grammar, text = self.answer.grammar, self.answer.token_ids
        return [each for each in self.draft(guessed) if not grammar or grammar.allowed(text + guessed)[each.token]]

    def accept(self, last: Node) -> None:  # noqa: B027
        """After a round that kept the guesses down to `last`. They are in the answer by now."""

    def close(self) -> None:  # noqa: B027
        """When the answer has ended, or was dropped."""
