"""Rounding a linear layer's weights for the fused pass."""

import numpy as np
import pytest

from core.backends.fused import rounding
from core.backends.fused.dot import LEVELS, RUN, TILE, WEIGHT_NORM
from core.backends.fused.rounding import Quantizer
from tests.core.backends.test_dot import half_norms


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def quantized(weights, seen, bits):
    """The integers, and the layer as a function of exact inputs."""
    quantizer = Quantizer(np.square(weights).sum(axis=0), seen, bits)
    tiles, scales = quantizer(weights)
    if bits == 4:
        codes = tiles.view(np.uint8)
        tiles = np.array(LEVELS)[np.concatenate([codes & 15, codes >> 4], axis=3)]
    integers = tiles.transpose(0, 3, 1, 2, 4).reshape(weights.shape)
    return integers, lambda x: rounding._rotated(x, quantizer.input_factors) @ integers.T * scales


def error(layer, weights, x):
    return np.linalg.norm(layer(x) - x @ weights.T) / np.linalg.norm(x @ weights.T)


@pytest.mark.parametrize("width", [32, 96, 544, 576, 960, 2048, 11008, 14336])
def test_the_rotation_is_orthogonal_and_spreads_any_outlier(width):
    channels = np.unique(np.linspace(0, width - 1, 64).astype(int))
    spikes = (channels[:, None] == np.arange(width)).astype(np.float32)
    rotated = rounding._rotated(spikes, np.ones(width, np.float32))
    rotated /= np.linalg.norm(rotated[0])
    np.testing.assert_allclose(rotated @ rotated.T, np.eye(len(channels)), atol=1e-5)
    assert np.abs(rotated).max() < 3 / width**0.5


@pytest.mark.parametrize(("bits", "bound"), [(8, 0.01), (4, 0.115)])
@pytest.mark.parametrize("width", [608, 1024])
def test_weights_with_outliers_round_as_well_as_gaussian_ones(width, bits, bound):
    weights = normal(2 * TILE, width) ** 3
    weights[:, 128:160] *= 8
    integers, layer = quantized(weights, normal(20, width, seed=1), bits)
    assert error(layer, weights, normal(50, width, seed=2)) < 1.5 * bound
    assert half_norms(integers, RUN[bits]).max() <= WEIGHT_NORM[bits]
    weights = normal(2 * TILE, width)
    assert error(quantized(weights, normal(20, width, seed=1), bits)[1], weights, normal(50, width, seed=2)) < bound


@pytest.mark.parametrize("bits", [8, 4])
def test_rows_that_the_rotation_makes_uneven_still_keep_to_the_limits(bits):
    seen, power = np.ones((2, 512), np.float32), np.ones(512, np.float32)
    quantizer, wanted = Quantizer(power, seen, bits), np.zeros((TILE, 512), np.float32)
    wanted[1:, :128] = np.sign(normal(TILE - 1, 128))  # and one row of zeros
    basis = rounding._rotated(np.eye(512, dtype=np.float32), quantizer.input_factors)
    tiles, scales = quantizer(wanted @ basis.T)
    if bits == 4:
        tiles = np.array(LEVELS)[np.concatenate([tiles.view(np.uint8) & 15, tiles.view(np.uint8) >> 4], axis=3)]
    norms = half_norms(tiles.transpose(0, 3, 1, 2, 4).reshape(TILE, -1), RUN[bits])
    assert 0.7 * WEIGHT_NORM[bits] < norms.max() <= WEIGHT_NORM[bits] and scales[0] < 1e-15


def test_the_error_is_least_where_the_calibration_text_lay_and_above_all_for_its_first_token():
    weights, directions = normal(4 * TILE, 2048), normal(8, 2048, seed=1)
    seen, alike = normal(100, 8, seed=2) @ directions, normal(30, 8, seed=3) @ directions
    seen[0] = normal(2048, seed=4)
    _, layer = quantized(weights, seen, 4)
    elsewhere = error(layer, weights, normal(30, 2048, seed=5))
    assert max(error(layer, weights, alike), error(layer, weights, seen[:1])) < 0.3 * elsewhere
