"""Below the player: the table of races, and saving, opening and linking to a race."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import gradio as gr

from core import UserError
from demo.server import records
from demo.server.jobs import GONE, Job, RaceRequest
from demo.server.service import RaceService
from demo.ui.conversation import link_to, request_of
from demo.ui.form import Form
from demo.ui.parts import QUICK, Updates, markup, paragraph, problem, small_button
from demo.ui.player import Cue, cue, cued_job, explaining
from demo.view.captions import COLUMNS

# In pixels. A phone shows the number and the next two columns.
WIDTHS = {"Prompt": 190, "Speed-up": 105, "Contenders": 190, "Alpha": 75, "Text": 90, "Settings": 250, "Models": 250}


class SavedRaces:
    def __init__(self, service: RaceService, player: gr.HTML, form: Form) -> None:
        self.service, self.player, self.form = service, player, form
        with gr.Row(elem_id="dr-files", elem_classes="dr-buttons"):
            upload = gr.UploadButton("Open a race", size="sm", scale=0, min_width=0, elem_id="dr-open")
            sample = small_button("Play the recording", "dr-sample")
            download = small_button("Download JSON", "dr-download", visible=False)
            export = small_button("Export HTML", "dr-export", visible=False)
            link = small_button("Copy link", "dr-link", visible=False)
        self.offers = [download, export, link] if service.config.pairs else [download, export]
        self.outcome = markup(elem_id="dr-outcome")  # right below the buttons, where their user is looking
        self.table = gr.Dataframe(
            headers=["#", *COLUMNS],
            label="Your races. Pick one to replay it.",
            type="array",
            interactive=False,
            wrap=True,
            column_widths=[45, *(WIDTHS[name] for name in COLUMNS)],
            buttons=[],
            visible=False,
            elem_id="dr-table",
        )
        file, address = gr.File(visible=False), gr.Textbox(visible=False)

        for button, function in ((download, self.download), (export, self.export)):
            saved = button.click(self._with_race(function), player, [file, self.outcome], **QUICK)
            saved.success(None, file, js="file => draftrace.save(file)")
        linked = link.click(self._with_race(self.link), player, [address, self.outcome], **QUICK)
        linked.success(None, address, js="text => draftrace.copy(text)")
        # Until these are answered the screen still has the race before, so the buttons that use it must wait.
        wait, outputs = "(...inputs) => (draftrace.opening(1), inputs)", [player, self.outcome, *form.parts]
        for opening in (
            upload.upload(self.open, upload, outputs, js=wait, **QUICK),
            sample.click(self.play_sample, None, player, js=wait, **QUICK),
            self.table.select(explaining(player, self.replay), None, outputs, js=wait, **QUICK),
        ):
            opening.then(None, js="() => draftrace.opening(-1)")
        self.outcome.change(None, js="() => draftrace.reveal('dr-outcome')")
        player.change(None, outputs=self.outcome, js="() => ''")  # a link is for the race that it was made from

    def offer(self, job: Job | None) -> Updates:
        return {button: gr.Button(visible=bool(job and job.record_json)) for button in self.offers}

    async def rows(self, request: gr.Request) -> gr.Dataframe:
        rows = [
            [job.number, *job.end["row"]] for job in self.service.history.rows(self.service.visit(request)) if job.end
        ]
        return gr.Dataframe(rows, visible=bool(rows))

    async def replay(self, picked: gr.SelectData, request: gr.Request) -> Updates:
        visit, history = self.service.visit(request), self.service.history
        number = str((picked.row_value or [None])[0])
        if not (job := next((job for job in history.rows(visit) if str(job.number) == number), None)):
            raise UserError(GONE)
        history.make_current(visit, await self.service.show(visit, job))
        return self.form.show(job) | {self.player: cue(job, replay=True)}

    async def play_sample(self, request: gr.Request) -> Cue:
        return cue(await self.service.play(self.service.visit(request), self.service.recording))

    async def open(self, upload: Any, request: gr.Request) -> Updates:
        service, visit = self.service, self.service.visit(request)
        try:
            content = service.files.read(Path(str(isinstance(upload, dict) and upload.get("path"))))
            job = Job(visit, is_turn=True).finish(await service.offload(visit, partial(records.open_record, content)))
        except UserError as error:
            return {self.outcome: problem(error)}
        job.request = self._request_of(job)
        await service.show(visit, service.history.add(job))  # only now: a bad file mustn't stop a race
        return self.form.show(job) | {self.player: cue(job)}

    async def download(self, job: Job, _: gr.Request) -> tuple[str, str]:
        return await self._save(job, "race.json", (job.record_json or "").encode())

    async def export(self, job: Job, _: gr.Request) -> tuple[str, str]:
        work = partial(records.export_record, job.record_json or "", self.service.config.title)
        return await self._save(job, "race.html", await self.service.offload(job.visit, work))

    async def link(self, job: Job, request: gr.Request) -> tuple[str, str]:
        page = urlsplit(request.headers.get("referer", ""))._replace(query="", fragment="").geturl()
        address = link_to(job.turn or self._request_of(job), self.service.config.public_url or page)
        return address, paragraph(address, "dr-address", "status")

    async def _save(self, job: Job, name: str, content: bytes) -> tuple[str, str]:
        return str(await asyncio.to_thread(self.service.files.save, name, content, job.visit.presenter)), ""

    def _request_of(self, job: Job) -> RaceRequest:
        return request_of((job.end or {})["record"], self.service.status.repetition_penalty)

    def _with_race(self, function: Callable[[Job, gr.Request], Any]) -> Any:
        """Gives `function` the race on the screen, and shows its UserError below the buttons."""

        async def explained(cued: object, request: gr.Request) -> Any:
            try:
                if not (job := cued_job(self.service, request, cued)):
                    raise UserError(GONE)
                if not job.record_json:
                    raise UserError("This needs a race that has ended. Run one, wait for it, or press Stop.")
                return await function(job, request)
            except UserError as error:
                return None, problem(error)

        return explained
