"""Keeping what isn't a lane's work off its clock."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Python's full collection walks all that torch imported, for 0.3 s, in whichever lane happens to be running."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
