"""Pages that hold the player without Gradio: the exported file, the recorded tour and the watch page."""

import html
import json
from functools import cache
from string import Template
from typing import Any

from core.racing.record import Record
from demo import assets
from demo.view import captions, plots, tour
from demo.view.events import replay_events, tour_event

TITLE = "Draftrace"


@cache
def player_markup() -> str:
    origins = plots.DRAFTER_NAMES | {"correction": "correction", "bonus": "bonus"}
    return Template(assets.read("html/player.html")).substitute(
        charts=html.escape(json.dumps(plots.live_charts())), origins=html.escape(json.dumps(origins))
    )


def export_html(records: list[Record], title: str | None = None) -> str:
    """One file that replays these races with no network."""
    steps = []
    for number, record in enumerate(records, 1):
        prompt, _, duel, *_, settings, models = captions.row(record)
        note = f"{duel} · {models} · {settings}"
        steps.append({"title": f"{number}. {prompt}", "note": note, "events": replay_events(record)})
    return _page("export.js", title, steps, assets.plotly_script())


def tour_html(title: str | None = None) -> str:
    """The recorded tour as one file, such as a Static Space serves."""
    steps: list[dict[str, Any]] = [
        {"title": lesson.title, "note": "", "events": replay_events(tour.recording(lesson))}
        for lesson in (*tour.LESSONS, tour.LOSS)
    ]
    summary = tour_event([*map(tour.recording, tour.LESSONS)])
    steps.insert(len(tour.LESSONS), {"title": tour.SUM_UP, "note": "", "events": [summary]})
    return _page("export.js", title, steps, assets.plotly_script())


def watch_html(title: str | None = None) -> str:
    return _page("watch.js", title, [], "")


def _page(entry: str, title: str | None, steps: list[Any], plotly: str) -> str:
    return Template(assets.read("html/standalone.html")).substitute(
        title=html.escape(title or TITLE),
        style=assets.style("standalone.css"),
        player=player_markup(),
        data=json.dumps(steps).replace("<", "\\u003c"),  # no text can close the element
        plotly=plotly,
        script=assets.script(entry),
    )
