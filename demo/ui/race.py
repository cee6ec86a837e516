"""The Race tab: a prompt, the buttons that race it, and the player."""

import json
import math
import secrets
from collections import Counter
from typing import Any
from urllib.parse import parse_qsl

import gradio as gr

from core import UserError
from core.conversation import Message, PromptLike
from core.prompts import NO_GROUP, Prompt
from demo import assets
from demo.server.jobs import Done, Job, RaceRequest, Visit
from demo.server.service import RaceService
from demo.ui.conversation import CHOICES, before_follow_up, messages_of_link, settings_of, split
from demo.ui.form import Form
from demo.ui.parts import QUICK, Updates, problem, small_button
from demo.ui.player import HALT, cue, cued_job, explaining
from demo.ui.tour import tour_buttons
from demo.view.captions import shortened
from demo.view.wording import count, times

EXAMPLE_BUTTONS = 6  # for an operator's examples. With more, a list has them all.
RELOADED = "Your last race ended before it had an answer, so its prompt is back in the box. Press Enter to send it."


class RaceTab:
    def __init__(self, service: RaceService, player: gr.HTML) -> None:
        self.service, self.player, self.history = service, player, service.history
        self.examples = named_examples(service.config.examples)

        shown = EXAMPLE_BUTTONS if service.config.examples else len(self.examples)
        self.form = form = Form(service.config, self.examples.values())
        with gr.Row(elem_id="dr-choices"):
            with gr.Row(elem_id="dr-examples", elem_classes="dr-buttons", visible=bool(service.config.pairs)):
                buttons = {name: small_button(name) for name in list(self.examples)[:shown]}
                self.more = gr.Dropdown(
                    list(self.examples),
                    value=None,
                    label="All examples",
                    interactive=True,
                    visible=len(self.examples) > shown,
                    elem_id="dr-more-examples",
                )
                predict = small_button("Prediction", "dr-predict")
            tour_buttons(service, player)
        player.render()

        inputs, outputs = {player, *form.controls.values()}, [player, *form.turn, form.controls["schema"]]
        form.run.click(explaining(player, self.run), inputs, outputs, **QUICK)
        form.follow.click(explaining(player, self.follow_up), inputs, outputs, **QUICK)
        form.prompt.submit(explaining(player, self.submit), inputs, outputs, **QUICK)
        for name, button in buttons.items():
            button.click(explaining(player, self.example(name)), inputs, outputs, **QUICK)
        # Of a list's events, only this one comes with Enter and not with leaving it.
        picked = self.more.change(explaining(player, self.example(None)), inputs | {self.more}, outputs, **QUICK)
        picked.then(None, outputs=self.more, js="() => null")
        predict.click(None, js="() => draftrace.togglePrediction()")
        form.stop.click(explaining(player, self.stop), [player, gr.JSON(visible=False)], [player], js=HALT, **QUICK)
        form.new.click(self.start_over, None, outputs, **QUICK)

    async def arrive(self, fragment: object, request: gr.Request) -> Updates:
        """Open the link's conversation, or else the one that this browser last had."""
        service, visit = self.service, self.service.visit(request)
        warning = self._open_link(visit, dict(request.query_params) | dict(parse_qsl(str(fragment), True)))
        job = self.history.current(visit)
        shown = self.form.show(job) if job else {}
        if job and not job.is_empty:
            shown[self.player] = cue(job, restored=True, unasked=True)
        elif job and job.turn and (job.queued or split(job.turn)[0]):
            shown[self.player] = cue(job, unasked=True) | {"job": None}
            warning = RELOADED if job.queued else warning
        elif service.status.state in ("loading", "replay") or service.config.recording:
            # Nobody asked to see it, so it doesn't take the place of what the room is watching.
            shown[self.player] = cue(self.history.add(Job(visit).finish(service.recording), False), unasked=True)
        if not shown.get(self.form.prompt):  # on a slow line, the visitor may be typing already
            shown.pop(self.form.prompt, None)
        return shown | {self.form.notice: problem(warning)}

    async def run(self, inputs: Updates, request: gr.Request) -> Updates:
        return self._race(inputs, request)

    async def follow_up(self, inputs: Updates, request: gr.Request) -> Updates:
        """Continues the conversation on the screen, from the challenger's answer."""
        job, prompt = cued_job(self.service, request, inputs[self.player]), inputs[self.form.prompt]
        if not job or not job.turn:
            raise UserError("The server no longer has this conversation. Open its file, or press Run for a new one.")
        if not job.done and not prompt:  # Enter was pressed twice
            return {self.player: gr.skip()}
        if not job.done:
            raise UserError("The last turn has no answer yet. Wait for it, or press Stop.")
        earlier = before_follow_up(job.turn, job.answer)
        return self._race(inputs, request, *earlier, follows=job if job.answer else job.follows)

    async def submit(self, inputs: Updates, request: gr.Request) -> Updates:
        goes_on = isinstance(cued := inputs[self.player], dict) and cued.get("goes_on")
        return await (self.follow_up if goes_on else self.run)(inputs, request)

    def example(self, name: str | None) -> Any:
        async def race_example(inputs: Updates, request: gr.Request) -> Updates:
            if not (example := self.examples.get(name or str(inputs[self.more]))):  # the list was emptied again
                return {self.player: gr.skip()}
            brought = self.form.show_example(example, inputs)
            return brought | self._race(inputs | brought, request, *example.messages[:-1])

        return race_example

    async def stop(self, cued: object, seen: object, request: gr.Request) -> Updates:
        """The models run ahead of the display, so the race is cut at the clock where the viewer saw it stop."""
        if job := cued_job(self.service, request, cued):
            await self.service.stop(job, seen if isinstance(seen, int | float) and 0 <= seen < math.inf else None)
        return {self.player: gr.update(stopped=secrets.token_hex(4))}

    async def start_over(self, request: gr.Request) -> Updates:
        await self.service.start_over(self.service.visit(request))
        return {self.player: cue(None)} | self.form.show_turn(None)

    def offer(self, job: Job | None, playing: str | None, typed: object) -> Updates:
        updates = self.form.offer(job, bool(playing))
        if job and job.queued and job.done and not job.answer and not typed:
            updates |= self.form.show_turn(job.turn)  # to be sent again
        return updates | {self.player: gr.update(running={"job": playing, "text": running_speedup(job)})}

    def _race(self, inputs: Updates, request: gr.Request, *earlier: Message, follows: Job | None = None) -> Updates:
        values, prompt = self.form.read(inputs), inputs[self.form.prompt]
        visit = self.service.visit(request)
        messages: PromptLike = [*earlier, {"role": "user", "content": prompt or ""}]
        asked = self.service.request(visit, messages, settings_of(values), *(values[name] for name in CHOICES))
        last, seen = self.history.current(visit), cued_job(self.service, request, inputs[self.player])
        if last and last is not seen and not last.done and (last.visit, last.request) == (visit, asked):
            return {self.player: gr.skip()}  # a second press, which left before the first was answered
        job = self.service.submit(Job(visit, asked, is_turn=True, follows=follows))
        boxes = self.form.show_turn(None if earlier else asked)
        changed = {box: text for box, text in boxes.items() if inputs.get(box) != text}  # the next may be half typed
        return changed | {self.player: cue(job, replay=asked.measure_first)}

    def _open_link(self, visit: Visit, fields: dict[str, str]) -> str:
        """If the address holds a conversation, it becomes the current one. Returns what is wrong with it."""
        if fields.keys().isdisjoint([*self.form.controls, "earlier"]):
            return ""
        values, warning = self.form.settings.usable(fields, "link")
        try:
            messages = messages_of_link(fields)
        except UserError as error:
            messages, warning = (), str(error)
        settings = self.service.config.limits.settings(settings_of(values), self.service.config.defaults)
        asked = RaceRequest(messages, settings, *(values[name] for name in CHOICES))
        self.history.add(Job(visit, asked, is_turn=True).finish(Done()))
        return warning


def named_examples(given: list[Prompt] | None) -> dict[str, Prompt]:
    """An operator's example is named by its group if it has that to itself, and otherwise by its first words."""
    if not given:
        built_in = json.loads(assets.read("examples.json")).items()
        return {name: Prompt(each) if isinstance(each, str) else Prompt(**each) for name, each in built_in}
    groups, named = Counter(example.group for example in given), dict[str, Prompt]()
    for number, example in enumerate(given, 1):
        alone = example.group != NO_GROUP and groups[example.group] == 1
        name = shortened(example.group if alone else example.text, 24 if number <= EXAMPLE_BUTTONS else 60)
        named[f"{name} ({number})" if name in named else name] = example
    return named


def running_speedup(job: Job | None) -> str:
    """Sums are divided, as for any figure over several races. Other models or contenders start the sum afresh."""
    clocks, latest = list[list[float]](), None
    while job:
        if job.end:
            record = job.end["record"]
            raced = [record["setup"][model] for model in ("target", "draft")]
            raced += [record[lane]["contender"] for lane in ("autoregressive", "speculative")]
            if raced != (latest := latest or raced):
                break
            clocks += filter(None, [job.end["seconds"]])
        job = job.follows
    if len(clocks) < 2:
        return ""
    baseline, challenger = map(sum, zip(*clocks, strict=True))
    return f"{times(baseline / challenger)} over {count(len(clocks), 'turn')}."
