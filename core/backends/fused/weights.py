"""Weights on disk, in the order in which a pass reads them, so that they are mapped and never copied."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.backends.base import UnsupportedError
from core.backends.fused.arrays import Linear, Weights
from core.backends.fused.dot import CHUNK, RUN_HERE, STEP, STEPS, TILE
from core.backends.fused.rounding import Quantizer
from core.backends.llama import Checkpoint, Tensor, linears, multiplier
from core.backends.quantization import Floats

FORMAT = 2  # the first, which has no number, rotated blocks of 128 inputs and not the whole width
LINEARS = ("qkv", "output", "gate_up", "down", "head")
LINEAR_ARRAYS = ("tiles", "scales", "biases", "factors")
ARRAYS = ("embeddings", "embedding_scales", "frequencies", "has_rope", "head_gains")
SETTINGS_FILE = "fused.json"
NORMS = {"qkv": "input_layernorm", "gate_up": "post_attention_layernorm"}  # before these linear layers
ROWS = 1024  # of float weights, that are in memory at a time


def write(folder: Path, checkpoint: Checkpoint, bits: int) -> None:
    """Quantize a layer at a time. The embeddings and the head, where errors are costliest, keep 8 bits."""
    config, writer = checkpoint.config, Writer(folder, checkpoint)
    layers, family = config["num_hidden_layers"], config["model_type"]
    for layer in range(layers):
        inputs, prefix = next(checkpoint.inputs), f"model.layers.{layer}."
        for name, modules in linears(config).items():
            writer.linear(name, [prefix + each for each in modules], prefix + NORMS.get(name, ""), inputs[name], bits)
    writer.linear("head", ["lm_head"], "model.norm", next(checkpoint.inputs)["head"], 8)

    for rows in _rows(writer.matrix("model.embed_tokens")):
        scales = np.abs(rows).max(axis=1) / 127 + np.float32(1e-20)
        writer.append("embeddings", np.rint(rows / scales[:, None]).astype(np.int8))
        writer.append("embedding_scales", scales * multiplier(config, "embed_tokens", writer.head))
    norms = [f"model.layers.{layer}.self_attn.{each}_norm.weight" for layer in range(layers) for each in "qk"]
    gains = [writer.vector(norm, writer.head, 1) for norm in norms if family == "qwen3"]
    writer.append("head_gains", np.array(gains, np.float32).reshape(-1, 2, writer.head))
    writer.append("frequencies", checkpoint.frequencies.astype(np.float32))
    has_rope = config["no_rope_layers"][:layers] if family == "smollm3" else [1] * layers  # despite its name, 1 is RoPE
    writer.append("has_rope", np.array(has_rope, bool))
    writer.finish(layers)

    kv_heads = config.get("num_key_value_heads") or config["num_attention_heads"]
    settings = {"format": FORMAT, "epsilon": float(config["rms_norm_eps"]), "kv_heads": kv_heads}
    (folder / SETTINGS_FILE).write_text(json.dumps(settings | {"group": config["num_attention_heads"] // kv_heads}))


class Writer:
    """Appends to .npy files. Each gets its header last, when its length is known."""

    def __init__(self, folder: Path, checkpoint: Checkpoint) -> None:
        self._folder, self._checkpoint, self.head = folder, checkpoint, 2 * len(checkpoint.frequencies)
        self._written: dict[str, tuple[np.dtype[Any], int, tuple[int, ...]]] = {}

    def matrix(self, module: str) -> Tensor:
        is_tied = module == "lm_head" and self._checkpoint.config.get("tie_word_embeddings")
        if (tensor := self._checkpoint.tensor(f"{'model.embed_tokens' if is_tied else module}.weight")) is None:
            raise UnsupportedError(f"its weights have no {module}")
        return tensor

    def vector(self, name: str, size: int, neutral: float) -> Floats:
        return np.full(size, neutral, np.float32) if (tensor := self._checkpoint.tensor(name)) is None else tensor[:]

    def linear(self, name: str, modules: list[str], norm: str, inputs: Floats, bits: int) -> None:
        matrices = [self.matrix(module) for module in modules]
        power: Any = sum(np.einsum("oi,oi->i", rows, rows) for matrix in matrices for rows in _rows(matrix))
        quantizer = Quantizer(power, inputs, bits)
        self.append(f"{name}-factors", quantizer.input_factors * self.vector(f"{norm}.weight", len(power), 1))
        for module, matrix in zip(modules, matrices, strict=True):
            factor, biases = multiplier(self._checkpoint.config, module, self.head), f"{module}.bias"
            self.append(f"{name}-biases", _whole_tiles(self.vector(biases, matrix.shape[0], 0)) * factor)
            for rows in _rows(matrix):
                tiles, scales = quantizer(_whole_tiles(rows))
                self.append(f"{name}-tiles", tiles)
                self.append(f"{name}-scales", scales * factor)

    def append(self, name: str, array: NDArray[Any]) -> None:
        count = self._written[name][1] if name in self._written else 0
        with (self._folder / f"{name}.npy").open("ab" if count else "wb") as file:
            file.write(bytes(0 if count else 128))  # for the header
            file.write(array.tobytes())
        self._written[name] = (array.dtype, count + len(array), array.shape[1:])

    def finish(self, layers: int) -> None:
        for name, (dtype, count, rest) in self._written.items():
            first = (count,) if name in ARRAYS else (1, count) if name.startswith("head") else (layers, count // layers)
            with (self._folder / f"{name}.npy").open("r+b") as file:
                header = {"descr": dtype.str, "fortran_order": False, "shape": (*first, *rest)}
                np.lib.format.write_array_header_1_0(file, header)
                assert file.tell() == 128


def _rows(matrix: Tensor) -> Iterator[Floats]:
    return (matrix[start : min(start + ROWS, matrix.shape[0])] for start in range(0, matrix.shape[0], ROWS))


def _whole_tiles(rows: Floats) -> Floats:
    return np.concatenate([rows, np.zeros((-len(rows) % TILE, *rows.shape[1:]), np.float32)])


def load(folder: Path) -> Weights:
    def mapped(name: str) -> NDArray[Any]:
        return np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))

    fields = json.loads((folder / SETTINGS_FILE).read_bytes()) | {name: mapped(name) for name in ARRAYS}
    if (version := fields.pop("format", 1)) > FORMAT:
        raise UnsupportedError("its fused weights were written by a later version of Draftrace")
    for name in LINEARS:
        tiles, scales, biases, factors = (mapped(f"{name}-{each}") for each in LINEAR_ARRAYS)
        block = math.gcd(factors.shape[1], 128) if version == 1 else factors.shape[1]
        fields[name] = Linear(tiles, scales, biases, factors, block, RUN_HERE[8 if tiles.shape[-2] == TILE else 4])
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
        tiles, *others = (each.shape for each in getattr(weights, name)[: len(LINEAR_ARRAYS)])
        allowed = [(count, outputs / TILE, inputs / CHUNK, STEPS, TILE * bits // 8, STEP) for bits in (4, 8)]
        if tiles not in allowed or others != [(count, outputs), (count, outputs), (count, inputs)]:
            raise UnsupportedError(f"its {name} weights are not of the shape that its config.json gives")
    if head % (2 * CHUNK) or weights.head_gains.shape not in ((0, 2, head), (layers, 2, head)):
        raise UnsupportedError("its heads are not of the shape that its config.json gives")
