"""How long work says what it is doing."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    message: str
    fraction: float | None = None


Report = Callable[[Progress], None]


def silent(_: Progress) -> None:
    """The report for callers that show no progress."""


def size_text(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
