"""What tests hand to an engine process, which imports its module: a test's own would bring Gradio along."""

import os
import signal
import sys
import time
from dataclasses import replace

from core import Race, UserError
from core.progress import Progress
from demo.server import worker
from tests.serving import wait_until
from tests.toy import wordy_pair


def tell_proxies(_):
    raise UserError(f"{os.environ['HTTP_PROXY']}, except for {os.environ.get('no_proxy')}")


def fail(how, _):
    if how == "raises":
        raise RuntimeError("the line dropped")
    if how == "exits":
        sys.exit(3)
    os.kill(os.getpid(), signal.Signals[how])


def gated_pair(gate, report):
    wait_until(gate.exists)
    return wordy_pair(seconds=0.5)


def renamed_pair(report):
    pair = wordy_pair(seconds=0.01)
    target = pair.setup.target.model_copy(update={"name": "another-target"})
    return replace(pair, setup=pair.setup.model_copy(update={"target": target}))


def endlessly_loading_fp16(report):
    def race(pair, *asked, baseline, report, **options):
        while baseline == "fp16":
            report(Progress("Converting"))
            time.sleep(0.01)
        return Race(pair, *asked, baseline=baseline, report=report, **options)

    worker.Race = race
    return wordy_pair()
