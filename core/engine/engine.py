"""How threads and batches share a pair's models.

The engine has no thread of its own. A caller who wants a token takes the lock, and runs a step for the whole batch.
So an idle pair does nothing, and a request whose caller is slow is carried along by the others.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from core.backends.base import LanguageModel
from core.backends.blocks import CacheFullError
from core.engine.batch import Batch
from core.engine.request import Request
from core.errors import UserError
from core.models.pair import Pair

# A timed batch keeps the lock this long while there is other traffic. Each of that traffic's passes costs a plain lane
# a change of width, which it would never pay alone.
BURST_SECONDS = 0.4
FORKED = "This process was forked while another thread was using the pair. Load a pair in it, or start it by spawning."


class Engine:
    def __init__(self) -> None:
        self.shared = Batch()  # of all who call `generate` or `stream`
        self._holders: list[Batch] = []  # those with KV blocks, the oldest first
        self._queue: deque[object] = deque()  # of threads; the first holds the lock
        self._moved, self._is_orphaned = threading.Condition(), False

    def step(self, batch: Batch, unless: Callable[[], bool] = lambda: False) -> None:
        """`unless` says if another thread's step has done what this one was wanted for."""
        with self.lock(unless) as is_mine:
            if not is_mine or unless():
                return
            until = batch.clock + (BURST_SECONDS if batch is not self.shared and len(self.shared) else 0)
            self.admit(batch)
            batch.step()
            while batch.running and batch.clock < until:
                batch.step()

    def cancel(self, *requests: Request) -> None:
        """It never waits, and frees nothing in mid-step, so the garbage collector may call it from anywhere."""
        for request in requests:
            request.is_cancelled = True
        with self.lock(unless=lambda: True):
            pass

    @contextmanager
    def lock(self, unless: Callable[[], bool] = lambda: False) -> Iterator[bool]:
        """Wait to have the models and their caches alone, first come, first served. False if `unless` came first."""
        if self._is_orphaned and not unless():
            raise UserError(FORKED)
        me = object()
        try:
            with self._moved:
                self._queue.append(me)
                self._moved.wait_for(lambda: self._queue[0] is me or unless())
                is_mine = self._queue[0] is me
            if is_mine:
                self._close_ended()
            yield is_mine
            if is_mine:
                self._close_ended()
        finally:
            with self._moved:
                self._queue.remove(me)
                self._moved.notify_all()

    def admit(self, batch: Batch) -> None:
        """With the lock held: open waiting requests, the oldest first, while there is room."""
        is_held_up = False
        for request in sorted(batch.waiting, key=lambda request: request.arrival):
            # A request may overtake one that has no room only if it can be preempted for that one later.
            if len(batch.running) < batch.max_requests and (request.is_preemptible or not is_held_up):
                with request.keeping_errors():
                    is_held_up |= not (request.is_over or self._open(request, batch))
        batch.close_ended()

    def _open(self, request: Request, batch: Batch) -> bool:
        """False if it has to wait for another of its batch to end."""
        while True:
            try:
                request.open()
                break
            except CacheFullError:
                if any(each.arrival < request.arrival or not each.is_preemptible for each in batch.running):
                    return False
                # Another batch's caller may never come back, so that batch is run on for them.
                if holder := next((each for each in self._holders if each.running and each is not batch), None):
                    holder.step()
                elif not batch.preempt_newest():
                    raise
        batch.waiting.remove(request)
        batch.running.append(request)
        self._holders += [batch] * (batch not in self._holders)
        return True

    def after_fork(self) -> None:
        """The child has none of the other threads. If one held the lock, the caches were left in mid-step."""
        self._moved, self._is_orphaned = threading.Condition(), bool(self._queue)

    def _close_ended(self) -> None:
        for batch in (self.shared, *self._holders):
            batch.close_ended()
        self._holders = [batch for batch in self._holders if batch.running]


_engines: WeakKeyDictionary[LanguageModel, Engine] = WeakKeyDictionary()
if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=lambda: list(map(Engine.after_fork, _engines.values())))


def engine_of(pair: Pair) -> Engine:
    """Pairs that share a target share its engine."""
    return _engines.get(pair.target) or _engines.setdefault(pair.target, Engine())


def forget(pair: Pair, owner: str) -> None:
    """Free all that is kept of this owner's texts."""
    for each in (pair, *pair.variants.values()):
        with engine_of(each).lock():
            for model in filter(None, (each.target, each.draft)):
                model.forget(owner)
