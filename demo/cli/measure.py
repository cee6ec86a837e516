"""The `bench`, `lab` and `compare` commands."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, NamedTuple

from typer import Argument, Option

from core import Settings, UserError
from core.bench import bench as benchmark
from core.bench import compare as comparison
from core.bench.conditions import Flags
from core.bench.lab import EXPERIMENTS, check_experiment, run_experiment
from core.bench.peers import parse_peers
from core.bench.study import Study
from core.engine.batch import MAX_REQUESTS
from core.models.spec import PairSpec
from core.prompts import Prompt, read_prompts
from core.racing.contenders import Duel
from demo.assets import ASSETS
from demo.cli import options, terminal
from demo.cli.options import FieldFlag, JsonFlag, OutputOption, PromptOption, with_flags
from demo.view import results, wording
from demo.view.report import bench_report, lab_report

HtmlFlag = Annotated[Path | None, OutputOption(help="Also write a report to this file: one offline page.")]
QuoteFlag = Annotated[bool, OutputOption("--quote", help="Let the report quote the prompts and the system message.")]


class Chosen(NamedTuple):
    prompts: list[Prompt]
    flags: Flags  # that chose them


def prompt_flags(
    prompts: Annotated[Path | None, PromptOption(help="A text, JSON, CSV or Parquet file. By default, ours.")] = None,
    field: FieldFlag = None,
    limit: Annotated[int | None, PromptOption(min=1, help="Use only the first N prompts.")] = None,
) -> Chosen:
    if field and not prompts:
        raise UserError("--field names a field of your own file. Give that with --prompts.")
    found = options.read_and_describe(prompts, field) if prompts else read_prompts(ASSETS / "prompts.jsonl")
    return Chosen(found[:limit], {"prompts": prompts, "field": field, "limit": limit})


@with_flags(chosen=prompt_flags, spec=options.model_flags, settings=options.decoding_flags, duel=options.duel_flags)
def bench(
    chosen: Chosen,
    spec: PairSpec,
    settings: Settings,
    duel: Duel,
    peers: Annotated[str, Option(help="Other engines to time too: genai,transformers.")] = "",
    concurrency: Annotated[int, Option(min=1, max=MAX_REQUESTS, help="Requests at once, in one batch.")] = 1,
    warm: Annotated[bool, Option("--warm", help="Keep the prefix cache between prompts.")] = False,
    html: HtmlFlag = None,
    quote: QuoteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Race many prompts, and say whether speculation pays."""
    names = parse_peers(peers)
    if names and (duel.baseline != "plain" or concurrency > 1 or settings.schema is not None):
        raise UserError("With --peers, leave out --baseline, --concurrency and --schema.")
    _check_outputs(chosen, quote, html)
    with terminal.showing_progress() as report:
        pair = terminal.load_models(spec, report)
        study = Study(pair, chosen.prompts, settings, report, peers=names, concurrency=concurrency, warm=warm)
        summary = benchmark.run(study, duel)
    if as_json:
        terminal.print_json(summary)
    else:
        terminal.say(f"{wording.models(pair.setup)} · {wording.hardware(pair.setup)}\n", "dim")
        _print(results.bench_tables(summary), summary["conclusion"])
    terminal.warn(*summary["notes"])
    if html:
        flags = chosen.flags | ({} if duel == Duel() else duel._asdict())
        terminal.write_file(html, bench_report(summary, study.conditions, flags, quote))


@with_flags(chosen=prompt_flags, spec=options.model_flags, settings=options.decoding_flags)
def lab(
    name: Annotated[str, Argument(help="; ".join(f"{name}: {question}" for name, question in EXPERIMENTS.items()))],
    chosen: Chosen,
    spec: PairSpec,
    settings: Settings,
    peers: Annotated[str, Option(help="For batch, genai adds its continuous batching.")] = "",
    drafts: Annotated[list[str] | None, Option(help="For drafts, the Hub ids or folders to rank: A,B.")] = None,
    csv: Annotated[Path | None, OutputOption(help="Also write the table to this file.")] = None,
    html: HtmlFlag = None,
    quote: QuoteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Run one experiment on your models, prompts and machine."""
    check_experiment(name)
    names = parse_peers(peers)
    if names and (name, names, settings.schema) != ("batch", ("genai",), None):
        raise UserError(
            "In the lab, only `batch` takes a peer, only genai, and with no schema. Use `bench` for the others."
        )
    others = tuple(draft.strip() for given in drafts or [] for draft in given.split(",") if draft.strip())
    if others and name != "drafts":
        raise UserError("Only `lab drafts` takes --drafts. For this experiment, give one with --draft.")
    _check_outputs(chosen, quote, html, csv)
    with terminal.showing_progress() as report:
        pair = terminal.load_models(spec, report, suggest_draft=not others)
        result = run_experiment(name, Study(pair, chosen.prompts, settings, report, peers=names, drafts=others))
    if as_json:
        found = {key: value for key, value in vars(result).items() if key != "conditions"}
        terminal.print_json(found | {"chart": asdict(result.chart)} | result.conditions.as_json())
    else:
        _print([results.table(result.rows)], result.conclusion)
    terminal.warn(*result.notes)
    if csv:
        terminal.write_file(csv, results.csv_text(result.rows))
    if html:
        terminal.write_file(html, lab_report(result, chosen.flags, quote))


def compare(
    first: Annotated[Path, Argument(metavar="A.json", help="What `bench --json` printed.")],
    second: Annotated[Path, Argument(metavar="B.json", help="The same, from another run.")],
) -> None:
    """Set two results of bench side by side."""
    a, b = comparison.Saved.read(first), comparison.Saved.read(second)
    for name, file, saved in (("A", first, a), ("B", second, b)):
        terminal.say(f"{name}: {file} · {wording.models(saved.setup)} · {wording.hardware(saved.setup)}", "dim")
    differences = comparison.differences(a, b)
    for kind, found in differences.items():
        if found:
            terminal.say("\n  ".join([f"They differ in their {kind}:", *found]), "yellow")
    if same := [kind for kind, found in differences.items() if not found]:
        terminal.say(f"The same in both: {', '.join(same)}.")
    terminal.say("")
    _print(results.comparison_tables(a, b), comparison.conclude(a, b))
    terminal.warn(*comparison.cautions(a, b))


def _check_outputs(chosen: Chosen, quote: bool, html: Path | None, csv: Path | None = None) -> None:
    if quote and not html:
        raise UserError("--quote is for a report. Add --html FILE.")
    taken = {chosen.flags["prompts"].resolve()} if chosen.flags["prompts"] else set()
    for file in filter(None, (html, csv)):
        terminal.check_writable(file)
        if file.resolve() in taken:
            raise UserError(f"{file} is given twice, and would be overwritten. Choose another path.")
        taken.add(file.resolve())


def _print(tables: Iterable[results.Table], conclusion: str) -> None:
    for table in tables:
        terminal.print_table(table.header, table.rows)
        terminal.say(table.footer and f"{table.footer}\n")
    terminal.say(conclusion, "bold")
