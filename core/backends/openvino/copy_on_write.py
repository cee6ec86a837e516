"""Trees on paged attention, with the logits that plain decoding would give, bit for bit.

Attention finds a token's past through a table of blocks, where position p is row p % 32 of block p // 32.
Siblings want the same position, so the sequence's last block is copied on write: each branch of a pass borrows
private blocks that stand in for it.

    trunk    [ block 0 ] [ The cat sat on ]
    branch   [ block 0 ] [ The cat ran off ] [      ]    ← private; "The cat" is copied into it

An ancestor that is computed in the same pass can't be copied yet. Its row is *repeated* instead, for
attention alone, which writes its key and value into the copy. (OpenVINO's own tree mask needs none of
this, but rounds differently.)
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from core.backends.base import MAX_K, MAX_WIDTH, Sequence
from core.backends.blocks import BLOCK

BRANCHES = MAX_K
BRANCH_BLOCKS = MAX_WIDTH // BLOCK + 1  # enough for the longest branch, wherever it starts

Pool = NDArray[Any]  # layers, blocks, heads, rows, size: one copy moves a token in every layer


class Span(NamedTuple):
    """What paged attention calls a sequence: new tokens, after `past` cached ones, in these blocks."""

    tokens: list[int]
    past: int
    blocks: list[int]


class SequenceSlot(NamedTuple):
    sequence: Sequence
    slot: int


@dataclass
class BranchBlocks:
    blocks: list[int]
    # What its first block already holds of a trunk, so that a round copies only what is new.
    sequence: Sequence | None = None
    start: int = 0
    end: int = 0

    def place(self, position: int) -> tuple[int, int]:
        block, row = divmod(position - self.start, BLOCK)
        return self.blocks[block], row


@dataclass
class Layout:
    """One pass, while its rows are added."""

    spans: list[Span] = field(default_factory=list)
    repeats: list[tuple[int, Span]] = field(default_factory=list)  # each with the index of the row that it repeats
    rows: dict[SequenceSlot, int] = field(default_factory=dict)
    tips: dict[SequenceSlot, BranchBlocks] = field(default_factory=dict)  # the last row so far in each branch
    places: dict[SequenceSlot, tuple[int, int]] = field(default_factory=dict)  # where the rows off a trunk are written


class CopyOnWrite:
    def __init__(self, pools: list[Pool], first_block: int, can_repeat: bool) -> None:
        self._pools, self._can_repeat = pools, can_repeat
        starts = range(first_block, first_block + BRANCHES * BRANCH_BLOCKS, BRANCH_BLOCKS)
        self._branches = [BranchBlocks(list(range(start, start + BRANCH_BLOCKS))) for start in starts]
        self._saved: dict[Sequence, dict[int, list[NDArray[Any]]]] = defaultdict(dict)  # keys and values off the trunk

    def add(self, layout: Layout, row: SequenceSlot, token: int, blocks: list[int]) -> bool:
        """Give a row its span, unless it has to wait for the next pass. `blocks` are its sequence's own."""
        on_trunk, branch = row.sequence.branch(row.slot)
        position = on_trunk + len(branch) - 1
        if position >= row.sequence.capacity:
            raise ValueError("More tokens than the sequence reserved.")
        if branch:
            parent = SequenceSlot(row.sequence, row.sequence.parents[row.slot])
            private = layout.tips.pop(parent, None) or self._fill(layout, row.sequence, on_trunk, branch[:-1], blocks)
            if not private:
                return False
            layout.tips[row], layout.places[row] = private, private.place(position)
            blocks = blocks[: on_trunk // BLOCK] + private.blocks
        else:
            self.overwritten(row.sequence, position)
        layout.rows[row] = len(layout.spans)
        layout.spans.append(Span([token], position, blocks[: position // BLOCK + 1]))
        return True

    def save(self, layout: Layout) -> None:
        """After a pass, take its branches out of the private blocks, which the next pass will reuse."""
        for (sequence, slot), (block, row) in layout.places.items():
            self._saved[sequence][slot] = [pool[:, block, :, row].copy() for pool in self._pools]

    def commit_branch(self, sequence: Sequence, slots: list[int], start: int, blocks: list[int]) -> None:
        self.overwritten(sequence, start)
        for position, slot in enumerate(slots, start):
            self._restore(sequence, slot, blocks[position // BLOCK], position % BLOCK)

    def overwritten(self, sequence: Sequence, position: int) -> None:
        """The trunk changes from this position on, so copies of it are stale from there."""
        for private in self._branches:
            if private.sequence is sequence:
                private.end = min(private.end, position)

    def release(self, sequence: Sequence) -> None:
        self._saved.pop(sequence, None)

    def _fill(
        self, layout: Layout, sequence: Sequence, on_trunk: int, ancestors: list[int], blocks: list[int]
    ) -> BranchBlocks | None:
        """Free blocks, holding all that comes before a new row in them."""
        start = on_trunk - on_trunk % BLOCK
        slots = [*range(start, on_trunk), *ancestors]
        pending = [slot for slot in slots if SequenceSlot(sequence, slot) in layout.rows]
        if len(layout.tips) == BRANCHES or (pending and not self._can_repeat):
            return None
        private = self._branches[len(layout.tips)]
        written = min([on_trunk, *pending])  # the trunk before this is in the cache already
        held = max(start, private.end) if private.sequence is sequence and private.start == start else start
        if held < written:
            new = slice(held - start, written - start)
            for pool in self._pools:
                pool[:, private.blocks[0], :, new] = pool[:, blocks[start // BLOCK], :, new]
        private.sequence, private.start, private.end = sequence, start, written
        for position, slot in enumerate(slots[written - start :], written):
            block, row = private.place(position)
            if slot in pending:
                layout.repeats.append((layout.rows[SequenceSlot(sequence, slot)], Span([0], row, [block])))
            else:
                self._restore(sequence, slot, block, row)
        return private

    def _restore(self, sequence: Sequence, slot: int, block: int, row: int) -> None:
        for pool, saved in zip(self._pools, self._saved[sequence][slot], strict=True):
            pool[:, block, :, row] = saved
