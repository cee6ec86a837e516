"""Between the event loop and the engine. Each request reads its streams on a thread, and the engine batches them."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import NamedTuple

from core import UserError, stream
from core.engine.generate import Generation, Stream
from core.models.pair import Pair
from demo.api.bodies import Body
from demo.api.errors import ApiError, explain

STOPPING = "The server is shutting down. Ask again when it is back."


class Piece(NamedTuple):
    choice: int
    text: str
    result: Generation | None = None  # on a choice's last piece


class Workers:
    """Its methods are called on the event loop, so they need no lock."""

    def __init__(self, pair: Pair, max_requests: int) -> None:
        self._pair, self._max_requests = pair, max_requests
        self._threads = ThreadPoolExecutor(max_requests, "api")
        self._open: set[Stream] = set()
        self._is_stopping = False
        self.requests = 0  # running and waiting; each prompt of a list is one

    @asynccontextmanager
    async def streams(self, body: Body) -> AsyncIterator[list[Stream]]:
        """They hold their places in the queue meanwhile, and are cancelled on the way out."""
        count = len(body.prompts)
        if count > self._max_requests:
            raise ApiError(400, f"prompt lists {count:,} prompts, and {self._max_requests} fit. Send fewer.", "prompt")
        if self.requests + count > self._max_requests:
            message = f"The queue is full: the server takes {self._max_requests} requests at once. Try again shortly."
            raise ApiError(429, message, code="rate_limit_exceeded", headers={"Retry-After": "1"})
        self.requests += count
        streams: list[Stream] = []
        try:
            # This only tokenizes. Nothing more is computed until they are read.
            opening = self._threads.submit(list, (stream(self._pair, each, **body.options) for each in body.prompts))
            streams = await asyncio.wrap_future(opening)
            if self._is_stopping:
                raise ApiError(503, STOPPING)
            self._open.update(streams)
            yield streams
        except UserError as error:
            raise explain(error, type(body).model_fields["prompts"].alias) from None
        finally:
            self.requests -= count
            self._open.difference_update(streams)
            cancel(streams)

    async def read(self, streams: list[Stream]) -> AsyncIterator[Piece]:
        """The thread runs ahead, so the models never wait for the network."""
        loop, ready = asyncio.get_running_loop(), asyncio.Queue[Piece | None]()

        def generate() -> None:
            for piece in _read(streams):
                loop.call_soon_threadsafe(ready.put_nowait, piece)

        generating = asyncio.wrap_future(self._threads.submit(generate))
        generating.add_done_callback(lambda _: ready.put_nowait(None))
        try:
            while piece := await ready.get():
                yield piece
            await generating
        finally:
            generating.cancel()  # or asyncio would log an error that nobody is left to hear of

    def stop(self) -> None:
        self._is_stopping = True
        cancel(list(self._open))


def cancel(streams: list[Stream]) -> None:
    for pieces in streams:
        pieces.close()


def _read(streams: list[Stream]) -> Iterator[Piece]:
    """A piece of each in turn. While one is waited for, the batch carries the others along."""
    unfinished = dict(enumerate(streams))
    while unfinished:
        for choice, pieces in list(unfinished.items()):
            if text := next(pieces, ""):
                yield Piece(choice, text)
            elif unfinished.pop(choice).result:
                yield Piece(choice, "", pieces.result)
            else:  # cancelled; if that is because the client left, nobody reads this
                raise ApiError(503, STOPPING)
