"""The program's entry. It imports almost nothing, so that it is running before anyone can press Ctrl-C."""

import os
import signal
import sys
from contextlib import suppress

from demo.cli import INTERRUPTED


def main() -> None:
    # Raised inside an import, a KeyboardInterrupt is often lost, or comes out as some library's ImportError.
    usual = signal.signal(signal.SIGINT, _leave_at_once)
    from demo.cli.commands import execute

    signal.signal(signal.SIGINT, usual)
    execute()


def _leave_at_once(*_: object) -> None:
    with suppress(OSError):
        print("Interrupted.", file=sys.stderr, flush=True)
    os._exit(INTERRUPTED)
