"""Between the event loop and the engine. Each request reads its streams on a thread, and the engine batches them."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from core import UserError
from core.engine.generate import Generation, Stream
from core.models.pair import Pair
from demo.api.bodies import Body
from demo.api.errors import ApiError, explain

STOPPING = "The server is shutting down. Ask again when it is back."


class Piece(NamedTuple):
    choice: int
    text: str
    calls: list[dict[str, Any]]  # what is new of the tool calls
    result: Generation | None = None  # on a choice's last piece


class Workers:
    """Its methods are called on the event loop, so they need no lock."""

    def __init__(self, pair: Pair, max_requests: int) -> None:
        self._pair, self._max_requests = pair, max_requests
        self._threads = ThreadPoolExecutor(max_requests, "api")
        self._open: set[Stream] = set()
        self._is_stopping = False
        self.requests = 0  # running and waiting; each choice is one

    @asynccontextmanager
    async def streams(self, body: Body) -> AsyncIterator[list[Stream]]:
        """They hold their places in the queue meanwhile, and are cancelled on the way out."""
        count = len(body.prompts) * body.n
        if count > self._max_requests:
            param = "n" if body.n > 1 else "prompt"
            raise ApiError(
                400, f"{param} asks for {count:,} answers, and {self._max_requests} fit. Ask for fewer.", param
            )
        if self.requests + count > self._max_requests:
            message = f"The queue is full: the server takes {self._max_requests} requests at once. Try again shortly."
            raise ApiError(429, message, code="rate_limit_exceeded", headers={"Retry-After": "1"})
        self.requests += count
        streams: list[Stream] = []
        try:
            streams = await asyncio.wrap_future(self._threads.submit(body.streams, self._pair))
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

    async def read(self, streams: list[Stream], wants_answer: bool) -> AsyncIterator[Piece]:
        """The thread runs ahead, so the models never wait for the network."""
        loop, ready = asyncio.get_running_loop(), asyncio.Queue[Piece | None]()

        def generate() -> None:
            for piece in _read(streams) if wants_answer else _without_answers(_read(streams)):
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
            if delta := pieces.next_delta():
                yield Piece(choice, *delta)
            elif unfinished.pop(choice).result:
                yield Piece(choice, "", [], pieces.result)
            else:  # cancelled; if that is because the client left, nobody reads this
                raise ApiError(503, STOPPING)


def _without_answers(pieces: Iterator[Piece]) -> Iterator[Piece]:
    for piece in pieces:
        if result := piece.result:
            usage = replace(result.usage, completion_tokens=0)
            yield piece._replace(result=replace(result, text="", token_ids=[], finish_reason="length", usage=usage))
