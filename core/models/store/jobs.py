"""Long jobs, such as a conversion, each in a process of its own so that its memory is returned.

It is no `core.process.Child`, since such a child starts these and may have none of its kind. Besides, a converter
needs an environment and a log of its own, and `load_pair` must work from a script that lacks a `__main__` guard.
"""

import json
import os
import pkgutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from core.errors import Notice, Setting, UserError
from core.process import KILLED
from core.progress import Progress, Report

REFUSED = 86  # the exit code of a job whose last line is a message for the user
OUT_OF_MEMORY = ("MemoryError", "bad_alloc", "bad allocation", "not enough memory", "paging file is too small")
DISK_FULL = ("No space left", "not enough space on the disk", "basic_ios::clear", "iostream error", "ios_base::badbit")


def run_job(job: Callable[..., None], out: Path, doing: str, report: Report, **arguments: Any) -> None:
    """Call a module's function in a child process. It writes to `out`, and is given each path as a string."""
    encoded = json.dumps({"out": out, **arguments}, default=str)
    command = [sys.executable, "-m", __name__, f"{job.__module__}:{job.__name__}", encoded, str(os.getpid())]
    with tempfile.TemporaryDirectory(dir=out, ignore_cleanup_errors=True) as scratch, tempfile.TemporaryFile() as log:
        search_path = os.pathsep.join(filter(None, [str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {
            "TMPDIR": scratch,
            "PYTHONPATH": search_path,
            "PYTHONSAFEPATH": "1",
            "PYTHONUTF8": "1",  # NNCF prints tables that Windows' own code pages can't encode
            # NumPy's BLAS ignores CPU quotas, and its idle threads spin on the cores that the others need.
            "OPENBLAS_NUM_THREADS": str(arguments.get("threads", 1)),
        }
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment) as child:
            began = time.monotonic()
            try:
                while child.poll() is None:
                    report(Progress(f"{doing} ({time.monotonic() - began:.0f} s so far)"))
                    time.sleep(0.5)
            finally:
                child.kill()
        if child.returncode != 0:
            log.seek(0)
            raise UserError(f"{doing} failed. ", _explain(child.returncode, log.read().decode(errors="replace")))


def _explain(exit_code: int, log: str) -> str:
    last_line = (log.strip().splitlines() or [f"exit code {exit_code}"])[-1]
    if exit_code == REFUSED:
        return last_line
    if exit_code == KILLED or any(sign in log for sign in OUT_OF_MEMORY):
        return Notice("It most likely ran out of memory. Close other programs, or try ", Setting("pair", "quick"), ".")
    if any(sign in log for sign in DISK_FULL):
        return "The disk is full. Free some space, or set DRAFTRACE_CACHE to a folder on another disk."
    return f"The converter said: {last_line[:400]}\nCheck that the files are whole and optimum-intel knows the model."


def _exit_with(parent_id: int) -> None:
    """An orphan would go on writing to a staging folder that the next start has taken over.

    Waiting on a pipe would be simpler, but on Windows a thread that reads one stops SciPy's DLL from ever loading
    (numpy#24290). The id is passed in, since there a virtual environment's launcher stands between the two processes.
    """
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_id)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.25)
    os._exit(1)


if __name__ == "__main__":
    job, arguments, parent_id = sys.argv[1:]
    threading.Thread(target=_exit_with, args=(int(parent_id),), daemon=True).start()
    try:
        pkgutil.resolve_name(job)(**json.loads(arguments))
    except UserError as error:
        print(f"\n{error}", flush=True)
        os._exit(REFUSED)  # at once, so that no library has the last word
