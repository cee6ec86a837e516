"""The engine process: loads the models, then runs one task at a time."""

import json
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

from core import UserError
from core.models.pair import Pair
from core.progress import Progress, Report
from demo.view.events import Event

Loader = Callable[[Report], Pair]

STOP = "stop"
PROGRESS_SECONDS = 0.25


def work(load: Loader, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the server's to handle
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    last = Progress(""), 0.0

    def report(progress: Progress) -> None:
        nonlocal last
        if progress.message[:12] != last[0].message[:12] or time.monotonic() - last[1] > PROGRESS_SECONDS:
            pipe.send(("loading", progress))
            last = progress, time.monotonic()

    def send(event: Event) -> None:
        pipe.send(("event", json.dumps(event, separators=(",", ":"))))

    try:
        pair = load(report)
    except UserError as error:
        pipe.send(("failed", str(error)))
        return
    pipe.send(("ready", pair.setup))
    while True:
        task = pipe.recv()
        if task == STOP:  # it came after its task had ended
            continue
        try:
            task.run(pair, send, should_stop=pipe.poll)  # only STOP is ever sent during a task
        except UserError as error:
            send({"type": "error", "message": str(error)})
        except Exception as error:
            traceback.print_tb(error.__traceback__)  # without the message, which might quote a prompt
            send({"type": "error", "message": f"The engine hit a fault ({type(error).__name__}). Run again."})
        pipe.send(("done", None))


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(0)
