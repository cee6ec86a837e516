"""The backend that works on any device: the model as converted, which keeps its KV cache to itself.

Such a model only ever appends to its cache. Reading the cache out, cutting it and writing it back takes longer than
a whole pass, so a rollback masks the rejected tokens instead:

    after a round      a b c x y          x and y were rejected, and d comes next
    after the next     a b c . . d        x and y stay, and attention ignores them

The holes change the order of attention's sums, and so the rounding: logits are close, but not bit-identical.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from core.backends.base import Feed, LanguageModel, Logits, Sequence, usual_pool
from core.backends.blocks import BLOCK, Key
from core.backends.openvino.graph import read_stateful
from core.backends.openvino.openvino_core import openvino_core

FEW_HOLES = 256  # clearing them out copies the whole cache, so this many are always left alone

States = dict[str, NDArray[Any]]  # keys and values by name, each [..., token, size]


@dataclass(eq=False)
class RequestCache:
    """The KV cache inside one of OpenVINO's infer requests."""

    request: ov.InferRequest
    slots: list[int] = field(default_factory=list)  # where each token of the text lies
    filled: int = 0  # slots in use, holes included

    def read(self, length: int) -> States:
        """The first tokens, without holes."""
        return {state.name: state.state.data[..., self.slots[:length], :] for state in self.request.query_state()}

    def write(self, states: States) -> None:
        for state in self.request.query_state():
            state.state = ov.Tensor(np.ascontiguousarray(states[state.name]))
        self.filled = next(iter(states.values())).shape[-2]
        self.slots = list(range(self.filled))


class StatefulModel(LanguageModel):
    def __init__(self, folder: Path, device: str, properties: dict[str, Any], max_context: int) -> None:
        graph = read_stateful(folder)
        self._compiled = openvino_core().compile_model(graph, device, properties)
        self._inputs = {name for port in self._compiled.inputs for name in port.names}
        self._caches: dict[Sequence, RequestCache] = {}
        self._blocks: dict[Key, States] = {}  # the prefix cache's, copied out of the requests that computed them
        self.pool, self.max_context = usual_pool(max_context), max_context
        self.vocabulary = graph.output(0).partial_shape[-1].get_length()
        self.cache_bytes_per_token = sum(
            2 * int(np.prod([size.get_length() for size in variable.get_info().data_shape if size.is_static]))
            for variable in graph.get_variables()
        )

    def release(self, sequence: Sequence) -> None:
        if sequence in self._caches:
            self._save_blocks(sequence)
            del self._caches[sequence]
        super().release(sequence)
        self._drop_evicted()

    def forget(self, owner: str) -> None:
        super().forget(owner)
        self._drop_evicted()

    def forward(self, feeds: list[Feed]) -> list[Logits]:
        return [self._append(self._rolled_back(feed.sequence, len(feed.tokens)), feed) for feed in feeds]

    def _rolled_back(self, sequence: Sequence, coming: int) -> RequestCache:
        """A sequence's cache, holding as many tokens as the sequence now has."""
        length = sequence.length
        if length + coming > sequence.capacity:
            raise ValueError("More tokens than the sequence reserved.")
        if sequence not in self._caches or length == 0:
            self._caches[sequence] = RequestCache(self._compiled.create_infer_request())
            if length:
                self._load_blocks(sequence)
        cache = self._caches[sequence]
        del cache.slots[length:]
        holes = cache.filled - length
        # Holes take time and memory, and an attention window would count them as tokens.
        if holes > max(length, FEW_HOLES) or (holes and cache.filled + coming > self.max_context):
            cache.write(cache.read(length))
        return cache

    def _append(self, cache: RequestCache, feed: Feed) -> Logits:
        count, positions = len(feed.tokens), feed.sequence.extend(feed)
        cache.slots += range(cache.filled, cache.filled + count)
        cache.filled += count
        mask = np.zeros((1, cache.filled), np.int64)
        mask[0, cache.slots] = 1
        inputs = {
            "input_ids": np.array([feed.tokens], np.int64),
            "attention_mask": mask,
            "position_ids": np.array([positions], np.int64),
            "beam_idx": np.zeros(1, np.int32),
            "logit_rows": np.arange(count - feed.logits_to_keep, count, dtype=np.int32),
        }
        cache.request.infer({name: inputs[name] for name in inputs.keys() & self._inputs}, share_outputs=True)
        return np.array(cache.request.get_output_tensor(0).data[0, -feed.logits_to_keep :], np.float32)

    def _save_blocks(self, sequence: Sequence) -> None:
        """Reading states out is slow, so it waits until the sequence closes, or another wants its blocks."""
        cache = self._caches[sequence]
        keys = self.pool.tables[sequence].keys[: len(cache.slots) // BLOCK]
        if unsaved := {key: place * BLOCK for place, key in enumerate(keys) if key not in self._blocks}:
            states = cache.read(len(keys) * BLOCK)
            for key, start in unsaved.items():
                self._blocks[key] = {name: rows[..., start : start + BLOCK, :].copy() for name, rows in states.items()}

    def _load_blocks(self, sequence: Sequence) -> None:
        for other in self._caches:
            self._save_blocks(other)
        blocks = [self._blocks[key] for key in self.pool.tables[sequence].keys]
        self._caches[sequence].write({name: np.concatenate([each[name] for each in blocks], -2) for name in blocks[0]})

    def _drop_evicted(self) -> None:
        wanted = {*self.pool.cached, *(key for table in self.pool.tables.values() for key in table.keys)}
        self._blocks = {key: states for key, states in self._blocks.items() if key in wanted}
