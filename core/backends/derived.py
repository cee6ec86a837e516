"""The weights that the integer and the fused kernels need. Each is made once, as a job, and judged on a sample."""

import json
from pathlib import Path

import numpy as np

from core.backends.base import LanguageModel, Logits
from core.backends.openvino import integer
from core.backends.openvino.calibration import calibrate
from core.backends.openvino.graph import read_paged
from core.backends.openvino.llama import read_llama
from core.backends.openvino.openvino_core import runtime_properties
from core.backends.openvino.paged import PagedModel
from core.backends.selfcheck import divergence
from core.backends.uncached import read_afresh

ACCURACY_FILE, REFERENCE_FILE = "accuracy.json", "reference.npz"


def prepare_integer(model: str, out: str, calibration: list[int], sample: list[int], threads: int) -> None:
    """Also notes how far they move the logits of the sample."""
    inputs, reference = calibrate(Path(model), calibration, sample, threads)
    graph = read_paged(Path(model))
    integer.save(graph, inputs, Path(out))
    integer.rewrite(graph, Path(out))
    rewritten = PagedModel(graph, runtime_properties("int8", threads), len(sample))
    (Path(out) / ACCURACY_FILE).write_text(json.dumps({"divergence": _moved(reference, rewritten, sample)}))


def fuse_conversion(model: str, out: str, bits: int, calibration: list[int], sample: list[int], threads: int) -> None:
    """For a model whose checkpoint isn't at hand. OpenVINO's logits are then the reference."""
    from core.backends.fused import weights

    inputs, reference = calibrate(Path(model), calibration, sample, threads)
    weights.write(Path(out), read_llama(Path(model), inputs), bits)
    save_reference(Path(out), sample, reference)


def save_reference(out: Path, sample: list[int], logits: Logits) -> None:
    """So that each start can check the fused pass without running the model in another way too."""
    shifted = logits - logits.max(axis=1, keepdims=True)  # 16 bits are then most exact where it matters
    np.savez(out / REFERENCE_FILE, tokens=sample, logits=shifted.astype(np.float16))


def fused_divergence(prepared: Path, model: LanguageModel) -> float:
    with np.load(prepared / REFERENCE_FILE) as reference:
        return _moved(reference["logits"], model, reference["tokens"].tolist())


def _moved(reference: Logits, model: LanguageModel, sample: list[int]) -> float:
    """The mean KL divergence, but for the first token, which has no context."""
    return float(divergence(reference, read_afresh(model, sample, len(sample)))[1:].mean())
