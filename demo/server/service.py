"""All that a visit can ask of the server. The page's functions and the `/race` endpoint call this.

    visit = service.visit(request)
    job = service.race(visit, "Why is the sky blue?", {"max_new_tokens": 64})
    # A browser reads its events from draftrace/follow?job=ID. Once it is done: job.record, job.problem

No method waits for the models or for another visit's work. What can't be done raises UserError.
"""

import asyncio
import secrets
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import gradio as gr

from core import UserError
from core.bench.lab import check_experiment
from core.conversation import PromptLike
from core.prompts import Prompt
from core.racing.contenders import CONTENDERS, contender
from demo.server import records
from demo.server.access import Access, browser_name
from demo.server.config import Config
from demo.server.file_worker import FileWorker
from demo.server.files import Files
from demo.server.history import History
from demo.server.job_queue import JobQueue
from demo.server.jobs import POLL_SECONDS, Done, Job, LabRequest, RaceRequest, Visit
from demo.server.room import Room
from demo.server.worker import Status

Made = TypeVar("Made")

PRESENTER_FILE_SECONDS = 600
TO_PRESENT = "To present, open the secret link that Draftrace printed at start."


class RaceService:
    def __init__(self, config: Config, announce: Callable[[Status], None] = lambda _: None) -> None:
        self.config, self.access, self.files = config, Access(config), Files(config.limits.upload_bytes)
        self.room, self.history = Room(), History()
        self.pair = next(iter(config.pairs), None)
        self._presenters_files = FileWorker(PRESENTER_FILE_SECONDS, low_priority=False)
        self._visitors_files = FileWorker(config.limits.seconds, low_priority=True)
        load = config.pairs.get(self.pair or "")
        self.queue = JobQueue(load, config.limits.queue, announce, self.room.put_on_air)
        given = config.recording
        self.recording = records.replay(given) if given else records.shipped("sample-race.json")
        if given and not load:
            self.room.put_on_air(Job(Visit("operator")).finish(self.recording), at_once=False)

    @property
    def status(self) -> Status:
        return self.queue.status

    def close(self) -> None:
        for part in (self._presenters_files, self._visitors_files, self.queue):
            part.close()

    def visit(self, request: gr.Request) -> Visit:
        cookies = dict(request.cookies)
        presenter = self.access.is_presenter(cookies)
        return Visit(request.session_hash or secrets.token_hex(), presenter, browser_name(cookies))

    def version(self, cookies: Mapping[str, str]) -> str:
        """Changes with anything that a page's header shows. An open page polls it."""
        return self.config.token(repr((self.status, self.pair, self.access.holds_secret(cookies))))

    def leave(self, visit: Visit) -> None:
        """The tab has closed, or lost its connection. The presenter's work goes on, for the room."""
        self.queue.leave(visit)
        if not visit.presenter:
            self._visitors_files.cancel(visit)

    # Races

    def race(self, visit: Visit, *asked: Any) -> Job:
        """Takes the arguments of `request`."""
        return self.submit(Job(visit, self.request(visit, *asked)))

    def request(
        self,
        visit: Visit,
        prompt: PromptLike,
        settings: Mapping[str, Any],
        baseline: str | None = None,
        challenger: str | None = None,
        measure_first: bool = False,
        streamed: bool = True,
    ) -> RaceRequest:
        """Check a race before it takes a place in the queue. What isn't given is the operator's choice."""
        config = self.config
        messages, checked = config.limits.check(prompt, settings, config.defaults)
        lanes = contender(baseline or config.baseline).name, contender(challenger or config.challenger).name
        seconds = None if visit.is_watched else config.limits.seconds
        asked = RaceRequest(messages, checked, *lanes, bool(measure_first), streamed)
        return replace(asked, owner=visit.owner, trusted=self._trusted(visit), seconds=seconds)

    def submit(self, job: Job) -> Job:
        """Queue a streamed race, in place of its visit's last, and keep it."""
        job.urgent, job.public = job.visit.presenter, job.visit.is_watched
        self.queue.submit(job)
        return self.history.add(job, listed=not job.visit.looping)

    def can_race(self, visit: Visit, baseline: str, challenger: str) -> bool:
        """Whether the models are ready, and the worker would let this visit use these contenders' weights."""
        untrusted = {baseline, challenger} - self._trusted(visit)
        return self.status.state == "ready" and not untrusted & self.status.unloaded

    def _trusted(self, visit: Visit) -> frozenset[str]:
        return frozenset(CONTENDERS if visit.presenter else (self.config.baseline, self.config.challenger))

    async def stop(self, job: Job, until: float | None = None) -> None:
        """Stop a race, and return once it has ended.

        The models run ahead of the display, and may have finished. `until` is the clock that the viewer had
        reached: the record is cut there, and all who follow the race get an `end` event with that verdict.
        """
        self.queue.stop(job, until)
        while not job.done:
            await asyncio.sleep(POLL_SECONDS / 5)
        if until is not None and job.queued and job.record_json and "until" not in (job.end or {}):
            cut = partial(records.ending, job.record_json, until)
            # The presenter's own race is quick to cut, and the file worker might have yet to start.
            job.finish(await (asyncio.to_thread(cut) if job.visit.presenter else self.offload(job.visit, cut)))

    async def stop_races(self, visit: Visit) -> None:
        await asyncio.gather(*(self.stop(job) for job in self.history.of(visit) if job.belongs_to(visit)))

    async def start_over(self, visit: Visit) -> None:
        """End this browser's conversation, even if it began before a reload. The presenter's leaves the room too."""
        self.queue.forget(visit.owner)
        self.history.make_current(visit, None)
        if visit.presenter:
            self.room.clear()
        await self.stop_races(visit)

    async def play(self, visit: Visit, recording: Done) -> Job:
        """In place of this visit's race. The room sees it, if the presenter or a booth's loop asked."""
        return await self.show(visit, self.history.add(Job(visit).finish(recording), listed=False))

    async def show(self, visit: Visit, job: Job) -> Job:
        """The same, for a finished job of the history."""
        await self.stop_races(visit)
        if visit.is_watched:
            self.room.put_on_air(job, replay=job.queued)
        return job

    async def offload(self, visit: Visit, work: Callable[[], Made]) -> Made:
        """Do slow work on a file in another process, within the limits. `work` must be picklable."""
        return await (self._presenters_files if visit.presenter else self._visitors_files).run(visit, work)

    # The presenter's own

    def experiment(self, visit: Visit, name: str, prompts: list[Prompt], tokens: Any) -> Job:
        """Queue an experiment, in place of this visit's last. It ends with `job.result`, or with `job.problem`."""
        self.require_presenter(visit)
        settings = self.config.limits.settings({"max_new_tokens": tokens}, self.config.defaults)
        self.queue.submit(job := Job(visit, LabRequest(check_experiment(name), prompts, settings), urgent=True))
        return job

    def switch(self, visit: Visit, pair: Any) -> None:
        self.require_presenter(visit)
        if not isinstance(pair, str) or pair not in self.config.pairs:
            raise UserError(f"This server offers only these pairs: {', '.join(self.config.pairs)}.")
        if pair != self.pair:
            self.pair = pair
            self.queue.switch(self.config.pairs[pair])

    def require_presenter(self, visit: Visit) -> None:
        if not visit.presenter:
            advice = "A booth has none: start without --loop." if self.config.loop else TO_PRESENT
            raise UserError(f"Only the presenter may do this. {advice}")
