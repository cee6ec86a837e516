"""A process for work on files, such as opening a record.

A large record takes seconds to check and lay out. In a thread, that would hold Python's lock against every
other request, and could not be stopped. In a process it can be timed, and dropped when its visitor leaves.
"""

import asyncio
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from core import UserError
from core.process import Child, ChildDiedError
from demo.server.jobs import BusyError, Visit

Made = TypeVar("Made")

MOST_PENDING = 4


class FileWorker:
    """Does one piece of work at a time. With `low_priority`, it gets only the CPU time that races leave."""

    def __init__(self, seconds: float, low_priority: bool) -> None:
        self._seconds, self._low_priority = seconds, low_priority
        self._child: Child | None = None  # started when first needed
        self._lock = asyncio.Lock()
        self._pending: dict[asyncio.Task[Any], Visit] = {}

    async def run(self, visit: Visit, work: Callable[[], Made]) -> Made:
        """`work` is pickled: give a module's function, or a `partial` of one."""
        if len(self._pending) >= MOST_PENDING:
            raise BusyError("The server is busy with other files. Try again in a minute.")
        task = asyncio.create_task(self._run_alone(work))
        self._pending[task] = visit
        task.add_done_callback(self._pending.pop)
        try:
            made: Made | UserError = await task
        except (TimeoutError, ChildDiedError):
            limits = f"more than the {self._seconds:g} s or the memory that this server has for one"
            raise UserError(f"That file took {limits}. Try a smaller one, or again when no race is running.") from None
        except asyncio.CancelledError:
            raise UserError("The connection was lost before the file was ready. Try again.") from None
        if isinstance(made, UserError):
            raise made
        return made

    def cancel(self, visit: Visit | None = None) -> None:
        """This visit's work, or everyone's."""
        for task, whose in list(self._pending.items()):
            if visit in (None, whose):
                task.get_loop().call_soon_threadsafe(task.cancel)

    def close(self) -> None:
        self.cancel()
        if self._child:
            self._child.kill()

    async def _run_alone(self, work: Callable[[], Any]) -> Any:
        async with self._lock:
            child = self._child = self._child or Child(_serve, self._low_priority)
            child.send(work)
            try:
                return await asyncio.wait_for(asyncio.to_thread(child.receive), self._seconds)
            except BaseException:
                child.kill()
                self._child = None
                raise


def _serve(pipe: Connection) -> None:
    while True:
        try:
            pipe.send(pipe.recv()())
        except UserError as error:
            pipe.send(error)
