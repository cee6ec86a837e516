"""The tour: five races, each adding one idea to the winner of the last, and a chart of what each idea bought.

A step's recording says what is raced: the prompt, the contenders and the settings. `scripts/recordings.py` makes them.
Every figure that is said of a race comes from its record.
"""

import json
import statistics
from dataclasses import dataclass
from functools import cache
from itertools import groupby, pairwise

import plotly.graph_objects as go

from core.bench.paper import PUBLISHED
from core.models.loading import FUSED_VARIANT
from core.models.setup import Setup
from core.racing import metrics, noise
from core.racing.record import Record
from demo import assets
from demo.view import plots
from demo.view.wording import backend, hardware, number, times

SUM_UP = "Sum up"
BENCHMARK = "tour/benchmark.json"  # the gain on each of the benchmark's prompts, from which the tour's was chosen


@dataclass(frozen=True)
class Lesson:
    """A step of the tour."""

    name: str
    title: str
    lanes: tuple[str, str]  # named for what tells them apart in this race
    subject: str  # of the verdict
    text: str  # its idea; any fields in braces are figures of its recording

    @property
    def file(self) -> str:
        return f"tour/{self.name}.json"

    @property
    def idea(self) -> str:
        race = recording(self)
        tokens = len(race.autoregressive.tokens)
        return self.text.format(same=round((race.same_top_token or 0) * tokens), tokens=tokens)


LESSONS = (
    Lesson(
        "cache",
        "1. KV cache",
        ("No cache", "KV cache"),
        "The KV cache",
        "A model generates one token in each forward pass. Without a cache, every pass recomputes the whole text. "
        "The KV cache keeps the earlier tokens' keys and values, so that a pass computes only the newest token.",
    ),
    Lesson(
        "quantization",
        "2. Quantization",
        ("Unquantized", "Quantized"),
        "Quantization",
        "A forward pass spends most of its time reading weights from memory, so we round them to fewer bits. "
        "That makes a slightly different model: in the recorded race, it had the same first choice as the original "
        "for {same} of {tokens} tokens.",
    ),
    Lesson(
        "paper",
        "3. Speculation",
        ("Plain decoding", "The paper's speculation"),
        "The paper's speculation",
        "One forward pass can verify several tokens. So a small draft model guesses five, and the large target "
        "model keeps those that it would have generated itself. The text stays the same.",
    ),
    Lesson(
        "ours",
        "4. Smarter guessing",
        ("The paper's speculation", "Smarter guessing"),
        "Smarter guessing",
        "One wrong guess wastes all that follow it. So we draft a tree with second choices, sized to what pays on "
        "this machine. The draft model also gets faster kernels.",
    ),
    Lesson(
        "fused",
        "5. Fused kernels",
        ("Target on OpenVINO", "Target on fused kernels"),
        "The fused pass",
        "A general runtime runs a forward pass as hundreds of separate operations. Our fused pass compiles the whole "
        "target into one function for this CPU, which is faster but rounds differently, so the text can change.",
    ),
)
LOSS = Lesson(
    "loss",
    "When speculation loses",
    ("Plain decoding", "A long, fixed draft"),
    "A long, fixed draft",
    "Sampled, creative text is hard to guess, and here the draft is made to guess far ahead all the same. "
    "Every guess is paid for, and all after the first wrong one are thrown away.",
)


@cache
def recording(lesson: Lesson) -> Record:
    return Record.from_json(assets.read(lesson.file))


def lesson_of(record: Record) -> Lesson | None:
    def raced(race: Record) -> tuple[object, ...]:
        settings = race.settings.model_dump(exclude={"max_new_tokens", "repetition_penalty"})  # the server's or model's
        return race.messages, settings, [(x.contender, backend(x.target or race.setup.target)) for x in race.lanes]

    return next((lesson for lesson in (*LESSONS, LOSS) if raced(recording(lesson)) == raced(record)), None)


def suits(lesson: Lesson, setup: Setup) -> bool:
    """Whether, on these models, the step's lanes would differ in its idea and in nothing else."""
    lanes = [lane.method for lane in recording(lesson).lanes]
    if backend(setup.target) == "fused" and not all(lane.precision for lane in lanes):
        return False  # the idea would be mixed up with a change of kernels
    if any(lane.precision for lane in lanes):
        return setup.target.precision.startswith("int") and not setup.came_converted
    return setup.draft is not None and (setup.can_fuse or all(lane.variant != FUSED_VARIANT for lane in lanes))


def headline(lesson: Lesson, record: Record) -> str | None:
    """The verdict, in the name of the idea. None for a race that was stopped, or too short to have a decode rate."""
    before, after = _rates(record)
    if record.stopped or not (before and after):
        return None
    outcome = {"faster": "wins", "slower": "loses"}.get(_standing(record), "makes no clear difference")
    said = f"{lesson.subject} {outcome}: {times(record.speedup)} as fast"
    if lesson == LOSS:
        tokens, cost = mean_round(record)
        return f"{said} (a round cost {cost:.1f} plain passes, and gave {tokens:.1f} tokens)"
    return f"{said} overall (decoding alone: {number(before)} → {number(after)} tokens/s)"


def mean_round(record: Record) -> tuple[float, float]:
    """The tokens that one of the challenger's rounds gave, and what it cost in the baseline's passes."""
    plain, rounds = map(metrics.gaps, record.lanes)
    return (len(record.speculative.tokens) - 1) / len(rounds), statistics.mean(rounds) / statistics.mean(plain)


def chart(races: list[Record]) -> go.Figure:
    """Two bars for each step so far. Their label is on a line of its own, so that no width makes labels collide."""
    before, after = ([_rates(race)[lane] for race in races] for lane in (0, 1))
    colours = [plots.REJECTED if _standing(race) == "slower" else plots.SPECULATIVE for race in races]
    bars = [
        go.Bar(name="Without the idea", x=before, marker_color=plots.PLAIN, offset=-0.2, width=0.18, orientation="h"),
        go.Bar(name="With it", x=after, marker_color=colours, offset=0, width=0.26, orientation="h"),
    ]
    figure = plots.figure(bars, "tokens a second, after the first", "", showlegend=False, margin={"l": 8, "t": 4})
    figures = [f": {number(without)} → <b>{number(with_it)}</b>" for without, with_it in map(_rates, races)]
    for row, (lesson, said) in enumerate(zip(LESSONS, [*figures, ": ?", *[""] * len(LESSONS)], strict=False)):
        said += " (recorded)" * (row < len(races) and _is_recorded(races[row]) and not all(map(_is_recorded, races)))
        place = {"x": 0, "y": row - 0.2, "xanchor": "left", "yanchor": "bottom"}
        figure.add_annotation(text=lesson.title + said, showarrow=False, opacity=1 if said else 0.45, **place)
    figure.update_xaxes(range=[0, 1.04 * max(before + after, default=10)])
    return figure.update_yaxes(range=[len(LESSONS) - 0.65, -0.75], visible=False)


def conclusion(races: list[Record]) -> str:
    said = [
        f"{lesson.subject} {'lost' if standing == 'slower' else 'gained nothing clear in'} its race."
        for lesson, standing in zip(LESSONS, map(_standing, races), strict=True)
        if standing != "faster"
    ] or ["Every idea won its race."]
    if len(set(map(_source, races))) > 1:
        return " ".join([*said, "The steps come from different runs, so compare each only with its own grey bar."])
    if any(_standing(race) == "faster" and _rates(race)[1] <= _rates(last)[1] for last, race in pairwise(races)):
        said.append("Where a winner's bar is no longer than the one above, the machine's pace changed between races.")
    first, last = number(_rates(races[0])[0]), number(_rates(races[-1])[1])
    where = "in the recordings" if _is_recorded(races[0]) else "on this machine"
    return " ".join([f"From {first} to {last} tokens a second, {where}.", *said])


def small_print(races: list[Record]) -> str:
    said = ["Grey is the rate without a step's idea. Blue is the rate with it, or orange if it lost."] * bool(races)
    gains = json.loads(assets.read(BENCHMARK))
    said.append(
        f"The prompt is the middle one of the benchmark's {len(gains)}, not the best: speculation decoded it "
        f"{times(gains.get(recording(LESSONS[0]).prompt))} as fast there, and the median was "
        f"{times(statistics.median(gains.values()))}."
    )
    for source, steps in groupby(enumerate(races, 1), lambda step: _source(step[1])):
        ran = ", ".join(f"step {step} at {_precisions(race)}" for step, race in steps)
        said.append(f"{source}: {ran}.")
    if len(races) == len(LESSONS):
        said.append("For step 3 the paper reports {:.2f}–{:.2f}×, on its own models and machine.".format(*PUBLISHED))
    return " ".join(said)


def _rates(race: Record) -> list[float]:
    """The decode rate without the step's idea, and with it."""
    return [metrics.decode_rate([lane]) or 0 for lane in race.lanes]


def _standing(race: Record) -> noise.Standing:
    return gain.standing if (gain := noise.of_race(race)) else "unclear"


def _is_recorded(race: Record) -> bool:
    return any(race is recording(lesson) for lesson in LESSONS)


def _source(race: Record) -> str:
    target = race.setup.target.name.rsplit("/", 1)[-1]
    return f"{'Recorded' if _is_recorded(race) else 'Raced here'} with {target} ({hardware(race.setup)})"


def _precisions(race: Record) -> str:
    return " vs ".join(dict.fromkeys((lane.target or race.setup.target).precision.upper() for lane in race.lanes))
