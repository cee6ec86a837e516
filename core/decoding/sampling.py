"""From logits to the distribution that a token is drawn from. Draft and target use the same function."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from core.backends.base import Logits
from core.decoding.settings import DecodingSettings


class Distribution(NamedTuple):
    """The tokens that can be drawn, in rising order of id, and their probabilities."""

    tokens: NDArray[np.intp]
    probabilities: NDArray[np.float64]

    @classmethod
    def certain(cls, token: int) -> "Distribution":
        return cls(np.array([token]), np.ones(1))

    def of(self, tokens: NDArray[np.intp] | int) -> NDArray[np.float64]:
        places = np.minimum(np.searchsorted(self.tokens, tokens), len(self.tokens) - 1)
        return np.where(self.tokens[places] == tokens, self.probabilities[places], 0.0)


def distribution(logits: Logits, text: list[int], settings: DecodingSettings) -> Distribution:
    """Repetition penalty, temperature, top-k, top-p, then min-p: the order that transformers uses."""
    return filtered(penalize(logits, text, settings.repetition_penalty), settings)


def filtered(logits: Logits, settings: DecodingSettings) -> Distribution:
    if settings.temperature == 0:
        return Distribution.certain(int(logits.argmax()))
    tokens = np.arange(len(logits))
    if 0 < settings.top_k < len(logits):
        tokens = np.sort(np.argpartition(logits, -settings.top_k)[-settings.top_k :])
        logits = logits[tokens]
    probabilities = softmax(logits, settings.temperature)
    kept = _nucleus(probabilities, settings.top_p) if settings.top_p < 1 else np.flatnonzero(probabilities)
    if settings.min_p:
        kept = kept[probabilities[kept] >= settings.min_p * probabilities.max()]
    return Distribution(tokens[kept], probabilities[kept] / probabilities[kept].sum())


def penalize(logits: Logits, text: list[int], penalty: float | None) -> Logits:
    if penalty is None or penalty == 1:
        return logits
    seen = np.array(text)
    seen = seen[seen < len(logits)]
    penalized = logits.copy()
    penalized[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    return penalized


def softmax(logits: Logits, temperature: float = 1.0) -> NDArray[np.float64]:
    # Single precision is several times faster, but can't divide by a temperature that it rounds to 0.
    weights = np.exp((logits - logits.max()) / np.float32(max(temperature, 1e-20))).astype(np.float64)
    return np.asarray(weights / weights.sum())


def _nucleus(probabilities: NDArray[np.float64], top_p: float) -> NDArray[np.intp]:
    """The fewest likeliest tokens that add up to top_p."""
    # All tokens under this floor together weigh less than 1 - top_p, so only the rest need sorting.
    floor = min((1 - top_p) / len(probabilities), probabilities.max())
    candidates = np.flatnonzero(probabilities >= floor)
    ranked = candidates[np.argsort(-probabilities[candidates], kind="stable")]
    return np.sort(ranked[: np.searchsorted(np.cumsum(probabilities[ranked]), top_p) + 1])
