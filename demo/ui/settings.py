"""The Settings panel: a control for each field of `Settings`."""

from typing import Any

import gradio as gr

from core import Settings, UserError
from core.backends.base import MAX_K
from core.racing.contenders import CONTENDERS
from core.settings import PAPER, PAPER_TEMPERATURE, drafter_names
from demo.labels import LABELS
from demo.server.config import Config
from demo.server.jobs import RaceRequest
from demo.ui.conversation import CHOICES, Values, settings_of, values_of
from demo.ui.parts import QUICK, Updates, markup, paragraph, small_button

PLAIN: dict[type, Values] = {gr.Dropdown: {"filterable": False}, gr.Slider: {"buttons": []}}
WITHOUT_CONTROL = Settings.model_fields.keys() - LABELS.keys() - {"logprobs"}  # which changes no text
PAPER_LABELS = "Paper setting", "Undo the paper setting"


class SettingsPanel:
    def __init__(self, config: Config) -> None:
        self.config, limits = config, config.limits
        given = limits.settings({"prediction": ""}, config.defaults)
        self.defaults = values_of(RaceRequest((), given, config.baseline, config.challenger))
        contenders = [(f"{each.label}: {each.about}", each.name) for each in CONTENDERS.values()]
        ks = ["auto", *map(str, range(1, MAX_K + 1))]
        self.controls: dict[str, Any] = {}

        def add(name: str, kind: Any, *choices: Any, **options: Any) -> None:
            options |= PLAIN.get(kind, {}) | {"label": LABELS[name], "interactive": True}
            self.controls[name] = kind(*choices, value=self.defaults[name], **options)

        with gr.Accordion("Settings", open=False, elem_id="dr-settings", visible=bool(config.pairs)) as self.fold:
            with gr.Row():
                add("baseline", gr.Dropdown, contenders)
                add("challenger", gr.Dropdown, contenders)
            with gr.Row():
                add("system", gr.Textbox, max_lines=4, scale=3)
                add("stop", gr.Textbox, placeholder="One a line; \\n is a line break", lines=2)
                add("schema", gr.Textbox, placeholder="The answer will satisfy it", lines=2, max_lines=4, scale=3)
                add("seed", gr.Number)
            with gr.Row():
                add("max_new_tokens", gr.Slider, 1, max(2, limits.new_tokens), step=1)
                add("temperature", gr.Slider, 0, max(2, given.temperature), step=0.05)
                add("top_p", gr.Slider, min(0.05, given.top_p), 1, step=0.01)
                add("top_k", gr.Slider, 0, max(200, given.top_k), step=1)
                # As text, since a slider or a number can't be left empty.
                add("repetition_penalty", gr.Textbox, placeholder="The model's own")
            with gr.Row():
                add("drafter", gr.Dropdown, drafter_names())
                add("k", gr.Dropdown, ks)
                add("shape", gr.Dropdown, ["auto", "chain"])
                add("rule", gr.Dropdown, ["coupled", "rejection"])
            with gr.Row():
                add("think", gr.Checkbox, info="Let a reasoning model think first")
                add("raw", gr.Checkbox, info="Continue the text, with no chat template")
                add("exact", gr.Checkbox, info="Bit-identical logits in both lanes")
                add("measure_first", gr.Checkbox, info="Then play the race at true speed")
            with gr.Row(elem_classes="dr-buttons"):
                self.paper = small_button(PAPER_LABELS[0], "dr-paper")
                reset = small_button("Reset all", "dr-reset")
                sentence = (
                    f"This server takes conversations of up to {limits.prompt_characters:,} characters, answers of up "
                    f"to {limits.new_tokens:,} tokens and files of up to {limits.upload_bytes / 2**20:.3g} MB."
                )
                markup(paragraph(sentence, "dr-aside"))

        self.before_paper = gr.State(None)
        self.parts = [*self.controls.values(), self.paper, self.before_paper]
        self.paper.click(self._toggle_paper, {*self.controls.values(), self.before_paper}, self.parts, **QUICK)
        reset.click(lambda: self.show(self.defaults), outputs=self.parts, **QUICK)

    def show(self, values: Values) -> Updates:
        return self._updates(values) | {self.paper: PAPER_LABELS[0], self.before_paper: None}

    def usable(self, given: Values, source: str) -> tuple[Values, str]:
        """A value for every control, from a link or a file where this server can use it, and a warning of the rest."""
        values, refused = dict(self.defaults), [name for name in given if name in WITHOUT_CONTROL]
        for name in filter(given.__contains__, LABELS):
            try:
                values[name] = self._from_text(name, str(given[name]))
            except (KeyError, UserError):
                refused.append(f"“{LABELS[name]}”")
        warning = f"This server can't use the {source}'s {', '.join(refused)}, and keeps its own."
        return values, warning if refused else ""

    def _from_text(self, name: str, text: str) -> Any:
        if name == "measure_first":
            return {"true": True, "false": False}[text.lower()]
        if name in CHOICES:
            return CONTENDERS[text].name
        settings = self.config.limits.settings(settings_of(self.defaults | {name: text}), self.config.defaults)
        return values_of(RaceRequest((), settings, "", ""))[name]

    def _toggle_paper(self, inputs: Updates) -> Updates:
        if before := inputs[self.before_paper]:
            return self.show(before)
        temperature = inputs[self.controls["temperature"]] or PAPER_TEMPERATURE
        paper = {name: str(value) for name, value in PAPER.items()} | {"shape": "auto", "temperature": temperature}
        before = {name: inputs[self.controls[name]] for name in paper}
        return self._updates(paper) | {self.paper: PAPER_LABELS[1], self.before_paper: before}

    def _updates(self, values: Values) -> Updates:
        return {control: values[name] for name, control in self.controls.items() if name in values}
