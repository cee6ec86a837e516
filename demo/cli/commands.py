"""The program: its commands, and how it ends on a mistake."""

import copy
import signal
import sys

import click
import typer
from typer.core import TyperCommand, TyperGroup

from core.errors import Message, UserError
from demo.cli import INTERRUPTED, terminal
from demo.cli.api import api
from demo.cli.deploy import deploy
from demo.cli.distill import distill
from demo.cli.measure import bench, compare, lab
from demo.cli.race import cache, prepare, race
from demo.cli.serve import replay, serve


class PageFlags(TyperCommand):
    def get_usage(self, ctx: click.Context) -> str:
        return "With no command, these flags set up the page. Each has a variable: DRAFTRACE_TOP_P sets --top-p."


class CommandsFirst(TyperGroup):
    """Typer would list the commands last, below some fifty flags."""

    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        commands = copy.copy(self)
        commands.params, commands.add_help_option = [], False
        TyperGroup.format_help(commands, ctx, formatter)
        flags = PageFlags(None, params=self.params, add_help_option=False, rich_markup_mode=self.rich_markup_mode)
        flags.format_help(ctx, formatter)


app = typer.Typer(cls=CommandsFirst, add_completion=False, pretty_exceptions_enable=False)
app.callback(invoke_without_command=True)(serve)
for command in (race, api, prepare, replay, bench, compare, lab, distill, deploy, cache):
    app.command()(command)


def run() -> None:
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    usual = signal.signal(signal.SIGINT, interrupt)
    with terminal.checking_output():
        try:
            app()
        except terminal.ReaderLeftError:
            sys.exit(1)
        except UserError as error:
            terminal.err.print(terminal.plain(Message("Error: ", error.message), "red"), soft_wrap=True)
            sys.exit(2)
        except BaseException as error:
            # Typer turns Ctrl-C into an exit, and a library that is being imported may turn it into anything.
            if not interrupted or (isinstance(error, SystemExit) and error.code != INTERRUPTED):
                raise
            terminal.warn("Interrupted.")
            sys.exit(INTERRUPTED)
        finally:
            signal.signal(signal.SIGINT, usual)
