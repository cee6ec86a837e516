"""How long work says what it is doing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tqdm import tqdm


@dataclass(frozen=True)
class Progress:
    message: str
    fraction: float | None = None


Report = Callable[[Progress], None]


def silent(_: Progress) -> None:
    """The report for callers that show no progress."""


@contextmanager
def status_line() -> Iterator[Report]:
    """Show the latest message on stderr, if that is a terminal."""
    with tqdm(bar_format="{desc}", disable=None, leave=False) as line:
        yield lambda update: line.set_description_str("".join(filter(str.isprintable, update.message)))


def size_text(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
