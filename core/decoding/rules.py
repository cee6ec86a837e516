"""The two acceptance rules. Under both, every token follows the target's distribution p exactly.

`draw` samples the token at a position of the text. `judge` gives the token that stands where there is a guess: the
guess if it is kept, or else its correction.
"""

import numpy as np
from numpy.typing import NDArray

from core.decoding.sampling import Distribution
from core.decoding.tree import Node


class Rejection:
    """The paper's rule (Chen et al., arXiv 2302.01318)."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def draw(self, distribution: Distribution, position: int) -> int:
        cumulative = np.cumsum(distribution.probabilities)
        return int(distribution.tokens[np.searchsorted(cumulative, (1 - self._random.random()) * cumulative[-1])])

    def judge(self, guess: Node, p: Distribution, position: int) -> int:
        if self._random.random() * guess.q.of(guess.token) < p.of(guess.token):  # with chance min(1, p/q)
            return guess.token
        residual = np.maximum(0, p.probabilities - guess.q.of(p.tokens))
        # Nothing is left only where p and q are equal but for rounding.
        return self.draw(Distribution(p.tokens, residual) if residual.any() else p, position)


class Coupled:
    """Draft and target sample with the same random numbers (Daliri et al., arXiv 2408.07978).

    The target's choice never depends on the guess, so a seed gives the text of plain decoding.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def draw(self, distribution: Distribution, position: int) -> int:
        tokens, probabilities = distribution
        if len(tokens) == 1:
            return int(tokens[0])
        # Gumbel-max, as a race: each token waits an exponential time, shorter if likely, and the first wins.
        waits = -np.log(_uniform(self._seed, position, tokens))
        return int(tokens[np.argmax(probabilities / waits)])

    def judge(self, guess: Node, p: Distribution, position: int) -> int:
        return self.draw(p, position)


def gumbel_noise(seed: int, position: int, tokens: NDArray[np.intp]) -> NDArray[np.float64]:
    """The coupled rule's waits as noise: it draws the token with the highest log-probability + noise."""
    return np.asarray(-np.log(-np.log(_uniform(seed, position, tokens))))


def _uniform(seed: int, position: int, tokens: NDArray[np.intp]) -> NDArray[np.float64]:
    """A number in (0, 1) for each token. It follows the id, so models that rank tokens differently share it."""
    stream = _mix(np.array([seed << 32 | position], np.uint64))
    bits = _mix(stream + tokens.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    return np.asarray(((bits >> np.uint64(12)).astype(np.int64) + 0.5) / 2.0**52)


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The SplitMix64 hash."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)
