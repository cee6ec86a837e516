"""Whether this CPU gains by the integer products of `integer.py`, and the job that prepares them."""

import json
import time
from contextlib import closing
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from numpy.typing import NDArray

from core.models.base import Feed, Logits
from core.models.costs import CLEARLY_FASTER
from core.models.runtime import integer
from core.models.runtime.graph import products, read_paged
from core.models.runtime.openvino_core import openvino_core
from core.models.runtime.paged import PagedModel
from core.models.runtime.selfcheck import SAMPLE, divergence
from core.models.tokenizer import Tokenizer

MIN_PARAMETERS = 600e6  # in smaller models, the extra nodes cost what the kernel saves
FORMS: tuple[integer.Form, ...] = get_args(integer.Form)
PROBED_WIDTHS = (1, 6, 16)
PROBE_REPEATS = 25
MAX_DIVERGENCE = 0.015
ACCURACY_FILE = "accuracy.json"
CALIBRATION = """Here are some notes from Tuesday's meeting. Please summarize them, then answer the questions.

Mrs Okafor (54) told the council that the old bridge, built in 1897, would close on 3 March. "We have no
choice," she said. Der Umweg über die Nordstraße dauert etwa zwölf Minuten. ¿Cuánto costará? 大约两百万。

1. If 240 cars pass each hour, how many pass in 7.5 hours? **Answer:** 240 * 7.5 = 1,800.
2. Who wrote the report, and why does it matter?

```python
def detour_minutes(cars: list[dict]) -> float:
    return sum(car["km"] / 0.6 for car in cars if not car.get("local"))
```
In conclusion, I would be glad to hear your thoughts. Thank you!"""


class Choice(NamedTuple):
    form: integer.Form  # the faster one here
    pays: bool  # whether it beats the standard kernels


def probe(properties: dict[str, Any]) -> Choice:
    """Time the kernels on weights too large for the CPU's caches, as a pass meets them."""
    size, layers = 4096, 12
    weights = np.random.default_rng(0).integers(0, 64, (layers, size, size), np.int8)
    scales = np.full(size, 1e-3, np.float32)

    def compiled(form: integer.Form | None) -> ov.InferRequest:
        parameter = ops.parameter([-1, 1, size], np.float32)
        x = parameter.output(0)
        for layer in weights:
            if form:
                x = integer.multiply(x, integer.IntegerWeights(layer, scales, scales, scales), form)
            else:  # as a conversion stores them
                stored, zero = (ops.convert(each.view(np.uint8), np.float32) for each in (layer, layer[:, :1].copy()))
                x = ops.matmul(x, ops.multiply(ops.subtract(stored, zero), scales[:, None]), False, True).output(0)
            x = ops.sigmoid(x).output(0)
        return openvino_core().compile_model(ov.Model([x], [parameter]), "CPU", properties).create_infer_request()

    requests = {form: compiled(form) for form in (None, *FORMS)}
    seconds = {form: np.zeros((len(PROBED_WIDTHS), PROBE_REPEATS)) for form in requests}
    for (place, width), repeat, form in product(enumerate(PROBED_WIDTHS), range(PROBE_REPEATS), requests):
        began = time.perf_counter()
        requests[form].infer([np.ones((width, 1, size), np.float32)])
        seconds[form][place, repeat] = time.perf_counter() - began
    return choose({form: typical_share(seconds[form], seconds[None]) for form in FORMS})


def typical_share(seconds: NDArray[np.float64], standard: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each width, the typical ratio of two timings made side by side, which a machine's drift moves alike."""
    return np.asarray(np.median(seconds / standard, axis=1))


def choose(shares: dict[integer.Form, NDArray[np.float64]]) -> Choice:
    """Given each form's time at each of PROBED_WIDTHS, over that of the standard kernels."""
    form = min(shares, key=lambda form: shares[form].mean())
    # Plain decoding must not pay for it, beyond the probe's own error: on Zen 4 it reads 0.96, give or take 0.05.
    # A tie, as on Ice Lake, goes to the standard kernels, which are faster there on a real model.
    return Choice(form, bool(shares[form][0] < 1.05 and shares[form].mean() < CLEARLY_FASTER))


def prepare_integer(
    model: str | Path, out: str | Path, form: integer.Form, threads: int, trust_remote_code: bool
) -> None:
    """Calibrate, write the integer weights, and note how far they move the logits on other text."""
    model, out = Path(model), Path(out)
    tokenizer = Tokenizer.load(model, trust_remote_code)
    calibration, held_out = tokenizer.encode(CALIBRATION)[:256], tokenizer.encode(SAMPLE)[:128]
    properties = {
        "INFERENCE_PRECISION_HINT": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "KV_CACHE_PRECISION": "f16",
        "INFERENCE_NUM_THREADS": threads,
    }
    graph = read_paged(model)
    graph.add_outputs([group[0].input_value(0) for group in products(graph)])
    tapped = PagedModel(graph, properties, 256, 256)
    reference = _logits(tapped, held_out)
    _logits(tapped, calibration)
    activations = [np.array(tensor.data) for tensor in tapped.request.output_tensors[1:]]
    del tapped
    integer.save(graph, activations, out)

    graph = read_paged(model)
    integer.rewrite(graph, out, form)
    moved = divergence(reference, _logits(PagedModel(graph, properties, 256, 256), held_out))
    (out / ACCURACY_FILE).write_text(json.dumps({"divergence": float(moved[1:].mean())}))


def accurate_enough(prepared: Path) -> bool:
    return bool(json.loads((prepared / ACCURACY_FILE).read_text())["divergence"] < MAX_DIVERGENCE)


def _logits(model: PagedModel, tokens: list[int]) -> Logits:
    with closing(model.open(len(tokens))) as sequence:
        return model.forward([Feed(sequence, tokens, len(tokens), is_prompt=True)])[0]
