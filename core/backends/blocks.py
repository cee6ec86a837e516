"""A model's KV blocks, and its prefix cache, as in vLLM (Kwon et al., arXiv 2309.06180).

A whole block is cached under a hash of its owner and of all tokens up to its end. A later text that begins alike
takes the same blocks into its table, so nothing is copied or computed again. Nobody writes to a cached block.

    "Be brief. … Name a river."     [7] [2] [5]
    "Be brief. … Name a city."      [7] [2] [9]
"""

import hashlib
import heapq
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import takewhile

BLOCK = 32  # tokens, fixed by OpenVINO's CPU plugin
FULL = "The KV cache is full. Finish or close the races that are still open."

Key = tuple[str, bytes]  # the owner, and the hash


class CacheFullError(RuntimeError):
    pass


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


def prefix_keys(owner: str | None, tokens: list[int]) -> list[Key]:
    """One for each whole block. Nothing is cached without an owner."""
    if owner is None:
        return []
    keys, prefix = [], hashlib.sha256()
    for end in range(BLOCK, len(tokens) + 1, BLOCK):
        prefix.update(repr(tokens[end - BLOCK : end]).encode())
        keys.append((owner, prefix.digest()))
    return keys


@dataclass
class BlockTable:
    reserved: int = 0  # blocks
    blocks: list[int] = field(default_factory=list)
    keys: list[Key] = field(default_factory=list)  # of the first blocks


class BlockPool:
    """A sequence reserves blocks before a pass takes them, so that no pass runs out on the way."""

    def __init__(self, tokens: int, idle_tokens: int, first: int = 0) -> None:
        """Up to `idle_tokens` that no sequence is using stay cached. Blocks are numbered from `first`."""
        self.size, self._most_idle = blocks_for(tokens), blocks_for(idle_tokens)
        self.end = first + self.size
        self.tables: dict[Hashable, BlockTable] = {}  # by sequence
        self.cached: dict[Key, int] = {}
        self.free = list(range(first, self.end))  # a heap: the lowest are memory that is already touched
        self.idle: dict[int, None] = {}  # cached and unused, the least recently used first
        self._keys: dict[int, Key] = {}
        self._users: Counter[int] = Counter()

    def has_room(self, slots: int) -> bool:
        return sum(table.reserved for table in self.tables.values()) + blocks_for(slots) <= self.size

    def reserve(self, sequence: Hashable, slots: int) -> None:
        table = self.tables.get(sequence) or BlockTable()
        if (more := slots - table.reserved * BLOCK) > 0:
            if not self.has_room(more):
                raise CacheFullError(FULL)
            table.reserved = blocks_for(slots)
        self.tables[sequence] = table

    def blocks(self, sequence: Hashable, slots: int) -> list[int]:
        """Those that hold a sequence's first slots."""
        table = self.tables[sequence].blocks
        while len(table) < blocks_for(slots):
            table.append(self._allocate())
            self._users[table[-1]] += 1
        return table[: blocks_for(slots)]

    def match(self, keys: list[Key]) -> list[Key]:
        return list(takewhile(self.cached.__contains__, keys))

    def reuse(self, sequence: Hashable, keys: list[Key]) -> int:
        """Begin an empty sequence with as many of these blocks as are cached. Returns their tokens."""
        table = self.tables[sequence]
        table.keys = self.match(keys)
        table.blocks = [self.cached[key] for key in table.keys]
        for block in table.blocks:
            self._users[block] += 1
            self.idle.pop(block, None)
        return len(table.blocks) * BLOCK

    def cache(self, sequence: Hashable, keys: list[Key]) -> None:
        """Offer a sequence's first blocks to later ones."""
        if not keys:
            return
        table = self.tables[sequence]
        for key, block in list(zip(keys, self.blocks(sequence, len(keys) * BLOCK), strict=True))[len(table.keys) :]:
            table.keys.append(key)
            if key not in self.cached:
                self.cached[key], self._keys[block] = block, key

    def release(self, sequence: Hashable) -> None:
        table = self.tables.pop(sequence, BlockTable())
        for block in reversed(table.blocks):  # so that a text's start outlasts its end
            self._users[block] -= 1
            if not self._users[block] and block in self._keys:
                self.idle[block] = None
            elif not self._users[block]:
                heapq.heappush(self.free, block)
        while len(self.idle) > self._most_idle:
            self._evict(next(iter(self.idle)))

    def forget(self, owner: str) -> None:
        for block in [block for (whose, _), block in self.cached.items() if whose == owner]:
            self._evict(block)

    def _allocate(self) -> int:
        if not self.free and self.idle:
            self._evict(next(iter(self.idle)))
        if not self.free:  # only for slots that nobody reserved
            raise CacheFullError(FULL)
        return heapq.heappop(self.free)

    def _evict(self, block: int) -> None:
        del self.cached[self._keys.pop(block)]
        if block in self.idle:
            del self.idle[block]
            heapq.heappush(self.free, block)
