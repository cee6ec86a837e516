"""A fixed `--k`: every round guesses a chain of K tokens, as in the paper."""

from core.decoding.answer import Answer
from core.decoding.tree import Node
from core.decoding.work import Work
from core.drafters.draft_model import DraftModel
from core.drafters.drafter import Drafter
from core.drafters.fitted import FITTED


class FixedChain:
    width = 0  # whatever the chain takes

    def __init__(self, answer: Answer, model: DraftModel | None, others: list[Drafter], k: int) -> None:
        self.answer, self.model, self.others, self.k = answer, model, others, k

    def propose(self, limit: int) -> Work[list[Node]]:
        chain = [Node(self.answer.token_ids[-1])]
        if self.model and limit:
            yield from self.model.catch_up()
        while len(chain) <= min(self.k, limit) and chain[-1].token not in self.answer.stop_tokens:
            free = self._free_guess(chain[-1])
            # A free guess is taken where it is as likely to be right as the draft model's.
            if free and (not self.model or (free.chance or 0) >= FITTED.first_choice):
                chain.append(free)
            elif self.model and self.model.has_room_for(chain[-1]):
                rows = yield from self.model.forward([node for node in chain if not self.model.has_cached(node)])
                chain.append(self.model.draw(chain[-1], rows[-1]))
            else:
                break
        return chain

    def accept(self, last: Node) -> None:
        for drafter in filter(None, [self.model, *self.others]):
            drafter.accept(last)

    def _free_guess(self, parent: Node) -> Node | None:
        guessed = [guess.token for guess in parent.path]
        guesses = [
            Node(token, parent, drafter.name, chance, match=match)
            for drafter in self.others
            for token, chance, match in drafter.allowed_draft(guessed)
        ]
        return max(guesses, key=lambda guess: guess.chance or 0, default=None)
