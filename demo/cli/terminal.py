"""Results go to standard output and progress to standard error. Text from users and models stays text."""

import io
import json
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO, cast

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from core.errors import UserError, worded
from core.models.loading import load_spec
from core.models.pair import Pair
from core.models.spec import PairSpec
from core.progress import Progress, Report
from demo.flags import as_flag

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
LOG_SECONDS = 15

out = Console(highlight=False)
err = Console(highlight=False, stderr=True)


def plain(text: str, style: str = "") -> Text:
    """Settings as flags, no markup, and no escape sequence that could drive the terminal."""
    return Text(CONTROL.sub(lambda found: ascii(found[0])[1:-1], worded(text, as_flag)), style)


def say(text: str, style: str = "") -> None:
    out.print(plain(text, style), soft_wrap=True)


def warn(*texts: str) -> None:
    for text in texts:
        err.print(plain(text, "yellow"), soft_wrap=True)


def print_json(value: Any) -> None:
    print(json.dumps(_with_flags(value)))


def _with_flags(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_flags(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_with_flags(each) for each in value]
    return worded(value, as_flag) if isinstance(value, str) else value


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for place, name in enumerate(header):
        table.add_column(plain(name), justify="right" if place else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    (out if out.is_terminal else Console(width=200)).print(table)


def progress_log() -> Report:
    """A line for each new stage, and one now and then while it lasts."""
    last_stage, last_time = "", 0.0

    def report(update: Progress) -> None:
        nonlocal last_stage, last_time
        stage = re.sub(r"[\d.,]+( [MG]B)?", "", update.message)
        if stage != last_stage or time.monotonic() - last_time > LOG_SECONDS:
            err.print(plain(update.message, "dim"), soft_wrap=True)
            last_stage, last_time = stage, time.monotonic()

    return report


@contextmanager
def showing_progress() -> Iterator[Report]:
    if not err.is_terminal:
        yield progress_log()
        return
    columns = progress.TextColumn("{task.description}", markup=False), progress.BarColumn()
    # Drawn only when told: a refreshing thread would take CPU from the lanes that are being timed.
    with progress.Progress(*columns, console=err, transient=True, auto_refresh=False, redirect_stdout=False) as bar:
        task, drawn = bar.add_task("", total=1), 0.0

        def report(update: Progress) -> None:
            nonlocal drawn
            bar.update(task, description=plain(update.message).plain, completed=update.fraction or 0)
            if update.fraction is None or time.monotonic() - drawn > 0.1:
                bar.refresh()
                drawn = time.monotonic()

        yield report


class Output:
    """A standard stream. What can't be written to it ends the program if it is `essential`, and is else dropped."""

    def __init__(self, stream: TextIO | None, essential: bool) -> None:
        self.stream: Any = stream.stream if isinstance(stream, Output) else stream or io.StringIO()
        self._essential = essential

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError as error:
            self._discard()
            if self._essential and isinstance(error, BrokenPipeError):
                sys.exit(1)  # whatever read it, such as `head`, has had enough
            if self._essential:
                raise UserError(f"Can't write the output: {error.strerror}. Send it somewhere else.") from None
        return len(text)

    def _discard(self) -> None:
        """Send the stream nowhere, with what it still holds. Python would else complain of it again at exit."""
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), self.stream.fileno())


@contextmanager
def checking_output(essential: bool = True) -> Iterator[None]:
    """A server's output isn't `essential`: it serves on when its terminal closes, or its log fills the disk."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # not every terminal speaks Unicode
    results, notes = Output(sys.stdout, essential), Output(sys.stderr, essential=False)
    with redirect_stdout(cast(TextIO, results)), redirect_stderr(cast(TextIO, notes)):
        yield


def load_models(spec: PairSpec, report: Report, suggest_draft: bool = True) -> Pair:
    pair = load_spec(spec, report)
    for note in pair.setup.notes:
        if suggest_draft or not any(getattr(part, "name", "") == "draft" for part in getattr(note, "parts", ())):
            warn(note)
    return pair


def write_file(file: Path, content: str) -> None:
    with writing(file):
        file.write_text(content, encoding="utf-8", errors="replace", newline="")


def check_writable(file: Path) -> None:
    """Before minutes are spent on what will go into it. It is left as it was."""
    with writing(file):
        is_new = not file.exists()
        file.open("a").close()
        if is_new:
            file.resolve().unlink()


@contextmanager
def writing(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Can't write {file}: {error.strerror}. Choose another path.") from None
