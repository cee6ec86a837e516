"""The flags that several commands share."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from click.types import StringParamType
from typer import Option

from core import Settings, UserError
from core.decoding.schema import json_rule
from core.decoding.settings import unescape_stop
from core.models.spec import AUTO_DRAFT, DRAFT_KERNELS, KERNELS, PRESETS, PairSpec, choose_models
from core.progress import size_text
from core.prompts import Prompt, PromptFile, read_text
from core.racing.contenders import BASELINE, CHALLENGER, CONTENDERS, Duel, contender
from core.settings import drafter_names
from demo.cli import terminal
from demo.flags import as_variable

SPEC, DEFAULT = PairSpec(), Settings()
INPUT_BYTES = 64_000_000  # more than any context holds
Command = Callable[..., None]


class Lines(StringParamType):
    """A repeated flag's variable holds one value a line, as the page's box does. Click would split it at spaces."""

    def split_envvar_value(self, rv: str) -> list[str]:
        return list(filter(None, rv.split("\n"))) or [rv]


def flag(name: str, panel: str, text: str, switch: bool = False, **options: Any) -> Any:
    """An option that the environment variable DRAFTRACE_NAME also sets."""
    options |= {"rich_help_panel": panel, "show_default": not switch, "show_envvar": False}
    return Option(f"--{name}", help=text, envvar=as_variable(name), **options)


def model_flags(
    pair: Annotated[str | None, flag("pair", "Models", f"A preset: {', '.join(PRESETS)}.")] = None,
    target: Annotated[str | None, flag("target", "Models", "The target model: a Hub id or a folder.")] = None,
    draft: Annotated[str | None, flag("draft", "Models", "The draft model, auto, or none for lookup.")] = None,
    precision: Annotated[str, flag("precision", "Models", "int8, int4, fp16 or fp32.")] = SPEC.precision,
    draft_precision: Annotated[str | None, flag("draft-precision", "Models", "If not the target's.")] = None,
    device: Annotated[str, flag("device", "Models", "CPU, or a GPU that OpenVINO lists.")] = SPEC.device,
    threads: Annotated[int | None, flag("threads", "Models", "By default, OpenVINO chooses.")] = None,
    max_context: Annotated[int, flag("max-context", "Models", "Tokens of prompt and answer.")] = SPEC.max_context,
    kernels: Annotated[str, flag("kernels", "Models", f"The target's: {', '.join(KERNELS)}.")] = SPEC.kernels,
    draft_kernels: Annotated[str, flag("draft-kernels", "Models", f"{', '.join(DRAFT_KERNELS)}.")] = "auto",
    trust_remote_code: Annotated[bool, flag("trust-remote-code", "Models", "Run a model's own code.", True)] = False,
    no_memory_check: Annotated[bool, flag("no-memory-check", "Models", "Load what may not fit.", True)] = False,
) -> PairSpec:
    models = choose_models(pair, target, draft)
    spec = PairSpec(*models, precision, draft_precision, device, threads, max_context, kernels, trust_remote_code)
    spec = replace(spec, check_memory=not no_memory_check, draft_kernels=draft_kernels)
    if spec.draft == AUTO_DRAFT:
        from core.models.store.prepare import choose_draft  # slow to import

        spec = choose_draft(spec, lambda said: terminal.warn(said.message))
    return spec


fast_model_flags = functools.partial(model_flags, kernels="fused")  # for commands that only answer, and race nothing


def decoding_flags(
    max_new_tokens: Annotated[
        int, flag("max-new-tokens", "Decoding", "The most tokens to generate.")
    ] = DEFAULT.max_new_tokens,
    temperature: Annotated[float, flag("temperature", "Sampling", "0 is greedy.")] = DEFAULT.temperature,
    top_p: Annotated[float, flag("top-p", "Sampling", "1 is off.")] = DEFAULT.top_p,
    top_k: Annotated[int, flag("top-k", "Sampling", "0 is off.")] = DEFAULT.top_k,
    repetition_penalty: Annotated[
        float | None, flag("repetition-penalty", "Sampling", "1 is off. By default, the model's own.")
    ] = None,
    seed: Annotated[int, flag("seed", "Sampling", "The same seed gives the same text. -1 draws one.")] = DEFAULT.seed,
    k: Annotated[str, flag("k", "Speculation", "Draft tokens a round: 1 to 16, or auto.")] = "auto",
    drafter: Annotated[str, flag("drafter", "Speculation", f"One of {', '.join(drafter_names())}.")] = DEFAULT.drafter,
    rule: Annotated[str, flag("rule", "Speculation", "Sampling: coupled or rejection.")] = DEFAULT.rule,
    raw: Annotated[bool, flag("raw", "Decoding", "Continue the text, with no chat template.", True)] = False,
    shape: Annotated[str, flag("shape", "Speculation", "Of the draft: auto (a tree) or chain.")] = DEFAULT.shape,
    system: Annotated[str | None, flag("system", "Decoding", "A system message, if there is none.")] = None,
    stop: Annotated[
        list[str] | None,
        flag("stop", "Decoding", r"End before this text; \n is a line break. Repeat it for more.", click_type=Lines()),
    ] = None,
    think: Annotated[bool, flag("think", "Decoding", "Let a reasoning model think first.", True)] = False,
    logprobs: Annotated[int | None, flag("logprobs", "Decoding", "Record log probabilities, with the top N.")] = None,
    prediction: Annotated[str, flag("prediction", "Speculation", "A predicted output, to draft from.")] = "",
    prediction_file: Annotated[Path | None, flag("prediction-file", "Speculation", "Read that from a file.")] = None,
    schema: Annotated[Path | None, flag("schema", "Decoding", "A JSON Schema file that answers satisfy.")] = None,
    no_exact: Annotated[bool, flag("no-exact", "Speculation", "Give up bit-identical logits.", True)] = False,
) -> Settings:
    stop = [unescape_stop(text) for text in stop or []]
    if prediction_file:
        if prediction:
            raise UserError("Give --prediction or --prediction-file, not both.")
        prediction = read_text(prediction_file)
    values = locals() | {"schema": schema and read_text(schema)}
    del values["prediction_file"]
    settings = Settings.parse(exact=not values.pop("no_exact"), **values)
    if schema and settings.schema is None:
        raise UserError(f"{schema} is empty. Save a JSON Schema in it.")
    if settings.schema is not None:
        json_rule(settings.schema)  # one that can't be enforced is refused before the models load
    return settings


def duel_flags(
    baseline: Annotated[str, flag("baseline", "Duel", f"The first lane: {', '.join(CONTENDERS)}.")] = BASELINE,
    challenger: Annotated[str, flag("challenger", "Duel", "The second lane, from the same list.")] = CHALLENGER,
) -> Duel:
    return Duel(contender(baseline).name, contender(challenger).name)


PromptOption, OutputOption = (functools.partial(Option, rich_help_panel=name) for name in ("Prompts", "Output"))
FieldFlag = Annotated[str | None, PromptOption(help="The file's field that holds the prompt; A,B joins several.")]


def read_prompt(typed: str) -> str:
    if typed != "-":
        return typed
    if len(content := sys.stdin.buffer.read(INPUT_BYTES + 1)) > INPUT_BYTES:
        raise UserError(f"Standard input is larger than {size_text(INPUT_BYTES)}. Shorten the prompt.")
    return content.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")


def read_and_describe(file: Path, field: str | None) -> list[Prompt]:
    """Say how a person's file was read, before the minutes that are spent on it."""
    read = PromptFile.read(file, field)
    terminal.err.print(terminal.plain(read.note), soft_wrap=True)
    return read.prompts


JsonFlag = Annotated[bool, OutputOption("--json", help="Print JSON.")]


def with_flags(**groups: Callable[..., Any]) -> Callable[[Command], Command]:
    """Give a command each group's flags, and hand it what the group makes of them under the keyword."""

    def decorate(command: Command) -> Command:
        flags = {name: inspect.signature(group).parameters for name, group in groups.items()}
        own = [each for each in inspect.signature(command).parameters.values() if each.name not in groups]
        parameters = [*own, *(each for group in flags.values() for each in group.values())]

        @functools.wraps(command)
        def run(**values: Any) -> None:
            made = {name: group(**{flag: values.pop(flag) for flag in flags[name]}) for name, group in groups.items()}
            command(**values, **made)

        keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
        run.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
