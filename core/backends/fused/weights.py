"""Weights on disk, in the order in which a pass reads them, so that they are mapped and never copied."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.backends.base import UnsupportedError
from core.backends.fused.arrays import Linear, Weights
from core.backends.fused.dot import CHUNK, STEP, STEPS, TILE, WEIGHT_NORM
from core.backends.llama import Llama, Projection
from core.backends.quantization import rotation, smooth_and_rotate

LINEARS = ("qkv", "output", "gate_up", "down", "head")
ARRAYS = ("embeddings", "embedding_scales", "frequencies", "has_rope", "head_gains")
SETTINGS_FILE = "fused.json"


def quantize(projection: Projection) -> Linear:
    """One layer's share of a `Linear`. Its outputs are filled up to whole tiles."""
    weights, smoothing = smooth_and_rotate(projection.weights, projection.inputs)
    lacking, inputs = -len(weights) % TILE, weights.shape[1]
    halves = weights.reshape(len(weights), -1, STEPS, 2, 2)
    norms = np.sqrt(np.einsum("ocshi,ocshi->och", halves, halves).max(axis=(1, 2)))
    # Rounding can add 2 to the norm of a half.
    scales = np.maximum(np.abs(weights).max(axis=1) / 127, norms / (WEIGHT_NORM - 2)) + 1e-20
    weights /= scales[:, None]
    integers = np.pad(np.rint(weights, out=weights).astype(np.int8), [(0, lacking), (0, 0)])
    factors = projection.gains * smoothing * np.resize(rotation(inputs)[:, 0], inputs)
    floats = (np.pad(scales, (0, lacking)), np.pad(projection.biases, (0, lacking)), factors)
    return Linear(tiled(integers), *(each.astype(np.float32) for each in floats))


def tiled(weights: NDArray[np.int8]) -> NDArray[np.int8]:
    """From [output][input] to [tile][chunk][step][output][input]."""
    steps = np.ascontiguousarray(weights).view(np.int32).reshape(-1, TILE, weights.shape[1] // CHUNK, STEPS)
    return np.ascontiguousarray(steps.transpose(0, 2, 3, 1)).view(np.int8).reshape(len(steps), -1, STEPS, TILE, STEP)


def save(model: Llama, folder: Path) -> None:
    for name in LINEARS:
        layers = [quantize(model.projection(name, layer)) for layer in range(1 if name == "head" else model.layers)]
        for field, arrays in zip(Linear._fields, zip(*layers, strict=True), strict=True):
            np.save(folder / f"{name}-{field}.npy", np.stack(arrays))
    for name in ARRAYS:
        np.save(folder / f"{name}.npy", getattr(model, name))
    settings = {"epsilon": float(model.epsilon), "kv_heads": model.kv_heads, "group": model.heads // model.kv_heads}
    (folder / SETTINGS_FILE).write_text(json.dumps(settings))


def load(folder: Path) -> Weights:
    def mapped(name: str) -> NDArray[Any]:
        return np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))

    fields = json.loads((folder / SETTINGS_FILE).read_bytes()) | {name: mapped(name) for name in ARRAYS}
    fields |= {name: Linear(*(mapped(f"{name}-{field}") for field in Linear._fields)) for name in LINEARS}
    weights = Weights(**fields)
    _check_shapes(weights)
    return weights


def _check_shapes(weights: Weights) -> None:
    """The pass would read out of bounds if they disagreed."""
    (vocabulary, hidden), head = weights.embeddings.shape, 2 * len(weights.frequencies)
    layers, inner = len(weights.has_rope), weights.down.factors.shape[1]
    attended = weights.kv_heads * weights.group * head
    sizes = {
        "qkv": (layers, attended + 2 * weights.kv_heads * head, hidden),
        "output": (layers, hidden, attended),
        "gate_up": (layers, 2 * inner, hidden),
        "down": (layers, hidden, inner),
        "head": (1, vocabulary + -vocabulary % TILE, hidden),
    }
    for name, (count, outputs, inputs) in sizes.items():
        tiles, per_output = (count, outputs / TILE, inputs / CHUNK, STEPS, TILE, STEP), (count, outputs)
        if [each.shape for each in getattr(weights, name)] != [tiles, per_output, per_output, (count, inputs)]:
            raise UnsupportedError(f"its {name} weights are not of the shape that its config.json gives")
    if head % (2 * CHUNK) or weights.head_gains.shape not in ((0, 2, head), (layers, 2, head)):
        raise UnsupportedError("its heads are not of the shape that its config.json gives")
