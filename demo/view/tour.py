"""The tour: four races, each adding one idea to the winner of the last, and a chart of what each idea bought.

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
from core.models.setup import Setup
from core.racing import metrics, noise
from core.racing.record import Record
from demo import assets
from demo.view import captions, plots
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
    idea: str

    @property
    def file(self) -> str:
        return f"tour/{self.name}.json"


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
        "That makes a slightly different model, which sometimes chooses another token.",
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
        "this machine. Where it can, the draft model also runs on our own fused kernels.",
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


@dataclass(frozen=True)
class Speeds:
    """Decode rates in a step's race, in tokens a second: without its idea, and with it."""

    before: float
    after: float
    standing: noise.Standing  # of the whole race, as its verdict has it
    recorded: bool  # or else raced by this server
    models: str
    machine: tuple[str, str]  # the target's name, and the hardware


@cache
def recording(lesson: Lesson) -> Record:
    return Record.from_json(assets.read(lesson.file))


def lesson_of(record: Record) -> Lesson | None:
    raced = _what_was_raced(record)
    return next((lesson for lesson in (*LESSONS, LOSS) if _what_was_raced(recording(lesson)) == raced), None)


def _what_was_raced(record: Record) -> tuple[object, ...]:
    settings = record.settings.model_dump(exclude={"max_new_tokens", "repetition_penalty"})  # the server's, the model's
    lanes = [(lane.contender, backend(lane.target or record.setup.target)) for lane in record.lanes]
    return record.messages, lanes, settings


def suits(lesson: Lesson, setup: Setup) -> bool:
    """Whether, on these models, the step's lanes would differ in its idea and in nothing else."""
    lanes = [lane.method for lane in recording(lesson).lanes]
    if backend(setup.target) == "fused" and not all(lane.precision for lane in lanes):
        return False  # the idea would be mixed up with a change of kernels
    if any(lane.precision for lane in lanes):
        return setup.target.precision.startswith("int") and not setup.came_converted
    return setup.draft is not None


def speeds(record: Record, recorded: bool) -> Speeds:
    before, after = (metrics.decode_rate([lane]) or 0 for lane in record.lanes)
    gain, machine = noise.of_race(record), (record.setup.target.name, hardware(record.setup))
    return Speeds(before, after, gain.standing if gain else "unclear", recorded, captions.models(record), machine)


def headline(lesson: Lesson, record: Record) -> str | None:
    """The verdict, in the name of the idea. None for a race that was stopped, or too short to have a decode rate."""
    result = speeds(record, recorded=False)
    if record.stopped or not (result.before and result.after):
        return None
    outcome = {"faster": "wins", "slower": "loses"}.get(result.standing, "makes no clear difference")
    said = f"{lesson.subject} {outcome}: {times(record.speedup)} as fast"
    if lesson == LOSS:
        tokens, cost = mean_round(record)
        return f"{said} (a round cost {cost:.1f} plain passes, and gave {tokens:.1f} tokens)"
    return f"{said} overall (after the first token: {number(result.before)} → {number(result.after)} tokens/s)"


def mean_round(record: Record) -> tuple[float, float]:
    """The tokens that one of the challenger's rounds gave, and what it cost in the baseline's passes."""
    plain, rounds = map(metrics.gaps, record.lanes)
    return (len(record.speculative.tokens) - 1) / len(rounds), statistics.mean(rounds) / statistics.mean(plain)


def chart(results: list[Speeds]) -> go.Figure:
    """Two bars for each step so far. Their label is on a line of its own, so that no width makes labels collide."""
    before, after = [each.before for each in results], [each.after for each in results]
    colours = [plots.REJECTED if each.standing == "slower" else plots.SPECULATIVE for each in results]
    bars = [
        go.Bar(name="Without the idea", x=before, marker_color=plots.PLAIN, offset=-0.2, width=0.18, orientation="h"),
        go.Bar(name="With it", x=after, marker_color=colours, offset=0, width=0.26, orientation="h"),
    ]
    figure = plots.figure(bars, "tokens a second, after the first", "", showlegend=False, margin={"l": 8, "t": 4})
    note = " (recorded)" * (len({each.recorded for each in results}) > 1)
    figures = [f": {number(each.before)} → <b>{number(each.after)}</b>{note * each.recorded}" for each in results]
    for row, (lesson, said) in enumerate(zip(LESSONS, [*figures, ": ?", *[""] * len(LESSONS)], strict=False)):
        place = {"x": 0, "y": row - 0.2, "xanchor": "left", "yanchor": "bottom"}
        figure.add_annotation(text=lesson.title + said, showarrow=False, opacity=1 if said else 0.45, **place)
    figure.update_xaxes(range=[0, 1.04 * max(before + after, default=10)])
    return figure.update_yaxes(range=[len(LESSONS) - 0.65, -0.75], visible=False)


def conclusion(results: list[Speeds]) -> str:
    said = [
        f"{lesson.subject} {'lost' if each.standing == 'slower' else 'gained nothing clear in'} its race."
        for lesson, each in zip(LESSONS, results, strict=True)
        if each.standing != "faster"
    ] or ["Every idea won its race."]
    if len({(each.recorded, each.machine) for each in results}) > 1:
        return " ".join([*said, "The steps come from different runs, so compare each only with its own grey bar."])
    if any(each.standing == "faster" and each.after <= last.after for last, each in pairwise(results)):
        said.append("Where a winner's bar is no longer than the one above, the machine's pace changed between races.")
    first, last = number(results[0].before), number(results[-1].after)
    where = "in the recordings" if results[0].recorded else "on this machine"
    return " ".join([f"From {first} to {last} tokens a second, {where}.", *said])


def small_print(results: list[Speeds]) -> str:
    said = ["Grey is the rate without a step's idea. Blue is the rate with it, or orange if it lost."] * bool(results)
    gains = json.loads(assets.read(BENCHMARK))
    said.append(
        f"The prompt is the middle one of the benchmark's {len(gains)}, not the best: speculation decoded it "
        f"{times(gains.get(recording(LESSONS[0]).prompt))} as fast there, and the median was "
        f"{times(statistics.median(gains.values()))}."
    )
    for (recorded, machine), steps in groupby(enumerate(results, 1), lambda step: (step[1].recorded, step[1].machine)):
        models = "; ".join(f"step {step}, {each.models}" for step, each in steps)
        said.append(f"{'Recorded' if recorded else 'Raced here'} ({machine[1]}): {models}.")
    if len(results) == len(LESSONS):
        said.append("For step 3 the paper reports {:.2f}–{:.2f}×, on its own models and machine.".format(*PUBLISHED))
    return " ".join(said)
