"""What `bench`, the lab and `compare` found, as tables and charts. The terminal, the Lab and a report share them."""

import csv
import html
import io
from collections.abc import Iterator
from itertools import cycle
from typing import Any, NamedTuple

import plotly.graph_objects as go

from core.bench.compare import Figures, Rounds, Saved
from core.bench.study import Cell, Chart
from core.progress import size_text
from demo.view import plots
from demo.view.events import LANES
from demo.view.wording import MISSING, number, percent, times

DASHES = ("solid", "dash", "dot", "dashdot", "longdash")
PATTERNS = ("", "/", ".", "x")
CHARTED_GROUPS = 20
LABEL_CHARACTERS = 18


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    footer: str = ""


def table(rows: list[dict[str, Cell]]) -> Table:
    header = [name.replace("_", " ") for name in rows[0]]
    return Table(header, [[MISSING if cell is None else str(cell) for cell in row.values()] for row in rows])


def csv_text(rows: list[dict[str, Cell]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([list(rows[0]), *(map(_inert, row.values()) for row in rows)])
    return "\ufeff" + text.getvalue()  # without the mark, Excel misreads UTF-8


def chart(spec: Chart) -> go.Figure:
    traces = []
    for (name, points), colour, dash, pattern in zip(
        spec.series.items(), cycle(plots.SERIES), cycle(DASHES), cycle(PATTERNS), strict=False
    ):
        # Plotly reads tags in a label, and a draft's name is anyone's text.
        xs = [html.escape(x, quote=False) if isinstance(x, str) else x for x, _ in points]
        data = {"name": name, "x": xs, "y": [y for _, y in points]}
        colour = plots.PLAIN if name == "plain" else plots.SPECULATIVE if name == "speculative" else colour
        if spec.kind == "lines":
            traces.append(go.Scatter(mode="lines+markers", line={"color": colour, "dash": dash, "width": 3}, **data))
        else:
            marker = {"color": colour, "pattern": {"shape": pattern, "fillmode": "overlay"}}
            traces.append(go.Bar(marker=marker, texttemplate="%{y}", textposition="outside", cliponaxis=False, **data))
    return plots.figure(traces, spec.x, spec.y, xaxis_type="linear" if spec.kind == "lines" else "category")


def bench_chart(summary: dict[str, Any]) -> go.Figure:
    """Each group's speed-up and its interval. A few prompts' interval may run off the chart."""
    groups = [*list(summary["groups"].items())[:CHARTED_GROUPS], ("overall", summary["overall"])]
    speedups = [figures["speedup"] or 0 for _, figures in groups]
    colours = [*[plots.PLAIN] * (len(groups) - 1), plots.SPECULATIVE]
    traces, widest = [go.Bar(x=speedups, orientation="h", marker_color=colours)], max(1, *speedups)
    for place, (_, figures) in enumerate(groups):
        if ends := figures["speedup_interval"]:
            traces.append(go.Scatter(x=ends, y=[place, place], marker={"symbol": "line-ns-open", "line_width": 2}))
            widest = max(widest, min(ends[1], 2 * max(speedups)))
    names = [name if len(name) <= LABEL_CHARACTERS else f"{name[: LABEL_CHARACTERS - 1]}…" for name, _ in groups]
    labels = [f"{html.escape(name, quote=False)}  <b>{times(x)}</b> " for name, x in zip(names, speedups, strict=True)]
    figure = plots.figure(traces, "speed-up", "", showlegend=False, hovermode=False, height=90 + 36 * len(groups))
    figure.update_xaxes(range=[0, 1.05 * widest], ticksuffix="×")
    figure.update_yaxes(tickvals=list(range(len(groups))), ticktext=labels, autorange="reversed", showgrid=False)
    return figure.update_yaxes(zeroline=False).add_vline(1, line_dash="dot", opacity=1)


def bench_tables(summary: dict[str, Any]) -> Iterator[Table]:
    groups = [*summary["groups"].items(), ("overall", summary["overall"])]

    def both(figures: dict[str, Any], name: str, digits: int, scale: float = 1) -> str:
        return " / ".join(number(figures[lane][name], digits, "", scale) for lane in LANES)

    yield table([{"group": name} | _gains(figures) for name, figures in groups])
    timings = [
        [
            name,
            both(figures, "tokens_per_second", 1),
            both(figures, "first_token_seconds", 2),
            both(figures, "median_gap_seconds", 0, 1000),
            both(figures, "p95_gap_seconds", 0, 1000),
            size_text(figures["peak_memory_bytes"] or 0),
        ]
        for name, figures in groups
    ]
    throughput = " / ".join(map(number, summary["overall"]["throughput"].values()))
    reused = sum(trial["speculative"]["reused"] for trial in summary["trials"])
    yield Table(
        [" / ".join(summary["lanes"]), "tokens/s", "first token, s", "median gap, ms", "p95 gap, ms", "peak memory"],
        timings,
        f"In all, prefill included, {summary['concurrency']} at once: {throughput} tokens a second."
        + f" {reused:,} prompt tokens came from the prefix cache." * bool(reused),
    )
    for name, peer in summary["overall"].get("peers", {}).items():
        waits, rates = peer["first_token_seconds"], peer["tokens_per_second"]
        yield Table(
            [name, "tokens/s", "first token, s"],
            [[how, number(rate), number(waits[how], 2)] for how, rate in rates.items()],
            f"Its best speculation is {peer['best_speculative']}, at {times(peer['own_gain'])} its plain decoder. Ours "
            f"over its best: plain {times(peer['plain_ratio'])}, "
            f"{summary['challenger']} {times(peer['speculative_ratio'])}, and "
            f"{times(peer['with_prompt_ratio'])} prefill included.",
        )


def comparison_tables(a: Saved, b: Saved) -> Iterator[Table]:
    ours, theirs = _compared(a.overall, a.rounds()), _compared(b.overall, b.rounds())
    for title, cells in ours.items():
        yield Table([title, "A", "B"], [[name, cell, theirs[title][name]] for name, cell in cells.items()])
    if len(shared := [name for name in a.groups if name in b.groups]) > 1:
        rows = []
        for name in shared:
            sides = [(each.groups[name], each.rounds(name)) for each in (a, b)]
            both = [(rounds.tokens, rounds.cost, figures.decode_speedup) for figures, rounds in sides]
            rows.append([name, *(f"{number(x, 2)} / {number(y, 2)}" for x, y in zip(*both, strict=True))])
        yield Table(["A / B", "tokens a round", "cost of a round", "decode speed-up"], rows)


def _gains(figures: dict[str, Any]) -> dict[str, Cell]:
    row: dict[str, Cell] = {
        "speed-up (95% interval)": _with_interval(figures["speedup"], figures["speedup_interval"]),
        "decode speed-up": _with_interval(figures["decode_speedup"], figures["decode_speedup_interval"]),
        "accepted": percent(figures["acceptance_rate"]),
        "tokens/pass": number(figures["tokens_per_pass"], 2),
        "identical": f"{figures['identical']} of {figures['prompts']}",
    }
    if "divergence" in figures:  # the lanes ran on different weights or kernels
        row |= {"KL divergence": number(figures["divergence"], 4), "same top token": f"{figures['same_top_token']:.1%}"}
    return row


def _compared(figures: Figures, rounds: Rounds) -> dict[str, dict[str, str]]:
    lanes = figures.autoregressive, figures.speculative
    return {
        "from the models and prompts": {
            "tokens a pass": number(figures.tokens_per_pass, 2),
            "tokens a round, after the first token": number(rounds.tokens, 2),
            "guesses accepted": percent(figures.acceptance_rate),
        },
        "from the machine": {
            "a round, ms": number(rounds.seconds, 1, scale=1000),
            "cost of a round, in the baseline's tokens": number(rounds.cost, 2),
            "first token, s (baseline / challenger)": " / ".join(number(x.first_token_seconds, 2) for x in lanes),
        },
        "from both": {
            "tokens/s (baseline / challenger)": " / ".join(number(lane.tokens_per_second) for lane in lanes),
            "decode speed-up": _with_interval(figures.decode_speedup, figures.decode_speedup_interval),
            "speed-up, prefill included": _with_interval(figures.speedup, figures.speedup_interval),
        },
    }


def _with_interval(speedup: float | None, interval: tuple[float, float] | None) -> str:
    return times(speedup) + (" ({:.2f}–{:.2f})".format(*interval) if interval else "")


def _inert(cell: Cell) -> Cell:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
