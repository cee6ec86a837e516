"""Many answers at once, through the batch that a pair's callers share."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakSet

from core.conversation import PromptLike
from core.engine.batch import MAX_REQUESTS
from core.engine.generate import Stream, stream
from core.models.pair import Pair


class Callers(ThreadPoolExecutor):
    """A thread for each place in the batch. Leaving its `with` block cuts short the answers that are still running."""

    def __init__(self, pair: Pair) -> None:
        super().__init__(MAX_REQUESTS)
        self._pair, self._streams, self._joining, self.is_stopped = pair, WeakSet[Stream](), threading.Lock(), False

    def answer(self, prompt: PromptLike, **settings: Any) -> Stream:
        """A stream that has run out. It has no `result` if it was cut short."""
        pieces = stream(self._pair, prompt, **settings)
        with self._joining:
            self._streams.add(pieces)
        if not self.is_stopped:
            list(pieces)
        return pieces

    def stop(self) -> None:
        with self._joining:
            self.is_stopped = True
            for pieces in self._streams:
                pieces.close()

    def __exit__(self, *_: object) -> None:
        self.stop()
        self.shutdown(cancel_futures=True)
