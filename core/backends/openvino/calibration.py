"""What each matrix product of a converted model sees of a text, from which its activations are smoothed."""

from pathlib import Path

import numpy as np

from core.backends.base import Logits
from core.backends.openvino import MODEL_FILE
from core.backends.openvino.graph import matmuls
from core.backends.openvino.openvino_core import openvino_core, runtime_properties
from core.backends.quantization import Floats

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
# GPTQ at 4 bits gains from more tokens: three times as many lowered SmolLM2-360M's KL divergence by 6%.
LONG_CALIBRATION = f"""{CALIBRATION}

The river rises in the northern highlands and flows for 310 miles before it reaches the sea. During the nineteenth
century, its valley was known for wool and iron, but most of the mills had closed by the end of the Second World War.
According to a study published in 2016, the population has since recovered, largely because of the university.

Police said on Friday that two men had been arrested after the match, which the home team won 3-1. A spokesman for the
club added that it was "deeply disappointed" and would not comment further while the investigation continues.

User: I've been feeling tired lately, and I can't sleep. What should I do?
Assistant: I'm sorry to hear that. There are several things you could try, such as going to bed at the same time every
night. However, if the problem lasts for more than a few weeks, it's important to talk to your doctor.

She opened the door slowly and looked into the dark room. Nobody was there, only a letter on the table, and when she
picked it up her hands began to shake. Il était déjà trop tard pour répondre.

Cells store energy as ATP, a molecule that is produced when glucose reacts with oxygen. Let x be the price of one book.
Then 3x + 5 = 26, so each book costs $7. {{"id": 42, "status": "shipped", "tags": ["new", "sale"], "total": 19.99}}"""


def calibrate(folder: Path, tokens: list[int], held_out: list[int], threads: int) -> tuple[dict[str, Floats], Logits]:
    """Each product's inputs on `tokens`, by its node's name; and the logits on other text, to judge the result by."""
    graph = openvino_core().read_model(folder / MODEL_FILE)
    groups = matmuls(graph)
    graph.add_outputs([group[0].input_value(0) for group in groups])
    compiled = openvino_core().compile_model(graph, "CPU", runtime_properties("fp32", threads))

    def outputs(text: list[int]) -> list[Floats]:
        ids = np.array([text], np.int64)
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(len(text), dtype=np.int64)[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        results = compiled.create_infer_request().infer({port.any_name: inputs[port.any_name] for port in graph.inputs})
        return [each.reshape(len(text), -1) for each in results.to_tuple()]

    reference, (_, *seen) = outputs(held_out)[0], outputs(tokens)
    return {node.friendly_name: each for group, each in zip(groups, seen, strict=True) for node in group}, reference
