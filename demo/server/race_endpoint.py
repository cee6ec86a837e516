"""`/race`, the one endpoint for `gradio_client`, and Gradio's own queue, which nothing else uses."""

import asyncio
import json
import os
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

import gradio as gr
from gradio.events import api
from gradio_client.utils import is_file_obj, traverse

from core import UserError
from demo.server import job_queue
from demo.server.jobs import POLL_SECONDS, Job
from demo.server.service import RaceService
from demo.view.events import LANES

EVENTS = 64  # that may wait in Gradio's queue, and that may run beside the races
IDLE_SECONDS = 0.02


def add_race_endpoint(service: RaceService) -> None:
    async def race(
        prompt: str | list[dict[str, str]],
        settings: dict[str, Any] | None = None,
        baseline: str | None = None,
        challenger: str | None = None,
        request: gr.Request = None,  # type: ignore[assignment]  # Gradio fills it in
    ) -> AsyncIterator[dict[str, Any] | None]:
        """Race two ways of decoding on a prompt or a list of messages, and return the record."""
        visit = service.visit(request)
        try:
            asked = service.request(visit, prompt, settings or {}, baseline, challenger, streamed=False)
            traverse(asked.settings.schema, _refuse_file, is_file_obj)
            service.queue.submit(job := Job(visit, asked))
        except UserError as error:
            raise gr.Error(str(error), print_exception=False) from None
        try:
            while not job.done:
                job.unread_seconds = 0
                yield None  # Gradio notices that a client has left only at a yield
                await asyncio.sleep(POLL_SECONDS)
        finally:
            service.queue.stop(job)
        record = json.loads(job.record_json or "{}")
        if not record or any(record[lane]["finish_reason"] == "stopped" for lane in LANES):
            raise gr.Error(str(job.problem or "The race was stopped before its end."), print_exception=False)
        yield record

    api(race, api_name="race")


def _refuse_file(_: object) -> None:
    """The record holds the schema, and Gradio would serve or fetch whatever looks like a file in it."""
    raise UserError('Gradio takes an object with a text under "path" for a file. Remove that from the schema.')


class GradioQueue:
    """Gradio runs a session's events, and keeps their output, whether or not anyone comes to read it."""

    def __init__(self, page: gr.Blocks) -> None:
        # By default it tabulates statistics after every event, and looks for work a thousand times a second.
        # Both take CPU from the lanes.
        os.environ.update(GRADIO_ANALYTICS_CACHE_FREQUENCY=str(10**9), GRADIO_ANALYTICS_MAX_EVENTS="1")
        self._queue: Any = page.queue(max_size=EVENTS, default_concurrency_limit=None, api_open=False)._queue
        self._queue.sleep_when_free = self._queue.progress_update_sleep_when_free = IDLE_SECONDS
        self._readers: Counter[str] = Counter()
        self._timers: set[asyncio.Task[None]] = set()

    def expect_reader(self, session: str) -> None:
        if not self._readers[session]:
            with self.reading(session):
                pass

    @contextmanager
    def reading(self, session: str) -> Iterator[None]:
        """A reader counts until some seconds after it has left. A session that has none is dropped."""
        self._readers[session] += 1
        try:
            yield
        finally:
            self._timers.add(timer := asyncio.create_task(self._release(session)))
            timer.add_done_callback(self._timers.discard)

    async def _release(self, session: str) -> None:
        await asyncio.sleep(job_queue.UNREAD_SECONDS)
        self._readers -= Counter([session])
        if not self._readers[session]:
            await self._queue.clean_events(session_hash=session)
            self._queue.pending_messages_per_session.pop(session, None)
            self._queue.pending_event_ids_session.pop(session, None)
