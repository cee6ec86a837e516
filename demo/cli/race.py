"""The `race`, `prepare` and `cache` commands."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

from rich.text import Text
from typer import Argument, Option

from core import Race, Record, Settings, UserError, machine
from core.conversation import Message, PromptLike, as_messages
from core.errors import Notice
from core.files import read_json
from core.models.loading import OPENVINO_VARIANT, variant
from core.models.pair import Pair
from core.models.spec import PairSpec
from core.models.store import conversions, measurements
from core.progress import Progress, Report, size_text
from core.racing import metrics
from core.racing.contenders import Duel
from demo.cli import terminal
from demo.cli.options import JsonFlag, decoding_flags, duel_flags, model_flags, read_prompt, with_flags
from demo.view import captions, wording
from demo.view.events import lane_table
from demo.view.verdict import verdict

REHEARSAL = "A train travels 120 km in 2 hours, then 90 km in 1 hour. What is its average speed? Think step by step."
BROWSER_MEMORY = 1.5e9  # a browser with the page and a slide show, roughly
MESSAGES_BYTES = 8_000_000
STYLES = {
    "target": "",
    "model": "blue",
    "lookup": "green",
    "grammar": "yellow",
    "correction": "bold red",
    "bonus": "magenta",
}


@with_flags(spec=model_flags, settings=decoding_flags, duel=duel_flags)
def race(
    spec: PairSpec,
    settings: Settings,
    duel: Duel,
    prompt: Annotated[str | None, Argument(help="The prompt, or - to read standard input.")] = None,
    messages: Annotated[Path | None, Option(help='A JSON list of {"role", "content"}, in place of a prompt.')] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run one race in the terminal."""
    if (prompt is None) == (messages is None):
        raise UserError('Give either a prompt, as in race "Why is the sky blue?", or --messages FILE.')
    conversation = _read_messages(messages) if messages else as_messages(read_prompt(prompt or ""), None, settings.raw)
    with terminal.showing_progress() as report:
        pair = terminal.load_models(spec, report)
        record = _run(pair, conversation, settings, duel, report)
    terminal.warn(*record.setup.notes[len(pair.setup.notes) :])  # what this conversation added
    if as_json:
        terminal.print_json(record.model_dump())
    else:
        print_race(record)


@with_flags(spec=model_flags)
def prepare(spec: PairSpec) -> None:
    """Download and convert the models ahead of time, then rehearse."""
    with terminal.showing_progress() as report:
        pair = terminal.load_models(spec, report)
        if pair.setup.target.kernels != "fused":  # the tour's `paper` lane must not convert a draft during a talk
            with suppress(UserError):  # OpenVINO can't convert every draft
                variant(pair, OPENVINO_VARIANT, report)
        record = _run(pair, REHEARSAL, Settings(max_new_tokens=64), duel_flags(), report)
    setup, spare = pair.setup, machine.available_memory()
    terminal.say(f"Ready, and no network is needed from now on: {wording.models(setup)}.", "bold")
    terminal.say(f"Machine:   {wording.hardware(setup)}")
    paths = ("Target:", setup.target, setup.path_reason), ("Draft:", setup.draft, setup.draft_path_reason)
    for role, model, why in paths:
        if model:
            terminal.say(Notice(f"{role:11}on {model.kernels} kernels, because ", why, "."))
    terminal.say(
        f"Rehearsal: speed-up {wording.times(record.speedup)}, decoding alone {wording.times(record.decode_speedup)}, "
        "on one math prompt. Other kinds of text gain less."
    )
    terminal.say(f"Texts:     {verdict(record).sameness}")
    terminal.say(f"Memory:    {size_text(machine.peak_memory())} at the peak, and {size_text(spare)} to spare.")
    if spare < BROWSER_MEMORY:
        terminal.warn("That leaves little for a browser and slides. Close other programs, or use --pair quick.")


def cache(
    remove: Annotated[str | None, Option(help="Remove the conversion of this name, or all.")] = None,
    remeasure: Annotated[bool, Option("--remeasure", help="Forget what was measured of this machine.")] = False,
) -> None:
    """List or remove the cached conversions."""
    entries = conversions.entries()
    if remove is not None:
        doomed = [entry for entry in entries if remove in ("all", entry.folder.name, entry.manifest.get("source"))]
        if not doomed and remove != "all":
            raise UserError(f"No cached conversion is called {remove!r}. Run `cache` alone to see their names.")
        for entry in doomed:
            entry.remove()
            terminal.say(f"Removed {entry.folder.name}")
        if remove == "all":
            conversions.remove_compiled()
    elif remeasure:
        measurements.forget_measurements()
        terminal.say("The next start measures this machine again.")
    else:
        rows = [[each.folder.name, each.manifest.get("source", "unfinished"), size_text(each.size)] for each in entries]
        terminal.print_table(["name", "made from", "size"], rows)
        terminal.say(f"{size_text(sum(entry.size for entry in entries))} in {conversions.store_root()}")


def print_race(record: Record) -> None:
    terminal.say(captions.about(record), "dim")
    if not record.identical:
        terminal.say(f"\n{record.autoregressive.method.label}", "bold")
        terminal.say(record.autoregressive.text)
    terminal.say("\nBoth lanes" if record.identical else f"\n{record.speculative.method.label}", "bold")
    pieces = (terminal.plain(token.text, STYLES.get(token.origin, "cyan")) for token in record.speculative.tokens)
    terminal.out.print(Text.assemble(*pieces), soft_wrap=True)
    if terminal.out.is_terminal:
        terminal.out.print(Text("  ").join(Text(origin, style) for origin, style in STYLES.items()))
    terminal.say("")
    header, *rows = lane_table(record)
    rates = [wording.number(metrics.decode_rate([lane])) for lane in record.lanes]
    terminal.print_table(header, [["Tokens a second", *rates], *rows])
    result = verdict(record)
    terminal.say(f"\n{result.headline}. {result.sameness}", "bold")
    terminal.say("\n".join(filter(None, (result.caveat, result.explanation))))


def _read_messages(file: Path) -> tuple[Message, ...]:
    advice = 'Save a JSON list such as [{"role": "user", "content": "Hi"}].'
    turns = read_json(file, MESSAGES_BYTES, advice)
    turns = turns.get("messages") if isinstance(turns, dict) else turns  # a saved request, or a saved race
    if not isinstance(turns, list):
        raise UserError(f"{file} holds no list of messages. {advice}")
    return as_messages(turns)


def _run(pair: Pair, prompt: PromptLike, settings: Settings, duel: Duel, report: Report) -> Record:
    counts = {"autoregressive": 0, "speculative": 0}
    with Race(pair, prompt, settings, **duel._asdict(), owner=None, report=report) as running:
        with suppress(KeyboardInterrupt):  # Ctrl-C is the terminal's Stop
            for lane, step in running:
                counts[lane] += len(step.tokens)
                said = ", ".join(f"{name} {count}" for name, count in zip(duel, counts.values(), strict=True))
                report(Progress(f"Racing, in tokens: {said}", min(counts.values()) / settings.max_new_tokens))
        return running.record()
