"""The How it works tab: the ideas in words and charts, sliders for the expected speed-up, and a race that loses."""

import math
from typing import Any

import gradio as gr
import plotly.graph_objects as go

from core.settings import MAX_K
from demo import assets
from demo.server.records import shipped
from demo.server.service import RaceService
from demo.ui.parts import QUICK, Updates, markup, paragraph, small_button
from demo.ui.player import cue
from demo.view import how, plots, tour, wording

USUAL_ROWS = 8  # of a round, at which the measured times are quoted


def how_tab(tab: gr.Tab, service: RaceService, player: gr.HTML) -> None:
    credit, memory, ideas, rule, pays, loses, figures = assets.read("html/how.html").split("<hr />")
    markup(credit)
    with gr.Row(elem_classes="dr-lesson"):
        markup(memory)
        with gr.Column():
            passes = gr.Plot(show_label=False, elem_id="dr-passes")
            measured = markup(elem_id="dr-measured")
    markup(ideas)
    with gr.Row(elem_classes="dr-lesson"):
        markup(rule)
        acceptance = gr.Plot(show_label=False, elem_id="dr-acceptance")
    markup(pays)
    with gr.Row(elem_id="dr-calculator", elem_classes="dr-lesson"):
        with gr.Column():
            sliders = {
                "alpha": gr.Slider(0, 1, 0.75, step=0.01, label="Alpha", info="The chance that a guess is right"),
                "draft_cost": gr.Slider(0, 1, 0.1, step=0.01, label="Draft cost", info="One guess, in plain passes"),
                "row_cost": gr.Slider(0, 1, 0.1, step=0.01, label="Row cost", info="One more row, in plain passes"),
                "k": gr.Slider(1, MAX_K, 4, step=1, label="K", info="Guesses in a round"),
                "batch": gr.Slider(1, 64, 1, step=1, label="Batch size", info="Requests that share each pass"),
            }
        chart = gr.Plot(show_label=False, elem_id="dr-expected")
    markup(loses)
    with gr.Row(elem_classes="dr-buttons"):
        play = small_button("Play a race that speculation loses", "dr-loss", variant="primary")
    markup(figures)
    tabs = tab.parent
    assert tabs
    opened = gr.State(False)  # until then, drawing the charts would only take CPU from the lanes

    def last_mark(inputs: Updates, request: gr.Request) -> plots.Mark | None:
        entries = service.history.rows(service.visit(request))
        return next((entry.end["mark"] for entry in entries if entry.end), None)

    async def draw(inputs: Updates, request: gr.Request) -> go.Figure:
        values = {name: clamped(inputs[slider], slider) for name, slider in sliders.items()}
        return how.expected(**values, last=last_mark(inputs, request))

    async def start_from_last_race(inputs: Updates, request: gr.Request) -> Updates:
        moved: Updates = {}
        if mark := last_mark(inputs, request):
            values = {**mark, "row_cost": (mark["verify_cost"] - 1) / mark["k"], "batch": 1}
            moved = {slider: clamped(values[name], slider) for name, slider in sliders.items()}
        return moved | {chart: await draw(inputs | moved, request)}

    async def open_tab(inputs: Updates, request: gr.Request) -> Updates:
        costs, said = pass_costs(service)
        timed = gr.Plot(how.pass_times(costs) if costs else None, visible=bool(costs))
        fixed = {passes: timed, measured: paragraph(said, "dr-aside"), acceptance: how.acceptance(), opened: True}
        return await start_from_last_race(inputs, request) | fixed

    async def follow_race(inputs: Updates, request: gr.Request) -> Any:
        return await start_from_last_race(inputs, request) if inputs[opened] else gr.skip()

    async def play_loss(request: gr.Request) -> Updates:
        job = await service.play(service.visit(request), shipped(tour.LOSS.file))
        return {player: cue(job), tabs: gr.Tabs(selected="race")}

    inputs: set[Any] = {opened, *sliders.values()}
    outputs = [*sliders.values(), chart]
    tab.select(open_tab, inputs, [*outputs, passes, measured, acceptance, opened], **QUICK)
    player.settled(follow_race, inputs, outputs, **QUICK)
    gr.on(
        [slider.change for slider in sliders.values()], draw, inputs, chart, **QUICK | {"trigger_mode": "always_last"}
    )
    play.click(play_loss, None, [player, tabs], **QUICK)


def pass_costs(service: RaceService) -> tuple[list[float], str]:
    """This machine's, or else those of the machine that made the recordings, and a sentence that says whose."""
    loaded = service.status.setup
    for setup, when in ((loaded, "on this machine"), (tour.recording(tour.LOSS).setup, "for the recordings")):
        if setup and len(costs := setup.pass_costs) >= USUAL_ROWS:
            return costs, (
                f"{USUAL_ROWS} rows take {costs[USUAL_ROWS - 1]:.1f} times as long as one, and {len(costs)} take "
                f"{costs[-1]:.1f}. Timed {when}, at several widths, with the rest interpolated: "
                f"{setup.target.name}, {wording.hardware(setup)}."
            )
    return [], "A chart of this machine's passes appears here once the models have loaded."


def clamped(value: object, slider: gr.Slider) -> Any:
    """A slider's number box takes anything, and nothing."""
    number = value if isinstance(value, int | float) and math.isfinite(value) else slider.minimum
    inside = min(max(number, slider.minimum), slider.maximum)
    return round(inside) if slider.step == 1 else round(inside, 2)
