"""The program: its commands, and how it ends on a mistake."""

import signal
import sys

import click
import typer
from typer.core import TyperGroup

from core.errors import Notice, UserError
from demo.cli import INTERRUPTED, VERSION, terminal
from demo.cli.api import api
from demo.cli.deploy import deploy
from demo.cli.distill import distill
from demo.cli.measure import bench, compare, lab
from demo.cli.race import cache, prepare, race
from demo.cli.run import run
from demo.cli.serve import replay, serve


class ServesByDefault(TyperGroup):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--version" in args[:2]:
            terminal.say(f"draftrace {VERSION}")
            ctx.exit()
        if args and (not args[0].startswith("-") or args[0] == "--help"):
            return super().parse_args(ctx, args)
        _, rest, _ = self.commands["serve"].make_parser(ctx).parse_args(list(args))
        if rest and rest[0] in self.commands:
            raise UserError(f"Put the flags after the command: {rest[0]} {args[0]} …")
        return super().parse_args(ctx, ["serve", *args])


ABOUT = """Draftrace races plain against speculative decoding, and serves the faster decoder.

With no command it runs serve, so `draftrace --share` works.

COMMAND --help lists a command's flags, and --version gives the version.
"""
app = typer.Typer(cls=ServesByDefault, help=ABOUT, add_completion=False, pretty_exceptions_enable=False)
for command in (serve, race, run, api, prepare, replay, bench, compare, lab, distill, deploy, cache):
    app.command()(command)


def execute() -> None:
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    usual = signal.signal(signal.SIGINT, interrupt)
    with terminal.checking_output():
        try:
            app()
        except UserError as error:
            terminal.err.print(terminal.plain(Notice("Error: ", error.message), "red"), soft_wrap=True)
            sys.exit(2)
        except BaseException as error:
            # Typer turns Ctrl-C into an exit, and a library that is being imported may turn it into anything.
            if not interrupted or (isinstance(error, SystemExit) and error.code != INTERRUPTED):
                raise
            terminal.warn("Interrupted.")
            sys.exit(INTERRUPTED)
        finally:
            signal.signal(signal.SIGINT, usual)
