"""A result as one offline page, to send to someone else."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import plotly.graph_objects as go
from jinja2 import Environment, StrictUndefined

from core.bench.conditions import Conditions, Flags
from core.bench.lab import EXPERIMENTS
from core.bench.study import Result
from core.prompts import NO_GROUP
from core.racing.contenders import CONTENDERS
from demo import assets
from demo.flags import repeat, without_paths
from demo.view import results, wording


def bench_report(summary: dict[str, Any], conditions: Conditions, flags: Flags, quote: bool) -> str:
    """`flags` are those that `conditions` lacks: where the prompts came from, and the contenders."""
    question = "Does speculation pay?" if flags.keys().isdisjoint({"baseline", "challenger"}) else "Which is faster?"
    return _page(
        ["bench"],
        conditions,
        flags,
        quote,
        results.bench_chart(summary),
        title="Speed and accuracy" if "divergence" in summary["overall"] else question,
        verdict=summary["conclusion"],
        tables=list(results.bench_tables(summary)),
        notes=summary["notes"],
        contenders={side: CONTENDERS[summary[side]] for side in ("baseline", "challenger")},
        names=summary["lanes"],
        trials=summary["trials"],
    )


def lab_report(result: Result, flags: Flags, quote: bool) -> str:
    hide, question = partial(without_paths, flags=result.conditions.flags), EXPERIMENTS[result.name]
    series = {
        name: [(hide(x) if isinstance(x, str) else x, y) for x, y in points]
        for name, points in result.chart.series.items()
    }
    return _page(
        ["lab", result.name],
        result.conditions,
        flags,
        quote,
        results.chart(replace(result.chart, series=series)).update_layout(height=400),
        title=question[0].upper() + question[1:],
        verdict=result.conclusion,
        tables=[results.table(result.rows)],
        notes=result.notes,
    )


def _page(words: list[str], conditions: Conditions, flags: Flags, quote: bool, chart: go.Figure, **parts: Any) -> str:
    jinja = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    jinja.filters |= {"without_paths": partial(without_paths, flags=conditions.flags), "count": wording.count}
    groups = Counter(prompt.group for prompt in conditions.prompts)
    return jinja.from_string(assets.read("html/report.html")).render(
        {"contenders": {}, "trials": []} | parts,
        conditions=conditions,
        hardware=wording.hardware(conditions.setup),
        file=flags.get("prompts"),
        groups={} if groups.keys() == {NO_GROUP} else groups,
        command=repeat(words, flags | conditions.flags, quote),
        quote=quote,
        chart=chart.to_plotly_json(),
        style=assets.read("css/report.css"),
        scripts=[assets.plotly_script(), assets.script("report.js")],
    )
