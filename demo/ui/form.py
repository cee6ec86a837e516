"""The controls that hold a conversation: Settings, the prompt with its buttons, and the prediction."""

import json
from collections.abc import Iterable
from functools import partial
from typing import Any

import gradio as gr

from core.conversation import as_messages
from core.prompts import Prompt
from demo.labels import LABELS
from demo.server.config import Config
from demo.server.jobs import Job, RaceRequest
from demo.ui.conversation import Values, brought_by, split, values_of
from demo.ui.parts import QUICK, Updates, markup, paragraph, problem
from demo.ui.settings import SettingsPanel

HINT = "Type a prompt, or pick an example"
ABOUT_PREDICTION = "Roughly what you expect, such as the code before an edit. It is a source of guesses for this turn."


class Form:
    def __init__(self, config: Config, examples: Iterable[Prompt]) -> None:
        self.settings, self._can_race = SettingsPanel(config), bool(config.pairs)
        self.notice = markup(elem_id="dr-notice")  # about what was opened: it stays until the next race
        self.earlier = markup(elem_id="dr-continuing")
        box = partial(gr.Textbox, max_lines=2, interactive=True)
        with gr.Row(elem_id="dr-ask", visible=self._can_race):
            self.prompt = box(label="Prompt", show_label=False, container=False, placeholder=HINT, elem_id="dr-input")
            self.new = _button("New conversation", "dr-new", visible=False)
            self.follow = _button("Follow up", "dr-follow", visible=False)
            self.stop = _button("Stop", "dr-stop")  # the style sheet shows it during a race
            self.run = _button("Run", "dr-run", variant="primary")
        self.prediction = box(
            label=LABELS["prediction"], placeholder=ABOUT_PREDICTION, visible=self._can_race, elem_id="dr-prediction"
        )
        self.controls = self.settings.controls | {"prediction": self.prediction, "prompt": self.prompt}
        self.turn: list[Any] = [self.prompt, self.prediction, self.notice]
        self.parts = [*self.turn, *self.settings.parts]
        self.offers = [self.earlier, self.new, self.follow, self.run]

        self._brought = [{"prompt": each.text} | brought_by(each) for each in examples]
        special = [each for each in self._brought if each["prediction"] or "schema" in each]
        leaving = f"(...turn) => draftrace.leaveExample(turn, ...{json.dumps([special, self.settings.defaults])})"
        extras = [self.prediction, self.controls["schema"]]
        self.prompt.change(None, [self.prompt, *extras], extras, js=leaving, **QUICK)

    def remember(self, arrival: gr.events.Dependency) -> None:
        """The tab keeps what the controls hold over a reload. Settings counts its changes, which folding would hide."""
        controls, defaults = list(self.controls.values()), self.settings.defaults
        usual = json.dumps({name: defaults.get(name, "") for name in self.controls})
        arrival.success(None, controls, controls, js=f"(...values) => draftrace.restore(values, {usual})")
        keeping = f"(...values) => draftrace.keep(values, {usual})"
        gr.on([each.change for each in controls], None, controls, self.settings.fold, js=keeping, **QUICK)

    def read(self, inputs: Updates) -> Values:
        return {name: inputs[control] for name, control in self.controls.items() if control is not self.prompt}

    def show_example(self, example: Prompt, inputs: Updates) -> Updates:
        """Another example's schema leaves, and a person's own stays."""
        values = {"prompt": example.text} | brought_by(example)
        if inputs[self.controls["schema"]] in (each.get("schema") for each in self._brought):
            values.setdefault("schema", self.settings.defaults["schema"])
        return {self.controls[name]: value for name, value in values.items()}

    def show_turn(self, request: RaceRequest | None) -> Updates:
        prompt, prediction = (split(request)[1], request.settings.prediction) if request else ("", "")
        return {self.prompt: prompt, self.prediction: prediction, self.notice: ""}

    def show(self, job: Job) -> Updates:
        """All of its conversation. The boxes are left for the next turn if it has gone past the first."""
        if not job.turn:
            return {}
        usual = self.settings.config.defaults
        unusual = {name: value for name, value in job.turn.settings if value != getattr(usual, name)}
        values, warning = self.settings.usable(unusual | values_of(job.turn), "file")
        moved_on = split(job.turn)[0] and not job.is_empty
        shown = self.settings.show(values) | self.show_turn(None if moved_on else job.turn)
        return shown | {self.notice: problem(warning if self._can_race else "")}

    def offer(self, job: Job | None, anything_shown: bool) -> Updates:
        """The buttons that can act. Enter presses the primary one."""
        earlier, said = split(job.turn)[0] if job and job.turn else (), ""
        if job and job.turn and earlier and job.done and not job.record_json:  # the player has none of it
            unplayed = as_messages(job.turn.messages, job.turn.settings.system, may_be_blank=True)[:-1]
            said = "".join(paragraph(each.role, "dr-aside") + paragraph(each.content) for each in unplayed)
        can_follow = bool(earlier or (job and job.turn and job.answer))
        return {
            self.earlier: said and f'<div role="group" aria-label="The conversation so far" tabindex="0">{said}</div>',
            self.new: gr.Button(visible=anything_shown or can_follow),
            self.follow: gr.Button(visible=can_follow, variant="primary" if earlier else "secondary"),
            self.run: gr.Button(variant="secondary" if earlier else "primary"),
        }


def _button(label: str, elem_id: str, **options: Any) -> gr.Button:
    return gr.Button(label, scale=0, min_width=0, elem_id=elem_id, **options)
