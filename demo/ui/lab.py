"""The presenter's Lab tab: run an experiment, follow its progress, and show its result."""

import asyncio
import json
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import gradio as gr

from core import Settings
from core.bench.conditions import Flags
from core.bench.lab import EXPERIMENTS, answer_lengths
from core.bench.study import Result
from core.errors import UserError, worded
from core.prompts import PromptFile
from demo import assets
from demo.flags import as_flag
from demo.server.jobs import Job
from demo.server.service import RaceService
from demo.ui.parts import POLLED, QUICK, Updates, markup, paragraph, problem, progress_bar, small_button
from demo.view import results, wording
from demo.view.report import lab_report

POLL_SECONDS, RETRY_SECONDS = 1, 10
NEW_TOKENS = 48  # fewer than a race's, since an experiment is many races
LIMIT, TOKENS, FIELD = "Prompts to use", "New tokens for each", "Prompt field"
IDLE = "Experiments take minutes, and races wait for them."
LOST = "The connection to the server was lost. If it is still running, the experiment will show again."
FORGOTTEN = "The server was restarted, and the experiment is lost. Run it again."
CHANGED = "Another tab or a restart has changed the prompts. Check them above, and run again."
CONTROLS = {  # by setting; {} takes its value
    "field": f"“{FIELD}” {{}}",
    "max_new_tokens": f"“{TOKENS}” {{}}",
    "drafter": "drafter {}",
    "k": "and K {}",
}


class Upload(NamedTuple):
    content: bytes
    name: str
    added: datetime


class Experiment(NamedTuple):
    job: Job
    about: str  # its name and prompts
    flags: Flags  # that would choose its prompts


class LabTab:
    """The server keeps the file, the running experiment and the last result, so they outlast a reload."""

    def __init__(self, page: gr.Blocks, service: RaceService) -> None:
        self.service = service
        self.upload: Upload | None = None
        self.field = ""
        self.experiments: list[Experiment] = []  # the last that finished, and the latest
        given, most = service.config.defaults.max_new_tokens, service.config.limits.new_tokens
        with gr.Tab("Lab", visible=False) as tab:
            choices = [(f"{name}: {question}", name) for name, question in EXPERIMENTS.items()]
            name = gr.Radio(choices, value="sweep", label="Experiment")
            with gr.Row(elem_classes="dr-buttons"):
                file = gr.UploadButton("Add a file of prompts", size="sm", scale=0, min_width=0, elem_id="dr-lab-file")
                self.built_in = small_button("Use the built-in prompts", visible=False)
            self.chosen = markup(elem_id="dr-lab-prompts")
            self.shown = gr.Textbox(visible=False)  # which prompts this tab says that it will use
            with gr.Row(equal_height=True):
                self.field_box = gr.Textbox(label=FIELD, placeholder="found by its name", visible=False)
                limit = gr.Number(3, label=LIMIT)
                tokens = gr.Number(min(NEW_TOKENS if given == Settings().max_new_tokens else given, most), label=TOKENS)
                run = gr.Button("Run experiment", variant="primary", scale=0, min_width=180)
                self.stop_button = gr.Button("Stop experiment", scale=0, min_width=180, visible=False)
            self.refusal = markup(elem_id="dr-lab-refusal")  # apart from the status, which each poll replaces
            self.status = markup(paragraph(IDLE), "dr-lab-status")
            with gr.Column(visible=False, elem_id="dr-lab-result") as self.result:
                self.heading = markup()
                with gr.Row(elem_classes="dr-buttons"):
                    report = small_button("Download report", "dr-lab-report")
                    csv = small_button("Download CSV", "dr-lab-csv")
                    quote = gr.Checkbox(
                        label="Quote the prompts in the report", container=False, scale=0, min_width=290
                    )
                self.chart = gr.Plot(show_label=False)
                self.table = gr.Dataframe(type="array", interactive=False, buttons=[])
                self.notes = markup()
            self.saved = gr.File(visible=False)
        self.timer = gr.Timer(POLL_SECONDS, active=False)

        outputs = [self.chosen, self.shown, self.built_in, self.field_box, self.refusal, self.status, self.timer]
        outputs += [self.stop_button, self.result, self.heading, self.chart, self.table, self.notes]
        page.load(self.show_to_presenter, outputs=tab, **QUICK)
        tab.select(self.resume, outputs=outputs, **QUICK)
        file.upload(self.choose_file, file, outputs, **QUICK)
        self.built_in.click(self.choose_file, gr.State(), outputs, **QUICK)
        gr.on([self.field_box.blur, self.field_box.submit], self.choose_field, self.field_box, outputs, **QUICK)
        run.click(self.run, [name, self.shown, self.field_box, limit, tokens], outputs, **QUICK)
        self.stop_button.click(self.stop, **QUICK)
        for button, function, inputs in ((report, self.download_report, [quote]), (csv, self.download_csv, [])):
            made = button.click(function, inputs, [self.saved, self.refusal], **QUICK)
            made.success(None, self.saved, js="file => draftrace.save(file)")
        polled = self.timer.tick(self.poll, outputs=outputs, **POLLED)
        lost = json.dumps([problem(LOST), RETRY_SECONDS])
        polled.failure(None, outputs=[self.status, self.timer], js=f"() => {lost}")

    @property
    def finished(self) -> tuple[Experiment, Result] | None:
        return next(((each, each.job.result) for each in reversed(self.experiments) if each.job.result), None)

    @property
    def source(self) -> str:
        return f"{self.upload.name}, as added at {self.upload.added:%H:%M:%S}" if self.upload else "the built-in set"

    async def show_to_presenter(self, request: gr.Request) -> gr.Tab:
        return gr.Tab(visible=bool(self.service.config.pairs) and self.service.visit(request).presenter)

    async def resume(self, request: gr.Request) -> Updates:
        if not self.service.visit(request).presenter:
            return {self.status: problem(FORGOTTEN)}
        progress = await self.poll(request) if self.experiments else {self.status: paragraph(IDLE)}
        return await self._prompts_shown(self.field) | self._result_shown() | progress

    async def choose_file(self, upload: Any, request: gr.Request) -> Updates:
        """With no upload, the built-in prompts. A file that can't be read stays chosen, since a field may mend it."""
        try:
            self.service.require_presenter(self.service.visit(request))
            if isinstance(upload, dict):
                path = Path(upload.get("path", ""))
                name = Path(str(upload.get("orig_name") or path)).name
                self.upload, self.field = Upload(self.service.files.read(path), name, datetime.now()), ""
            else:
                self.upload, self.field = None, ""
        except UserError as error:
            return {self.refusal: problem(_worded(error))}
        return await self._prompts_shown(self.field) | {self.refusal: ""}

    async def choose_field(self, field: Any, request: gr.Request) -> Any:
        if not self.service.visit(request).presenter:
            return gr.skip()
        self.field = str(field or "")
        return await self._prompts_shown()

    async def run(self, name: Any, shown: Any, field: Any, limit: Any, tokens: Any, request: gr.Request) -> Updates:
        visit, source = self.service.visit(request), self.source
        try:
            self.service.require_presenter(visit)
            if shown != source:
                return await self._prompts_shown(self.field) | {self.refusal: problem(CHANGED)}
            limit, tokens = _whole(limit, LIMIT, 1), _whole(tokens, TOKENS, 2, self.service.config.limits.new_tokens)
            self.field = str(field or "")
            flags = {"prompts": Path(self.upload.name), "field": self.field or None} if self.upload else {}
            prompts = (await self._read_prompts()).prompts[:limit]
            job = self.service.experiment(visit, str(name), prompts, tokens)
        except UserError as error:
            return {self.refusal: problem(_worded(error))}
        await self.stop(request)
        about = f"{name}: {wording.count(len(prompts), 'prompt')} from {source}, {answer_lengths(name, tokens)} each"
        kept = [self.finished[0]] if self.finished else []
        self.experiments = [*kept, Experiment(job, about, flags | {"limit": limit})]
        return {self.refusal: ""} | await self.poll(request)

    async def stop(self, request: gr.Request) -> None:
        if self.experiments and self.service.visit(request).presenter:
            self.service.queue.stop(self.experiments[-1].job)

    async def poll(self, request: gr.Request) -> Updates:
        ended: Updates = {self.timer: gr.Timer(active=False), self.stop_button: gr.Button(visible=False)}
        if not (self.experiments and self.service.visit(request).presenter):
            return ended | {self.status: problem(FORGOTTEN), self.result: gr.Column(visible=False)}
        job = self.experiments[-1].job
        if job.done:
            status = paragraph("Done.", role="status") if job.result else problem(_worded(job.problem or ""))
            return ended | self._result_shown() | {self.status: status}
        news = json.loads(job.events[-1]) if job.events else {}
        doing = self.service.queue.waiting_message(job) or news.get("message", "Starting…")
        progress = paragraph(doing, role="status") + progress_bar(news.get("fraction"), "The experiment's progress")
        progress += paragraph("Below is the last finished experiment.", "dr-aside") if self.finished else ""
        running = {self.timer: gr.Timer(POLL_SECONDS, active=True), self.stop_button: gr.Button(visible=True)}
        return running | {self.status: progress}

    async def download_report(self, quote: Any, request: gr.Request) -> tuple[str | None, str]:
        return await self._download(request, "html", lambda ran, result: lab_report(result, ran.flags, quote is True))

    async def download_csv(self, request: gr.Request) -> tuple[str | None, str]:
        return await self._download(request, "csv", lambda _, result: results.csv_text(result.rows))

    async def _download(
        self, request: gr.Request, suffix: str, write: Callable[[Experiment, Result], str]
    ) -> tuple[str | None, str]:
        visit, finished = self.service.visit(request), self.finished
        if not (visit.presenter and finished):
            return None, problem(FORGOTTEN)
        try:
            content = await asyncio.to_thread(write, *finished)
            return str(self.service.files.save(f"{finished[1].name}.{suffix}", content.encode(), presenter=True)), ""
        except UserError as error:
            return None, problem(_worded(error))

    async def _read_prompts(self) -> PromptFile:
        if not self.upload:
            return PromptFile.read(assets.ASSETS / "prompts.jsonl")
        return await asyncio.to_thread(PromptFile.parse, self.upload.content, self.upload.name, self.field or None)

    async def _prompts_shown(self, field: str | None = None) -> Updates:
        source, has_file = self.source, bool(self.upload)
        try:
            note = f" If you edit the file, add it again. {(await self._read_prompts()).note}" if has_file else ""
            said = paragraph(f"Using {source}.{note}", "dr-aside", "status")
        except UserError as error:
            said = problem(_worded(error))
        box = gr.update(visible=has_file, **({} if field is None else {"value": field}))
        controls = {self.built_in: gr.update(visible=has_file), self.field_box: box}
        return controls | {self.chosen: said, self.shown: source}

    def _result_shown(self) -> Updates:
        if not self.finished:
            return {self.result: gr.Column(visible=False)}
        experiment, result = self.finished
        about, table = f"{experiment.about} · {wording.models(result.conditions.setup)}", results.table(result.rows)
        return {
            self.result: gr.Column(visible=True),
            self.heading: paragraph(about, "dr-aside") + paragraph(_worded(result.conclusion), "dr-conclusion"),
            self.chart: results.chart(result.chart),
            self.table: {"headers": table.header, "data": table.rows},
            self.notes: paragraph(" ".join(map(_worded, result.notes)), "dr-aside"),
        }


def _whole(value: Any, label: str, least: int, most: int | None = None) -> int:
    if type(value) not in (int, float) or value % 1 or not least <= value <= (most or value):
        bounds = f"from {least} to {most:,}" if most else f"{least} or more"
        raise UserError(f"“{label}” must be a whole number, {bounds}.")
    return int(value)


def _worded(said: str | Exception) -> str:
    """Settings are called by the Lab's controls. Any other is the operator's, and is named by its flag."""
    return worded(said, lambda each: CONTROLS.get(each.name, "").format(each.value or "").strip() or as_flag(each))
