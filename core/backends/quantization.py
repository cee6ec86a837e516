"""Getting a matrix product ready for 8-bit activations, with one scale a token.

Language models' activations have outliers, which two steps flatten without changing the product `x @ W.T`:

1. Smoothing scales each channel of x down, and the same column of W up, by a calibrated factor.
2. A Hadamard rotation of both spreads what is left of an outlier over a block of channels.
"""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import hadamard

from core.backends.base import UnsupportedError

Floats = NDArray[np.float32]

ROTATION_BLOCK = 128


def smoothing(column_power: Floats, activations: Floats) -> Floats:
    """Each input's factor, from the squares of its weights, and what the product saw of a text, one row a token."""
    # The first token's activations are huge and unlike the others. It gets a say, but a small one.
    power = np.square(activations[1:]).mean(axis=0) + 0.02 * np.square(activations[0])
    power += 0.3 * np.median(power) + 1e-12
    return np.asarray(((column_power + 1e-12) / power) ** 0.25, np.float32)


def smooth_and_rotate(weights: Floats, activations: Floats) -> tuple[Floats, Floats]:
    """The new weights, rotated in blocks as a graph can afford, and each input's smoothing."""
    factors, block = smoothing(np.einsum("nk,nk->k", weights, weights), activations), rotation(weights.shape[1])
    return ((weights / factors).reshape(-1, len(block)) @ block).reshape(weights.shape), factors


def rotation(inputs: int) -> Floats:
    size = math.gcd(inputs, ROTATION_BLOCK)
    if size < 16:
        raise UnsupportedError(f"a layer's width, {inputs}, is no multiple of 16")
    # Scrambled signs keep a constant input from becoming one spike. Stored weights depend on them.
    signs = np.array([1 - 2 * (pow(row + 2, 65, 131) == 1) for row in range(size)])
    return np.asarray(hadamard(size) * signs[:, None] / math.sqrt(size), np.float32)
