"""Every chart of a race. The live ones are made empty here, and the player fills them."""

from typing import Any

import plotly.graph_objects as go

from core.drafters import DRAFTERS
from core.racing import metrics
from core.racing.record import Record

# From Okabe and Ito's palette, chosen to show on light and dark alike. Line styles and patterns repeat each cue.
PLAIN, SPECULATIVE, REJECTED = "#8b95a5", "#2b8fd9", "#e0762b"
SERIES = (SPECULATIVE, REJECTED, "#009e73", "#cc79a7", PLAIN, "#c9a800")
# In the player, a hue says where a token came from, so the lanes have none. charts.js takes these from player.css.
LANE_COLOURS = "var(--dr-plain)", "var(--dr-ink)"
DRAFTER_NAMES = {drafter.name: drafter.label.removeprefix("the ") for drafter in DRAFTERS}
GRID = "rgba(128,136,150,0.22)"


def figure(traces: list[Any], x: str, y: str, **layout: Any) -> go.Figure:
    axis = {"gridcolor": GRID, "zerolinecolor": GRID, "fixedrange": True, "automargin": True}
    base = {
        "template": "none",
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "font": {"family": "system-ui, sans-serif", "size": 13},
        "margin": {"l": 52, "r": 12, "t": 30, "b": 44},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        "showlegend": True,
        "xaxis": axis | {"title": {"text": x, "standoff": 6}},
        "yaxis": axis | {"title": {"text": y, "standoff": 6}, "rangemode": "tozero"},
    }
    return go.Figure(traces, base).update_layout(**layout)


def live_charts() -> dict[str, Any]:
    """They share one screen with the panes, so their margins are tight."""

    def lanes(challenger_shape: str) -> list[go.Scatter]:
        return [
            go.Scatter(mode="lines", line={"color": LANE_COLOURS[0], "dash": "dot", "width": 3}),
            go.Scatter(mode="lines", line={"color": LANE_COLOURS[1], "width": 3, "shape": challenger_shape}),
        ]

    # `meta` says whose guesses a trace counts.
    guesses = [go.Bar(meta=name, name=label, marker_color=f"var(--dr-{name})") for name, label in DRAFTER_NAMES.items()]
    guesses.append(go.Bar(meta="rejected", name="rejected", marker_color="var(--dr-line)"))
    # An axis reaches 10 at least, or a race's first steps would fill the chart.
    axis = {"automargin": False, "ticklabelstandoff": 3, "rangemode": "tozero", "autorangeoptions": {"include": 10}}
    tight = {"margin": {"l": 34, "r": 14, "t": 24, "b": 20, "autoexpand": False}, "xaxis": axis, "yaxis": axis}
    charts = {
        "progress": figure(lanes("hv"), "", "", xaxis_ticksuffix=" s", **tight),
        "rounds": figure(guesses, "", "", barmode="stack", **tight),
        "passes": figure(lanes("linear"), "", "", xaxis_tickprefix="token ", yaxis_ticksuffix=" ms", **tight),
    }
    charts["progress"].update_xaxes(autorangeoptions_include=1)
    charts["passes"].update_layout(margin_l=66)
    return {name: chart.to_plotly_json() for name, chart in charts.items()}


def mark(record: Record) -> dict[str, float] | None:
    """A race against plain decoding, in the terms of How it works' formula. A tree counts as a chain of its depth."""
    plain, lane = record.lanes
    levels = sum(made for _, made in metrics.acceptance_by_position(lane))
    unit, verify_cost = metrics.pass_seconds([plain]), metrics.verify_cost([plain], [lane])
    if plain.contender != "plain" or not (levels and lane.rounds and unit and verify_cost and record.decode_speedup):
        return None
    k, draft_cost = levels / len(lane.rounds), sum(step.draft_seconds for step in lane.rounds) / levels / unit
    costs = {"draft_cost": draft_cost, "row_cost": (verify_cost - 1) / k}
    return costs | {"alpha": metrics.alpha([lane]) or 0, "k": k, "batch": 1, "speedup": record.decode_speedup}


def acceptance_by_depth(record: Record) -> go.Figure:
    counts = metrics.acceptance_by_position(record.speculative)
    few = len(counts) <= 12  # or else their labels would run into each other
    bars = go.Bar(
        x=list(range(1, len(counts) + 1)),
        y=[kept / made for kept, made in counts],
        text=[f"{kept}/{made}" for kept, made in counts],
        textposition="outside" if few else "none",
        cliponaxis=False,
        marker={"color": "var(--dr-muted)"},
    )
    layout = {"showlegend": False, "yaxis_tickformat": ".0%", "yaxis_range": [0, 1], "xaxis_dtick": 1 if few else 5}
    return figure([bars], "depth in the draft", "kept", **layout)


def time_spent(record: Record, labels: list[str]) -> go.Figure:
    spent = [metrics.time_spent(lane) for lane in record.lanes]
    bars = [
        go.Bar(
            name=name, x=[part.replace("verifying", "verifying or<br>decoding") for part in parts], y=[*parts.values()]
        ).update(marker={"color": colour, "pattern": {"shape": pattern, "fillmode": "overlay"}})
        for name, colour, pattern, parts in zip(labels, LANE_COLOURS, ("/", ""), spent, strict=True)
    ]
    return figure(bars, "", "seconds")
