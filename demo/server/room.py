"""What the watch page shows."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from demo.server.jobs import Job

POLL_SECONDS = 0.4  # the player buffers anyway, and batches cost less CPU


@dataclass(frozen=True, eq=False)
class Broadcast:
    job: Job
    first: int  # the place of its start event
    began: float | None  # None: each watcher sees it from its beginning
    replay: bool
    id: str = field(default_factory=secrets.token_hex)  # not the job's, which is its owner's secret

    def events_after(self, had: int) -> list[str]:
        events = self.job.events[self.first + had :]
        if not had:
            elapsed = 0 if self.began is None else time.monotonic() - self.began
            start = json.loads(events[0]) | {"broadcast": self.id, "elapsed": elapsed, "replay": self.replay}
            events[0] = json.dumps(start)
        return events


class Room:
    def __init__(self) -> None:
        self.on_air: Broadcast | None = None
        self._was_cleared = False

    def clear(self) -> None:
        self._was_cleared, self.on_air = True, None

    def put_on_air(self, job: Job, at_once: bool = True, replay: bool = False) -> None:
        first = next(place for place, event in enumerate(job.events) if json.loads(event)["type"] != "progress")
        self.on_air = Broadcast(job, first, time.monotonic() if at_once else None, replay)

    async def watch(self, broadcast: str = "", had: int = 0) -> AsyncIterator[list[str]]:
        """Each of the presenter's races in turn. Its start event says how long the room has been watching it.

        A watcher who lost the connection names the `broadcast` that they were shown, and how many events they `had`.
        """
        while True:
            news = []
            if on_air := self.on_air:
                if on_air.id != broadcast:
                    broadcast, had = on_air.id, 0
                news = on_air.events_after(had)
                had += len(news)
            elif broadcast:  # if it wasn't cleared, it was shown before a restart
                broadcast, news = "", [json.dumps({"type": "cleared" if self._was_cleared else "gone"})]
            yield news
            await asyncio.sleep(POLL_SECONDS)
