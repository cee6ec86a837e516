"""What the player is sent: a start, each step once, and an end. Live races and replays use the same."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from core.progress import size_text
from core.racing import metrics
from core.racing.record import Record
from core.racing.steps import Lane, Step
from demo.view import captions, narration, plots, tour, wording
from demo.view.verdict import verdict

Event = Mapping[str, Any]  # as JSON has it

LANES = ("autoregressive", "speculative")  # the record's names for the baseline and the challenger
BUDGET_SECONDS = 0.1  # for each token: about as fast as people read


def start_event(record: Record, recording: str | None = None) -> Event:
    lesson, before = tour.lesson_of(record), captions.earlier(record)
    said = [(message.role, message.content) for message in before]
    return {
        "type": "start",
        "prompt": record.prompt,
        "prompt_tokens": record.prompt_tokens,
        "max_new_tokens": record.settings.max_new_tokens,
        "about": captions.about(record),
        "lanes": {
            name: {"label": label, "about": lane.method.about, "guesses": lane.method.drafts}
            for name, label, lane in zip(LANES, lane_labels(record), record.lanes, strict=True)
        },
        "earlier": {"summary": captions.summary(before), "messages": said} if before else None,
        "recording": recording,  # its label, unless the race is live
        "duel": (lesson.title, lesson.idea) if lesson else None,  # if it is one of the tour's races
    }


def step_event(lane: str, step: Step, race: Record, last: bool) -> Event:
    """Of `race`, only what is known at its start is read."""
    contender = race.lanes[LANES.index(lane)].method
    settings = contender.settings(race.settings)
    return {
        "type": "step",
        "lane": lane,
        "last": last,
        "step": step.model_dump(exclude_defaults=True),
        # A sentence on each token, on each guess, and on each stage of the stepper.
        "tokens": [narration.about_token(step, place, settings) for place in range(len(step.tokens))],
        "guesses": [narration.about_guess(step, place, settings) for place in range(len(step.guesses))],
        "walk": narration.walk(step, race.setup) if contender.drafts and step.kind == "round" else None,
    }


def end_event(record: Record, until: float | None = None) -> Event:
    """`until` is the clock at which Stop cut the race."""
    result, lesson = verdict(record), tour.lesson_of(record)
    charts = {"positions": plots.acceptance_by_depth(record), "time": plots.time_spent(record, lane_labels(record))}
    return {
        "type": "end",
        "record": record.model_dump(exclude={lane: {"steps"} for lane in LANES}),  # the player has the steps already
        "verdict": asdict(result) | {"headline": (lesson and tour.headline(lesson, record)) or result.headline},
        "difference": metrics.first_difference(*record.lanes),
        "table": lane_table(record),
        "charts": {name: chart.to_plotly_json() for name, chart in charts.items()},
        "row": captions.row(record),  # in the table of races
        "seconds": metrics.waits(record.lanes),  # each lane's clock at the last token that both reached
        "mark": plots.mark(record),
    } | ({} if until is None else {"until": until})


def replay_events(record: Record, recording: str | None = None) -> list[Event]:
    steps = [
        step_event(name, step, record, step is lane.steps[-1] and lane.finish_reason != "stopped")
        for name, lane in zip(LANES, record.lanes, strict=True)
        for step in lane.steps
    ]
    return [start_event(record, recording or captions.recording_label(record)), *steps, end_event(record)]


def tour_event(races: list[Record]) -> Event:
    """What the tour shows after these steps' races: their chart, and the next step's idea or the conclusion."""
    ahead = tour.LESSONS[len(races) :]
    said = (ahead[0].title, ahead[0].idea) if ahead else (tour.SUM_UP, tour.conclusion(races))
    chart = tour.chart(races).to_plotly_json()
    return {"type": "chart", "duel": said, "chart": chart, "text": tour.small_print(races)}


def lane_labels(record: Record) -> list[str]:
    """What heads each lane's pane, plots and column."""
    lesson = tour.lesson_of(record)
    return [*map(wording.capital, lesson.lanes if lesson else wording.names(record))]


def lane_table(record: Record) -> list[list[str]]:
    def column(lane: Lane) -> dict[str, str]:
        ran_on = lane.target or record.setup.target, lane.draft or record.setup.draft
        cache = metrics.cache_bytes(lane, *(model.cache_bytes_per_token if model else 0 for model in ran_on))
        cpu = metrics.ratio(sum(step.cpu_seconds for step in lane.steps), len(lane.token_ids))
        return {
            "Tokens": f"{len(lane.token_ids):,}",
            "Passes of the target": f"{lane.target_passes:,}",
            "Time to first token": wording.number(metrics.first_token_seconds(lane), 2, "s"),
            "Mean time per token": _against_budget(metrics.ratio(1, metrics.decode_rate([lane]))),
            "Longest gap": _against_budget(max(metrics.gaps(lane), default=None)),
            "CPU-seconds per token": wording.number(cpu, 3),
            "KV cache memory": size_text(cache) if cache >= 1e6 else f"{cache / 1e3:.0f} kB",
        }

    plain, speculative = map(column, record.lanes)
    return [["Figure", *lane_labels(record)], *([name, plain[name], speculative[name]] for name in plain)]


def _against_budget(seconds: float | None) -> str:
    if seconds is None:
        return wording.MISSING
    return f"{wording.number(seconds, 0, 'ms', 1000)} ({'within' if seconds <= BUDGET_SECONDS else 'over'} 100 ms)"
