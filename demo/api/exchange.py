"""One request, between the event loop and the engine. It reads its streams on a thread, and the engine batches them."""

import asyncio
import time
from collections.abc import AsyncIterator
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from core.engine.generate import Generation, Stream
from demo.api.errors import ApiError


class Piece(NamedTuple):
    choice: int
    text: str
    calls: list[dict[str, Any]]  # what is new of the tool calls
    result: Generation | None = None  # on a choice's last piece


@dataclass(eq=False)
class Exchange:
    """A route finds it in `scope["exchange"]`."""

    began: float = field(default_factory=time.perf_counter)
    first_token: float | None = None
    status: int = 0
    choices: int = 0  # the places that it holds in the queue
    streams: list[Stream] = field(default_factory=list)
    is_cancelled: bool = False

    def cancel(self) -> None:
        self.is_cancelled = True
        for stream in self.streams:
            stream.close()

    async def read(self, threads: Executor, wants_answer: bool) -> AsyncIterator[Piece]:
        """The thread runs ahead, so the models never wait for the network."""
        loop, ready = asyncio.get_running_loop(), asyncio.Queue[Piece | None]()

        def generate() -> None:
            """A piece of each in turn. While one is waited for, the batch carries the others along."""
            unfinished = list(enumerate(self.streams))
            while unfinished and not self.is_cancelled:
                choice, stream = unfinished.pop(0)
                if delta := stream.next_delta():
                    unfinished.append((choice, stream))
                if delta or stream.result:
                    loop.call_soon_threadsafe(ready.put_nowait, Piece(choice, *delta or ("", []), stream.result))

        generating = loop.run_in_executor(threads, generate)
        generating.add_done_callback(lambda _: ready.put_nowait(None))
        try:
            while piece := await ready.get():
                self.first_token = self.first_token or time.perf_counter()
                if wants_answer:
                    yield piece
                elif result := piece.result:
                    usage = replace(result.usage, completion_tokens=0)
                    yield piece._replace(result=replace(result, text="", finish_reason="length", usage=usage))
            await generating
        finally:
            generating.cancel()  # or asyncio would log an error that nobody is left to hear of
        if not all(stream.result for stream in self.streams):  # if the client left, nobody reads this
            raise ApiError(503, "The server is shutting down. Ask again when it is back.")
