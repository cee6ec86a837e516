"""The `run` command: answers, with no race.

Each line of its output begins with its row's id, and a digest of all that decides its answer. So the file itself tells
which rows are done, and whether it belongs to this job at all.
"""

import hashlib
import json
import sys
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from click import get_current_context
from filelock import lock_descriptor
from typer import Argument, Exit

from core import Settings, UserError, stream
from core.callers import Callers
from core.conversation import Message, PromptLike
from core.errors import worded
from core.models.spec import PairSpec
from core.progress import Progress
from core.prompts import Prompt, PromptFile
from demo.api.fields import settings_of
from demo.cli import options, terminal
from demo.cli.options import FieldFlag, OutputOption, PromptOption, with_flags
from demo.flags import as_flag


@with_flags(spec=options.fast_model_flags, settings=options.decoding_flags)
def run(
    spec: PairSpec,
    settings: Settings,
    prompt: Annotated[str | None, Argument(help="The prompt, or - to read standard input.")] = None,
    prompts: Annotated[Path | None, PromptOption(help="A text, JSON, CSV or Parquet file of prompts.")] = None,
    field: FieldFlag = None,
    out: Annotated[Path | None, OutputOption(help="A JSON Lines file for the answers. A rerun resumes.")] = None,
) -> None:
    """Answer a prompt or a file of prompts, on the fastest backend."""
    given = settings.model_dump(exclude_defaults=True)
    # A run is told by its settings, so a seed that is drawn must be drawn later, for each answer.
    given["seed"] = None if get_current_context().params["seed"] == -1 else settings.seed
    if prompt is not None and not (prompts or out or field):
        _answer_prompt(spec, options.read_prompt(prompt), given)
    elif prompt is None and prompts and out:
        _answer_file(spec, PromptFile.read(prompts, field, every_row=True), given, out)
    else:
        raise UserError('Give either a prompt, as in run "Why is the sky blue?", or --prompts FILE and --out FILE.')


def _answer_prompt(spec: PairSpec, prompt: str, settings: dict[str, Any]) -> None:
    with terminal.showing_progress() as report:
        pair = terminal.load_models(spec, report)
    with closing(stream(pair, prompt, owner=None, **settings)) as pieces:
        for piece in pieces:
            sys.stdout.write(terminal.plain(piece).plain if terminal.out.is_terminal else piece)
    print()
    if pieces.result and pieces.result.finish_reason in ("length", "context"):
        limit = "--max-new-tokens" if pieces.result.finish_reason == "length" else "--max-context"
        terminal.warn(f"The answer was cut off at {len(pieces.result.token_ids):,} tokens. Raise {limit}.")


def _answer_file(spec: PairSpec, file: PromptFile, settings: dict[str, Any], out: Path) -> None:
    terminal.err.print(terminal.plain(file.note), soft_wrap=True)
    rows, job = file.prompts, [spec.target, spec.precision, settings]
    heads = [_line_head(row, number, job) for number, row in enumerate(rows, 1)]
    if repeated := len(heads) - len({str(head["id"]) for head in heads}):
        terminal.warn(f"{repeated:,} rows repeat an earlier row's id. Each still gets a line, in the file's order.")
    with closing(AnswerFile(out, heads)) as answers, terminal.showing_progress() as report:
        if todo := [(head, row) for head, row in zip(heads, rows, strict=True) if head["digest"] not in answers.failed]:
            with Callers(terminal.load_models(spec, report)) as callers:
                report(Progress(f"Answering {len(todo):,} rows"))
                for line in callers.map(lambda each: each[0] | _answer_row(callers, each[1], settings), todo):
                    answers.add(line)
                    report(Progress(f"Answered {(done := len(answers.failed)):,} of {len(rows):,}", done / len(rows)))
    failed, earlier = sum(answers.failed.values()), len(rows) - len(todo)
    said = f"{out} has a line for each of {len(rows):,} rows" + f", {earlier:,} from an earlier run" * bool(earlier)
    terminal.say(f"{said}. {failed:,} failed." + " Their lines say why: delete those to retry them." * bool(failed))
    raise Exit(1 if failed else 0)


def _answer_row(callers: Callers, row: Prompt, settings: dict[str, Any]) -> dict[str, Any]:
    def turn(messages: PromptLike, **own: Any) -> dict[str, Any]:
        if not (result := callers.answer(messages, **settings | settings_of(row.request) | own).result):
            raise InterruptedError  # the run is ending, and nobody waits for this line
        logprobs = {"logprobs": [each.model_dump() for each in result.logprobs]} if result.logprobs else {}
        return {"text": result.text, "finish_reason": result.finish_reason, "usage": asdict(result.usage), **logprobs}

    try:
        if row.problem:
            raise UserError(row.problem)
        messages, turns = row.messages, [turn(row.messages, **{"prediction": row.prediction} if row.prediction else {})]
        for text in row.follow_ups:
            messages += (Message(role="assistant", content=turns[-1]["text"]), Message(role="user", content=text))
            turns.append(turn(messages))
    except UserError as error:
        return {"error": worded(error, lambda each: each.name if each.name in row.request else as_flag(each))}
    return turns[0] | ({"follow_ups": turns[1:]} if row.follow_ups else {})


def _line_head(row: Prompt, number: int, job: object) -> dict[str, Any]:
    turns = [(turn.role, turn.content) for turn in row.messages]
    described = json.dumps([row.id, number, turns, row.follow_ups, sorted(row.request.items()), job], default=str)
    return {"id": number if row.id is None else row.id, "digest": hashlib.sha256(described.encode()).hexdigest()[:12]}


class AnswerFile:
    def __init__(self, file: Path, heads: list[dict[str, Any]]) -> None:
        """Open and lock the file. It stays as it is unless it is empty, or holds lines with these heads."""
        self._file, self.failed = file, dict[str, bool]()  # by digest, for each row that has a line
        if file.exists() and not file.is_file():
            raise UserError(f"{file} is no ordinary file. Give --out one such as answers.jsonl.")
        with terminal.writing(file):
            self._stream = file.open("a+b", buffering=0)
        self.close = self._stream.close
        try:
            if not lock_descriptor(self._stream.fileno(), blocking=False):
                raise UserError(f"Another run is writing to {file}. Wait for it, or choose another --out.")
            self._resume(heads)
        except BaseException:
            self.close()
            raise

    def add(self, line: dict[str, Any]) -> None:
        content = json.dumps(line).encode() + b"\n"
        with terminal.writing(self._file):
            while content:  # a disk that fills takes a part, and refuses the rest
                content = content[self._stream.write(content) :]
        self.failed[line["digest"]] = "error" in line

    def _resume(self, heads: list[dict[str, Any]]) -> None:
        foreign = UserError(
            f"{self._file} holds something other than answers to these prompts, by this model and with these settings. "
            "Repeat the command that wrote it, or choose another --out."
        )
        self._stream.seek(0)
        *whole, cut_short = self._stream.readall().split(b"\n")
        try:
            self.failed = {line["digest"]: "error" in line for line in map(json.loads, filter(bytes.strip, whole))}
        except (ValueError, TypeError, KeyError, RecursionError):
            raise foreign from None
        # A kill can leave half a line. If that is all there is, it must begin as our first line does.
        opening = json.dumps(heads[0]).encode()[:-1]
        is_ours = self.failed or opening.startswith(cut_short[: len(opening)])
        if not is_ours or self.failed.keys() - {head["digest"] for head in heads}:
            raise foreign
        self._stream.truncate(self._stream.tell() - len(cut_short))
