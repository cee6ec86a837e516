"""Rewrites of a converted model's graph. The only user of OpenVINO's private transformations."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino._offline_transformations import paged_attention_transformation

from core.backends.base import UnsupportedError
from core.backends.openvino import MODEL_FILE
from core.backends.openvino.openvino_core import openvino_core
from core.backends.quantization import Floats

PAGED_INPUTS = {
    "input_ids",
    "position_ids",
    "max_context_len",
    "past_lens",
    "subsequence_begins",
    "block_indices_begins",
    "block_indices",
}


def read_paged(folder: Path, paddable: bool = False) -> ov.Model:
    """Read a model with paged attention and an input, `logit_rows`, that picks the rows to project."""
    graph = openvino_core().read_model(folder / MODEL_FILE)
    try:
        paged_attention_transformation(graph)
    except RuntimeError as error:
        raise UnsupportedError("OpenVINO has no paged attention for this model") from error
    names = {port.any_name for port in graph.inputs if "_cache." not in port.any_name}
    if graph.get_sinks() or names != PAGED_INPUTS:
        raise UnsupportedError("the model keeps state that paged attention doesn't cover")
    if not _gather_before_head(graph, axis=0):
        raise UnsupportedError("the model's output projection was not found")
    if paddable:
        _pad_attention(graph)
    graph.validate_nodes_and_infer_types()
    return graph


def read_stateful(folder: Path) -> ov.Model:
    """Read a model as it is, but with `logit_rows` too."""
    graph = openvino_core().read_model(folder / MODEL_FILE)
    _gather_before_head(graph, axis=1)
    graph.validate_nodes_and_infer_types()
    return graph


def matmuls(graph: ov.Model) -> list[list[ov.Node]]:
    """The graph's weight products, grouped by the activations that they share."""
    groups: dict[ov.Output, list[ov.Node]] = defaultdict(list)
    for node in graph.get_ordered_ops():
        if node.get_type_name() == "MatMul":
            weights = node.get_input_partial_shape(1)
            if weights.is_static and len(weights) == 2:
                groups[node.input_value(0)].append(node)
    return list(groups.values())


def replace_matmuls(group: list[ov.Node], joint: ov.Output) -> None:
    """`joint` holds the group's outputs side by side."""
    widths = [node.get_output_partial_shape(0)[-1].get_length() for node in group]
    parts = ops.variadic_split(joint, -1, widths).outputs() if len(group) > 1 else [joint]
    for node, part in zip(group, parts, strict=True):
        is_flatter = len(node.get_output_partial_shape(0)) < len(part.partial_shape)
        node.output(0).replace(ops.squeeze(part, [1]).output(0) if is_flatter else part)


def weights_of(product: ov.Node) -> Floats:
    """As [output][input]."""
    weights = evaluate(product.input_value(1).get_node())
    return weights if product.get_attributes()["transpose_b"] else weights.T


def evaluate(node: ov.Node) -> Floats:
    """The value of a constant, or of the nodes that decompress one."""
    kind = node.get_type_name()
    if kind == "Constant" and node.get_element_type() == ov.Type.bf16:  # the upper half of a float; NumPy lacks it
        return np.asarray(node.get_data().view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if kind == "Constant" and node.get_element_type().bitwidth >= 8:
        return np.asarray(node.get_data(), np.float32)
    if kind not in ("Convert", "Multiply", "Subtract"):
        raise UnsupportedError("its weights are not plain INT8")
    first, *second = (evaluate(source.get_node()) for source in node.input_values())
    return first if kind == "Convert" else first * second[0] if kind == "Multiply" else first - second[0]


def _gather_before_head(graph: ov.Model, axis: int) -> bool:
    """Projecting every prompt position onto the vocabulary would waste time and 200 KB a token."""
    head = graph.get_results()[0]
    while head.get_type_name() != "MatMul" and head.inputs():
        head = head.input_value(0).get_node()
    if found := bool(head.inputs()) and len(head.get_input_partial_shape(0)) > axis + 1:
        _gather_rows(head.input(0), _index_input(graph, "logit_rows"), axis)
    return found


def _pad_attention(graph: ov.Model) -> None:
    """Let attention, and only attention, see extra rows.

    The CPU plugin has two attention kernels that round differently. It takes one when a pass has
    fewer sequences than threads, and the other when it has enough or holds a multi-token sequence.
    So a dummy sequence pins the second kernel: of one token where that makes enough, and otherwise
    of two, which costs a pass 2% more. Added here instead of at the model's input, its rows skip the
    matrix products, where the time goes.
    """
    padded, real = _index_input(graph, "attention_rows"), _index_input(graph, "real_rows")
    for node in graph.get_ordered_ops():
        if node.get_type_name() == "PagedAttentionExtension":
            for query_key_or_value in node.inputs()[:3]:
                _gather_rows(query_key_or_value, padded)
            for reader in node.output(0).get_target_inputs():
                _gather_rows(reader, real)


def _gather_rows(port: ov.Input, rows: ov.Output, axis: int = 0) -> None:
    port.replace_source_output(ops.gather(port.get_source_output(), rows, axis).output(0))


def _index_input(graph: ov.Model, name: str) -> ov.Output:
    parameter = ops.parameter([-1], ov.Type.i32, name=name)
    parameter.output(0).set_names({name})
    graph.add_parameters([parameter])
    return parameter.output(0)
