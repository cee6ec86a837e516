"""The charts of How it works."""

from typing import Any

import plotly.graph_objects as go

from core.racing import metrics
from core.settings import MAX_K
from demo.view.plots import PLAIN, REJECTED, SPECULATIVE, figure

HEIGHT = 320
DASHED = {"color": PLAIN, "dash": "dash"}
# Made up, for the token after "The cat sat on the": the target's probability, and the draft's.
EXAMPLE = {"mat": (0.45, 0.25), "sofa": (0.25, 0.15), "floor": (0.15, 0.35), "roof": (0.1, 0.1), "moon": (0.05, 0.15)}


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


def acceptance() -> go.Figure:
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
