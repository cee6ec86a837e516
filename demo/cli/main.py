"""The program: its commands, and how it ends on a mistake."""

import sys

import typer

from core import UserError
from demo.cli import terminal
from demo.cli.deploy import deploy
from demo.cli.distill import distill
from demo.cli.measure import bench, lab
from demo.cli.race import cache, prepare, race
from demo.cli.serve import replay, serve

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.callback(invoke_without_command=True)(serve)
for command in (race, prepare, replay, bench, lab, distill, deploy, cache):
    app.command()(command)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]  # not every terminal speaks Unicode
    try:
        app()
    except UserError as error:
        terminal.err.print(terminal.plain(f"Error: {error}", "red"), soft_wrap=True)
        sys.exit(2)
