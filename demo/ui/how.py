"""The How it works tab: the ideas in words and charts, sliders for the expected speed-up, and a race that loses."""

import math
from typing import Any

import gradio as gr
import plotly.graph_objects as go

from core.backends.base import MAX_K
from core.racing import metrics
from demo import assets
from demo.server.records import shipped
from demo.server.service import RaceService
from demo.ui.parts import QUICK, Updates, markup, paragraph, small_button
from demo.ui.player import cue
from demo.ui.tour import as_dict
from demo.view import tour, wording
from demo.view.plots import PLAIN, REJECTED, SPECULATIVE, figure

HEIGHT = 320
DASHED = {"color": PLAIN, "dash": "dash"}
# Made up, for the token after "The cat sat on the": the target's probability, and the draft's.
EXAMPLE = {"mat": (0.45, 0.25), "sofa": (0.25, 0.15), "floor": (0.15, 0.35), "roof": (0.1, 0.1), "moon": (0.05, 0.15)}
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
    kept = gr.BrowserState({}, storage_key="draftrace-how", secret="draftrace")  # the sliders, and their race

    def draw(stored: object, request: gr.Request, slid: bool = False) -> Updates:
        """The sliders stay where they were left, until a new race moves them to its own figures."""
        values, last = as_dict(stored), next(iter(service.history.rows(service.visit(request))), None)
        mark = last.end["mark"] if last and last.end else None
        if mark and last and last.id != values.get("race") and not slid:
            values = mark
        values = {name: clamped(values.get(name, slider.value), slider) for name, slider in sliders.items()}
        moved: Updates = {} if slid else {slider: values[name] for name, slider in sliders.items()}
        return moved | {chart: expected(**values, last=mark), kept: values | {"race": last and last.id}}

    async def slide(inputs: Updates, request: gr.Request) -> Updates:
        return draw({name: inputs[slider] for name, slider in sliders.items()}, request, slid=True)

    async def open_tab(stored: object, request: gr.Request) -> Updates:
        costs, said = pass_costs(service)
        timed = gr.Plot(pass_times(costs) if costs else None, visible=bool(costs))
        fixed = {passes: timed, measured: paragraph(said, "dr-aside"), acceptance: acceptance_rule(), opened: True}
        return draw(stored, request) | fixed

    async def follow_race(is_open: bool, stored: object, request: gr.Request) -> Any:
        return draw(stored, request) if is_open else gr.skip()

    async def play_loss(request: gr.Request) -> Updates:
        job = await service.play(service.visit(request), shipped(tour.LOSS.file))
        return {player: cue(job), tabs: gr.Tabs(selected="race")}

    outputs, moves = [*sliders.values(), chart, kept], [slider.change for slider in sliders.values()]
    tab.select(open_tab, kept, [*outputs, passes, measured, acceptance, opened], **QUICK)
    player.settled(follow_race, [opened, kept], outputs, **QUICK)
    gr.on(moves, slide, {*sliders.values()}, [chart, kept], **QUICK | {"trigger_mode": "always_last"})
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


def pass_times(costs: list[float]) -> go.Figure:
    """`costs` are the measured times of a pass over one row, two rows and so on, in plain passes."""
    rows = list(range(1, len(costs) + 1))
    traces = [
        go.Scatter(x=rows, y=costs, name="Measured: all in one pass", mode="lines", line_color=SPECULATIVE),
        go.Scatter(x=rows, y=rows, name="One pass for each row", mode="lines", line=DASHED),
    ]
    # On a logarithmic axis, the few rows that a round usually has get half of the room.
    ticks = {"type": "log", "tickvals": [2**power for power in range(len(rows).bit_length())]}
    chart = figure(traces, "rows: tokens in the pass", "time, in plain passes", height=HEIGHT)
    return chart.update_xaxes(**ticks).update_yaxes(range=[0, max(4, 1.1 * costs[-1])])


def acceptance_rule() -> go.Figure:
    """Each token's bar stands at the target's probability: what the draft overshoots is moved to the residual."""
    p, q = zip(*EXAMPLE.values(), strict=True)
    kept = list(map(min, p, q))
    parts = (
        ("Kept: min(p, q)", kept, {"color": SPECULATIVE}),
        ("Rejected: q − p", q, {"color": "rgba(224,118,43,0.15)", "line": {"color": REJECTED, "width": 1}}),
        ("Residual: p − q", p, {"color": REJECTED}),
    )
    words, traces = list(EXAMPLE), []
    for name, tops, marker in parts:
        heights = tops if tops is kept else [top - under for top, under in zip(tops, kept, strict=True)]
        traces.append(go.Bar(name=name, x=words, y=heights, marker=marker))
    for name, chances, symbol in (("Target, p", p, "circle"), ("Draft, q", q, "x")):
        dot = {"symbol": symbol, "size": 11, "color": PLAIN}
        traces.append(go.Scatter(name=name, x=words, y=chances, mode="markers", marker=dot))
    layout = {"barmode": "stack", "yaxis_tickformat": ".0%", "height": HEIGHT}
    return figure(traces, "The cat sat on the …", "probability", **layout)


def expected(alpha: float, draft_cost: float, row_cost: float, k: int, batch: int, last: Any) -> go.Figure:
    """`last` is a race's `plots.mark`. The points' figures are in the legend, where they can't run into each other."""
    ks = list(range(1, MAX_K + 1))
    # Over plain decoding of the same batch. The draft's pass is taken to grow with the batch as the target's does.
    plain, *verify = (1 + row_cost * (batch * (each + 1) - 1) for each in [0, *ks])
    gains = [metrics.expected_speedup(alpha, draft_cost, each, verify[each - 1] / plain) for each in ks]
    traces = [
        go.Scatter(x=[0, MAX_K], y=[1, 1], name="Plain", mode="lines", line=DASHED, showlegend=False),
        go.Scatter(x=ks, y=gains, name="Expected", mode="lines", line_color=SPECULATIVE, showlegend=False),
        _point(k, gains[k - 1], f"Expected at K = {k}", SPECULATIVE, "circle"),
    ]
    if last:
        traces.append(_point(last["k"], last["speedup"], "Your last race", REJECTED, "star"))
    return figure(traces, "K, guesses in a round", "decode speed-up", height=HEIGHT)


def _point(x: float, y: float, name: str, colour: str, symbol: str) -> go.Scatter:
    marker = {"color": colour, "size": 15, "symbol": symbol}
    return go.Scatter(x=[x], y=[y], name=f"{name}: {y:.2f}×", mode="markers", marker=marker, cliponaxis=False)
