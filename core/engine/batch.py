"""Continuous batching: requests join and leave between steps, and share each pass. This is the one decoding loop."""

import gc
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager

from core.backends.base import Logits
from core.backends.blocks import CacheFullError
from core.engine.request import Request, Timing

MAX_REQUESTS = 16  # a row costs little less in a wider pass


class Batch:
    """Its clock runs only while it works. A race's lane is a batch of one."""

    def __init__(self, max_requests: int = MAX_REQUESTS) -> None:
        self.max_requests, self.clock = max_requests, 0.0
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._steps = 0

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def step(self) -> None:
        """A round for every request that is decoding, and one chunk of one prefill."""
        seconds = {True: 0.0, False: 0.0}  # by whether a draft took them
        with collector_paused():
            began, cpu_began = time.perf_counter(), time.process_time()

            # 1. Choose who takes part. The more do, the costlier a row is, and the less each guesses.
            requests = [request for request in self.running if request.is_decoding] + self._next_prefill()
            for request in requests:
                request.share_passes_with(len(self.running) - 1)
                if not request.feed:
                    self._advance(request, None)

            # 2. Serve the drafts until every request is waiting for the target, and then that, in one pass.
            while sharing := _next_pass(requests):
                fed = time.perf_counter()
                served = _forward(sharing)
                seconds[sharing[0].is_drafting] += time.perf_counter() - fed
                for request, logits in served.items():
                    self._advance(request, logits)

            self.clock += time.perf_counter() - began
            timing = Timing(self.clock, seconds[False], seconds[True], time.process_time() - cpu_began)

        # 3. Hand out the new tokens, and free the blocks of those who are done.
        for request in requests:
            with request.keeping_errors():
                request.end_step(timing)
        self.close_ended()

    def preempt_newest(self) -> bool:
        """Free a request's KV blocks for the others. It waits, and is recomputed later. False if none may be."""
        preemptible = [request for request in self.running if request.is_preemptible]
        if newest := max(preemptible, key=lambda request: request.arrival, default=None):
            newest.release()
            self.running.remove(newest)
            self.waiting.append(newest)
        return newest is not None

    def close_ended(self) -> None:
        for requests in (self.waiting, self.running):
            for request in [request for request in list(requests) if request.is_over]:
                requests.remove(request)
                request.release()
                request.is_closed = True

    def _next_prefill(self) -> list[Request]:
        """The oldest prompt and the shortest alternate, so that a long one neither starves nor holds up the rest."""
        prefilling = [request for request in self.running if not request.is_decoding]
        begun = [request for request in prefilling if request.has_begun]
        ready = [each for each in prefilling if each.has_begun or not any(map(each.gains_by_waiting_for, begun))]
        self._steps += 1
        if self._steps % 2 == 0:
            ready.sort(key=lambda request: len(request.answer.token_ids) - request.cache.length)
        return ready[:1]

    def _advance(self, request: Request, logits: Logits | None) -> None:
        """Run its decoder until it needs a model again, and find KV blocks for that pass."""
        if request not in self.running:  # it was preempted in this step
            return
        with request.keeping_errors():
            request.advance(logits)
            while feed := request.feed:
                try:
                    return feed.sequence.reserve(feed.sequence.length + len(feed.tokens))
                except CacheFullError:
                    if not self.preempt_newest():
                        raise


def _next_pass(requests: list[Request]) -> list[Request]:
    passes: dict[object, list[Request]] = defaultdict(list)
    for request in sorted(requests, key=lambda request: not request.is_drafting):
        if request.feed and not request.error:
            # Rejection sampling's text depends on the draft's logits, which neighbours in a pass may round differently.
            is_apart = request.is_drafting and not request.answer.settings.same_text
            passes[request if is_apart else request.feed.sequence.model].append(request)
    return next(iter(passes.values()), [])


def _forward(requests: list[Request]) -> dict[Request, Logits]:
    """If a shared pass fails, each request tries alone, so that only the one at fault ends."""
    for request in requests:
        request.undo_feed()
    feeds = [request.feed for request in requests if request.feed]
    try:
        return dict(zip(requests, feeds[0].sequence.model.forward(feeds), strict=True))
    except Exception as error:
        if len(requests) == 1:
            requests[0].error = error
            return {}
    return {request: logits for each in requests for request, logits in _forward([each]).items()}


@contextmanager
def collector_paused() -> Iterator[None]:
    """Python's full collection walks all that torch imported, for 0.3 s, on whichever clock happens to be running."""
    if not gc.isenabled():  # perhaps by another thread, which will turn it on again
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
