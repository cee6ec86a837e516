"""Finding a Llama's weights in its converted graph, whose nodes are named after the modules that they came from."""

import json
import re
from collections import defaultdict
from pathlib import Path

import openvino as ov

from core.backends.base import UnsupportedError
from core.backends.llama import Checkpoint, linears
from core.backends.openvino import MODEL_FILE
from core.backends.openvino.graph import evaluate, weights_of
from core.backends.openvino.openvino_core import openvino_core
from core.backends.quantization import Floats

MODULE = re.compile(r"__module\.([\w.]+)/")


def read_llama(folder: Path, inputs: dict[str, Floats]) -> Checkpoint:
    """`inputs` are what `calibrate` found."""
    config, nodes = json.loads((folder / "config.json").read_bytes()), defaultdict(list)
    for each in openvino_core().read_model(folder / MODEL_FILE).get_ordered_ops():
        if named := MODULE.match(each.friendly_name):
            nodes[named[1], each.get_type_name()].append(each)

    def node(module: str, kind: str = "MatMul") -> ov.Node:
        if not nodes[module, kind]:
            raise UnsupportedError(f"its graph has no {module}")
        return nodes[module, kind][0]

    def tensor(name: str) -> Floats | None:
        module, _, kind = name.rpartition(".")
        if module.endswith("embed_tokens"):
            return evaluate(node(module, "Gather").input_value(0).get_node())
        if name.endswith(("_proj.weight", "lm_head.weight")):
            return weights_of(node(module))
        # A bias or a gain. The converter leaves out one that changes nothing.
        ports = [port for each in nodes[module, "Add" if kind == "bias" else "Multiply"] for port in each.inputs()]
        vectors = [port for port in ports if port.get_partial_shape().is_static and max([0, *port.get_shape()]) > 1]
        return evaluate(vectors[0].get_source_output().get_node()).ravel() if vectors else None

    frequencies = node("model.rotary_emb")
    while frequencies.inputs():
        frequencies = frequencies.input_value(0).get_node()
    firsts, layers = {name: modules[0] for name, modules in linears(config).items()}, range(config["num_hidden_layers"])
    modules = [{name: f"model.layers.{layer}.{first}" for name, first in firsts.items()} for layer in layers]
    seen = ({name: inputs[node(each[name]).friendly_name] for name in each} for each in [*modules, {"head": "lm_head"}])
    return Checkpoint(config | {"tie_word_embeddings": False}, evaluate(frequencies).ravel(), tensor, seen)
