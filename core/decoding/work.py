"""How a decoder talks to whoever runs it.

A decoder is a generator that never calls a model. It yields a `Feed` and is sent the logits, and it
yields a `StepOutput` at the end of each step. So it holds no clock and knows nothing of other requests,
and the same code runs alone in a race or with many others in a batch.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, Self, TypeVar, cast

from core.backends.base import Feed, Logits, Sequence, chunks
from core.decoding.tree import Node, children


@dataclass(frozen=True)
class StepOutput:
    """What one step did."""

    kind: Literal["prefill", "draft_prefill", "round"]
    tokens: list[int] = field(default_factory=list)
    logits: list[Logits] | None = None  # the target's, a row for each token
    guesses: list[Node] = field(default_factory=list)  # the kept ones, then those rejected after them, then the rest
    kept: int = 0

    @classmethod
    def of_round(cls, tokens: list[int], logits: dict[Node, Logits], last: Node) -> Self:
        """A round that verified the nodes of `logits`, and kept those down to `last`."""
        root, *guesses = logits
        kept = last.path
        if len(tokens) == len(kept):  # the answer ended on a guess, and nothing after a stop counts
            guesses = [guess for guess in guesses if last not in guess.path[:-1]]
        ordered = list(dict.fromkeys([*kept, *children(guesses, last), *guesses]))
        return cls("round", tokens, [logits[node] for node in [root, *kept][: len(tokens)]], ordered, len(kept))


Result = TypeVar("Result")
Work = Generator[Feed | StepOutput, Any, Result]


class Policy(Protocol):
    """Decides what is guessed in each round. The policies are in `core/drafters`."""

    width: int  # of the pass that is to verify the last proposal

    def propose(self, limit: int) -> Work[list[Node]]:
        """A tree of guesses at what follows the answer, at most `limit` deep."""

    def accept(self, last: Node) -> None:
        """Learn that the guesses down to `last` were kept. They are in the answer by now."""


def forward(sequence: Sequence, tokens: list[int]) -> Work[Logits]:
    """The logits after the last of these tokens."""
    return cast(Logits, (yield Feed(sequence, tokens))[0])


def verify(sequence: Sequence, tree: list[Node], width: int) -> Work[dict[Node, Logits]]:
    """One pass over a tree, whose nodes take the sequence's next slots. Each sees only its own ancestors."""
    slots: dict[Node | None, int] = {node: slot for slot, node in enumerate([None, *tree], sequence.length - 1)}
    parents = [slots[node.parent] for node in tree]
    rows = yield Feed(sequence, [node.token for node in tree], len(tree), parents=parents, width=width)
    return dict(zip(tree, rows, strict=True))


def prefill(
    sequence: Sequence,
    tokens: list[int],
    kind: Literal["prefill", "draft_prefill"],
    score: Callable[[int, Logits], None] | None = None,
) -> Work[Logits]:
    """Feed a prompt in chunks, each but the last a step of its own, and return the logits after it.

    `score` is given each chunk's first position, and the logits after each of its tokens.
    """
    for number, chunk in enumerate(chunks(tokens, sequence.model.prefill_chunk)):
        if number:
            yield StepOutput(kind)
        rows = yield Feed(sequence, chunk, len(chunk) if score else 1, is_prompt=True)
        if score:
            score(sequence.length - len(chunk), rows)
    return cast(Logits, rows[-1])
