"""All that a decoder knows of a model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from core.backends.blocks import BLOCK, BlockPool, Key, blocks_for

Logits = NDArray[np.float32]

POOL_CONTEXTS = 3  # full contexts in a model's KV pool: two for a race, and one for the prefix cache
MAX_K = 16  # the longest fixed chain. Every model is timed and checked up to there
MAX_WIDTH = 64  # rows in a round; a row costs no less in a wider one
PREFILL_CHUNK = 128  # a pass of this many tokens is as fast for each as a longer one, and Stop can come between


@dataclass(eq=False)
class Sequence:
    """One text's share of a model's KV cache.

    Each token that is fed takes the next slot, and usually follows the token in the slot before. In a
    tree it may follow an earlier one. The slots before the first such fork are the *trunk*:

        slot     0    1    2    3    4    5
        token    The  cat  sat  on   ran  off      parents = {4: 1, 5: 4}
                 └───── trunk ────┘  └ branch ┘
    """

    model: "LanguageModel"
    capacity: int  # the longest text that fits, along any one branch
    exact: bool = True  # logits must not depend on how tokens are grouped into passes
    length: int = 0  # slots in use
    parents: dict[int, int] = field(default_factory=dict)  # for each slot off the trunk

    def reserve(self, slots: int) -> None:
        """Make sure of KV blocks for this many slots, or raise CacheFullError."""
        self.model.pool.reserve(self, slots)

    def extend(self, feed: "Feed") -> range:
        """Give a feed's tokens their slots."""
        slots = range(self.length, self.length + len(feed.tokens))
        for slot, parent in zip(slots, feed.parents or [slot - 1 for slot in slots], strict=True):
            if self.parents or parent != slot - 1:
                self.parents[slot] = parent
        self.length = slots.stop
        return slots

    def branch(self, slot: int) -> tuple[int, list[int]]:
        """The text that ends in this slot: how many of its tokens are on the trunk, and the slots of the rest."""
        branch: list[int] = []
        while slot in self.parents:
            branch.insert(0, slot)
            slot = self.parents[slot]
        return slot + 1, branch

    def keep(self, slot: int) -> None:
        """Keep the text that ends in this slot, and forget every other token."""
        on_trunk, branch = self.branch(slot)
        if branch:
            self.model.commit_branch(self, branch, on_trunk)
        self.length, self.parents = on_trunk + len(branch), {}

    def reuse(self, keys: list[Key]) -> int:
        """Start with as many of these blocks as the prefix cache has. Returns their tokens."""
        self.length = self.model.pool.reuse(self, keys) if keys else 0
        return self.length

    def roll_back(self, length: int) -> None:
        """Forget the slots from `length` on. The next pass overwrites them."""
        self.length = min(self.length, length)
        self.parents = {slot: parent for slot, parent in self.parents.items() if slot < length}

    def close(self) -> None:
        self.model.release(self)


@dataclass(frozen=True)
class Feed:
    """New tokens for a sequence, with a request for the logits after the last few of them."""

    sequence: Sequence
    tokens: list[int]
    logits_to_keep: int = 1
    is_prompt: bool = False
    parents: list[int] | None = None  # the slot that each token follows; by default, the one before its own
    width: int = 0  # a hint: dummy rows may fill the pass up to this, since a change of width takes time


class LanguageModel(ABC):
    vocabulary: int
    max_context: int
    cache_bytes_per_token: int
    pool: BlockPool
    exact_width: int | None = None  # up to here, the check at load found logits independent of a pass's width
    can_branch = False  # otherwise it is only ever fed chains
    prefill_chunk = PREFILL_CHUNK
    prefill_unit = PREFILL_CHUNK  # a prefill that is resumed at a multiple of this rounds as a fresh one does

    @abstractmethod
    def forward(self, feeds: list[Feed]) -> list[Logits]:
        """Append each feed's tokens to its sequence, and return each feed's logits, one row a token."""

    def open(self, capacity: int, exact: bool = True, reserved: int | None = None) -> Sequence:
        """For a text of up to `capacity` tokens. It reserves so many slots, or else all that text and a tree need."""
        sequence = Sequence(self, capacity, exact)
        sequence.reserve(capacity + MAX_WIDTH if reserved is None else reserved)
        return sequence

    def commit_branch(self, sequence: Sequence, slots: list[int], position: int) -> None:
        """Put a branch's tokens on the trunk, from this position on."""
        raise NotImplementedError("This model was fed a tree, and takes only chains.")

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence)
        sequence.roll_back(0)

    def forget(self, owner: str) -> None:
        self.pool.forget(owner)


def pool_tokens(max_context: int) -> int:
    return POOL_CONTEXTS * blocks_for(max_context + MAX_WIDTH) * BLOCK


def usual_pool(max_context: int, first: int = 0) -> BlockPool:
    return BlockPool(pool_tokens(max_context), idle_tokens=max_context, first=first)


class UnsupportedError(Exception):
    """The runtime refused a fast path, and a slower one may still work."""


def chunks(tokens: list[int], size: int) -> list[list[int]]:
    """A prompt, cut up for its prefill. A last token joins the chunk before, since alone it would round differently."""
    starts = range(0, max(1, len(tokens) - 1), size)
    return [tokens[start : None if start == starts[-1] else start + size] for start in starts]
