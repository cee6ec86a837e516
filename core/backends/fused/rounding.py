"""From a linear layer's float weights to tiles of 8-bit or 4-bit integers, with one scale for each output.

1. Smooth and rotate, as the pass does to the inputs. Rotated over its whole width, a row of weights is Gaussian, so
   4 bits need no scale for each group of weights.
2. Round a few columns at a time, and let the later ones make up for the error on the calibration text. This is GPTQ
   (Frantar et al., arXiv 2210.17323), solved in the space of the tokens, which are far fewer than the inputs.
"""

import numba
import numpy as np

from core.backends.fused.dot import CHUNK, LEVELS, RUN, STEP, STEPS, TILE, WEIGHT_NORM, Bytes
from core.backends.fused.layers import rotate
from core.backends.quantization import Floats, smoothing

COLUMNS = 64  # that are rounded together
DAMPING = 2.0  # how much an error counts in any direction; on SmolLM2, 1 to 3 gave 13% less KL than no feedback
FIRST_TOKEN = 10.0  # its weight: one layer makes its activations huge, and a later one must cancel them exactly

_LEVELS = np.array(LEVELS, np.float32)
_LEVELS_RMS, _SHRINKAGE = 1 / 0.1284, 0.9905  # of a Gaussian in the levels' units, and what rounding leaves of it
_NEAREST = _LEVELS[np.abs(np.arange(-64, 64)[:, None] / 2 + 0.25 - _LEVELS).argmin(axis=1)]  # by ⌊2 × weight⌋ + 64


class Quantizer:
    """For one linear layer, whose rows of weights it then takes a few at a time."""

    def __init__(self, column_power: Floats, inputs: Floats, bits: int) -> None:
        self._bits, size = bits, len(column_power)
        # Random signs keep a regular row from becoming a spike.
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), size)
        signs /= np.linalg.norm(_rotated(np.eye(1, size, dtype=np.float32), signs))
        smoothed = smoothing(column_power, inputs)
        self.input_factors, self._weight_factors = signs * smoothed, signs / smoothed

        tokens = _rotated(np.array(inputs, np.float32, order="C"), self.input_factors)
        tokens /= np.linalg.norm(tokens, axis=1, keepdims=True) + 1e-20
        tokens[0] *= FIRST_TOKEN
        # For each group of columns: its inputs, and its share in undoing the error so far, by ridge regression.
        self._groups: list[tuple[slice, Floats, Floats]] = []
        inverse = np.eye(len(tokens)) * size / (DAMPING * len(tokens))  # of the later columns' damped Gram matrix
        for start in reversed(range(0, size, COLUMNS)):
            seen = np.ascontiguousarray(tokens[:, start : start + COLUMNS])
            solved = inverse @ seen
            share = solved @ np.linalg.inv(np.eye(seen.shape[1]) + seen.T @ solved)
            inverse -= share @ solved.T  # Woodbury's identity, which costs far less than inverting again
            self._groups.insert(0, (slice(start, start + COLUMNS), seen, share.astype(np.float32)))

    def __call__(self, weights: Floats) -> tuple[Bytes, Floats]:
        """Tiles and scales, for a multiple of TILE rows."""
        weights = _rotated(np.ascontiguousarray(weights, np.float32), self._weight_factors)
        if self._bits == 4:
            scales = np.sqrt(np.einsum("oi,oi->o", weights, weights) / weights.shape[1]) / (_LEVELS_RMS * _SHRINKAGE)
        else:  # rounding can add 2 to a norm
            scales = np.maximum(np.abs(weights).max(axis=1) / 127, half_norms(weights, 1) / (WEIGHT_NORM[8] - 2))
        scales += 1e-20
        while True:
            integers = self._rounded(weights / scales[:, None])
            too_large = half_norms(integers, RUN[self._bits]) > WEIGHT_NORM[self._bits]
            if not too_large.any():
                return tiled(integers.astype(np.int8), self._bits), scales
            scales[too_large] *= 1.1

    def _rounded(self, weights: Floats) -> Floats:
        error = np.zeros((len(weights), len(self._groups[0][1])), np.float32)  # [output][token]
        for columns, seen, share in self._groups:
            aim = weights[:, columns] - error @ share
            if self._bits == 4:
                rounded = _NEAREST.take((aim * np.float32(2 / _SHRINKAGE) + 64).astype(np.intp), mode="clip")
            else:
                rounded = np.rint(aim).clip(-127, 127)
            error += (rounded - weights[:, columns]) @ seen.T
            weights[:, columns] = rounded
        return weights


def half_norms(weights: Floats, run: int) -> Floats:
    """Each row's largest, over its runs of chunks."""
    halves = np.array([[1, 0], [1, 0], [0, 1], [0, 1]] * STEPS, np.float32)
    squares = (np.square(weights).reshape(-1, CHUNK) @ halves).reshape(len(weights), -1, 2)
    return np.asarray(np.sqrt(np.add.reduceat(squares, range(0, squares.shape[1], run), axis=1).max(axis=(1, 2))))


def tiled(weights: Bytes, bits: int) -> Bytes:
    """From [output][input] to [tile][chunk][step][output][input]."""
    weights = weights.reshape(-1, TILE, weights.shape[1])
    if bits == 4:
        codes = np.searchsorted(LEVELS, np.arange(256).astype(np.int8)).astype(np.uint8)[weights.view(np.uint8)]
        weights = codes[:, : TILE // 2] | codes[:, TILE // 2 :] << 4
    steps = weights.view(np.int32).reshape(*weights.shape[:2], -1, STEPS).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(steps).view(np.int8).reshape(*steps.shape, STEP)


@numba.njit  # type: ignore[untyped-decorator]
def _rotated(rows: Floats, factors: Floats) -> Floats:
    rotated, buffers = np.empty(rows.shape, np.float32), np.empty((2, len(factors)), np.float32)
    for row in range(len(rows)):
        rotate(rows[row], factors, len(factors), buffers)
        for channel in range(len(factors)):
            rotated[row, channel] = buffers[0, channel]
    return rotated
