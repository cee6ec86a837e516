"""The threads of a pass. All run the same function, and at each step they share out its tasks.

A step ends when its tasks are done, not when all threads have arrived. So a thread that lost its core holds up the
rest only by the one task that it has begun, and one that comes late finds nothing left to do.
"""

import ctypes
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding, ir
from numba import types
from numpy.typing import NDArray

from core.backends.fused.jit import CACHE_LINE, I32, I64, Builder, call, emitted, jit

CLAIMED, DONE = 0, 1  # shared counts of tasks, over the whole pass
SPINS = 2000  # about 100 µs, longer than most tasks; after that, the awaited thread has probably lost its core
NAP_MICROSECONDS = 50

_nap = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).usleep
binding.add_symbol("draftrace_nap", ctypes.cast(_nap, ctypes.c_void_p).value)  # by name, so that code can be cached


class Team(NamedTuple):
    shared: NDArray[np.int64]
    passed: NDArray[np.int64]  # one count, this thread's own: the tasks of the steps that it has left behind
    thread: int
    size: int


@jit
def share(team: Team, tasks: int) -> Iterator[int]:
    """The tasks of one step that fall to this thread. It ends once the other threads' are done too."""
    first = team.passed[0]
    end = team.passed[0] = first + tasks
    claimed = _read(team.shared, CLAIMED)
    while claimed < end:
        if _increment_from(team.shared, CLAIMED, claimed):
            yield claimed - first
            _increment(team.shared, DONE)
        claimed = _read(team.shared, CLAIMED)
    spins = 0
    while _read(team.shared, DONE) < end:
        spins += 1
        _wait(spins)


def run_together(threads: int, function: Callable[..., None], *arguments: Any) -> None:
    """Call `function(team, *arguments)` on this thread, and on whichever of the others wake in time."""
    counts = np.zeros((1 + threads, 2 * CACHE_LINE // 8), np.int64)  # far enough apart to share no cache line
    own, *others = [(Team(counts[0], counts[1 + thread], thread, threads), *arguments) for thread in range(threads)]
    try:
        for thread, given in enumerate(others):
            _worker(thread).put((function, given))
    finally:  # even Ctrl-C must not leave others writing after this returns
        function(*own)


@cache
def _worker(number: int) -> "queue.SimpleQueue[tuple[Callable[..., None], tuple[Any, ...]]]":
    jobs: queue.SimpleQueue[tuple[Callable[..., None], tuple[Any, ...]]] = queue.SimpleQueue()

    def work() -> None:
        while True:
            function, arguments = jobs.get()
            with suppress(Exception):  # it arose before any task was claimed, so the caller's thread does them all
                function(*arguments)
            del arguments  # they would keep a model that is no longer used in memory

    threading.Thread(target=work, name=f"fused-{number}", daemon=True).start()
    return jobs


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_worker.cache_clear)  # a child has none of its parent's threads


@emitted(types.int64)
def _read(builder: Builder, counts: Any, index: ir.Value) -> ir.Value:
    return builder.load_atomic(builder.gep(counts.data, [index]), "acquire", 8, typ=I64)


@emitted(types.int64)
def _increment(builder: Builder, counts: Any, index: ir.Value) -> ir.Value:
    return builder.atomic_rmw("add", builder.gep(counts.data, [index]), I64(1), "acq_rel")


@emitted(types.boolean)
def _increment_from(builder: Builder, counts: Any, index: ir.Value, old: ir.Value) -> ir.Value:
    place, new = builder.gep(counts.data, [index]), builder.add(old, I64(1))
    return builder.extract_value(builder.cmpxchg(place, old, new, "acq_rel", "acquire"), 1)


@emitted(types.void)
def _wait(builder: Builder, spins: ir.Value) -> None:
    with builder.if_then(builder.icmp_signed(">=", spins, I64(SPINS))):
        call(builder, "draftrace_nap", I32, I32(NAP_MICROSECONDS))
    if binding.get_process_triple().startswith("x86_64"):
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    else:
        call(builder, "llvm.aarch64.hint", ir.VoidType(), I32(1))
