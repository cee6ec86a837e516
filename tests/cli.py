"""The program, run in this process, which spares each test the seconds that importing torch takes."""

import io
import sys
from types import SimpleNamespace
from unittest import mock

from demo.cli.main import main


def draftrace(*arguments, stdin=b""):
    streams = {name: io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for name in ("stdout", "stderr")}
    argv, code = ["draftrace", *map(str, arguments)], 0
    with mock.patch.multiple(sys, argv=argv, stdin=io.TextIOWrapper(io.BytesIO(stdin)), **streams):
        try:
            main()
        except SystemExit as ending:
            code = ending.code
    return SimpleNamespace(
        code=code, **{name[3:]: stream.buffer.getvalue().decode() for name, stream in streams.items()}
    )
