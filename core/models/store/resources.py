"""The memory and disk that models will need, checked before anything is downloaded."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants

from core import machine
from core.backends.base import pool_tokens
from core.backends.blocks import BLOCK
from core.backends.openvino.copy_on_write import BRANCH_BLOCKS, BRANCHES
from core.errors import Notice, Setting, UserError
from core.models.spec import FUSED_BITS, PairSpec
from core.models.store.conversions import Entry, store_root
from core.models.store.source import Source
from core.progress import size_text

BYTES_PER_WEIGHT = {"int4": 0.65, "int8": 1.0, "fp16": 2.0, "fp32": 4.0}  # once converted for OpenVINO
RUNTIME_MEMORY = 0.8e9  # Python, torch and OpenVINO themselves, and a pass's activations
# These two follow measured peaks: 5.7 GB to convert the default pair, 6.4 GB to race it, and 8.7 GB for the large one.
CONVERSION_OVERHEAD = 1.5  # times the original's weights
LOADED_OVERHEAD = 2.25  # the mapped file, the copy that the kernels repack, and activations
UNPACKED_BYTES = 2  # for each parameter: OpenVINO's Arm plugin may unpack the weights to 16-bit floats
LAYERWISE_ROWS = 10_000  # of floats as wide as the MLP, that are held while a checkpoint is quantized
LOGIT_ROWS = 16 * 17  # in one step of a full server: sixteen requests, each with the longest chain


class Plan(NamedTuple):
    """How one model gets the weights that it will run on."""

    source: Source
    precision: str
    fused: bool = False
    entry: Entry | None = None  # to make from the source, unless that is ready as it is
    fallback: Source | None = None  # what serves if the entry can't be made

    @property
    def size(self) -> float:
        """The bytes of those weights."""
        source, config = self.source, self.source.resolved_config
        if self.fused and self.entry:  # the embeddings and the head each stay at 8 bits
            table = config["vocab_size"] * config["hidden_size"]
            in_layers = source.parameters - table * (1 if config["tie_word_embeddings"] else 2)
            return float(2 * table + in_layers * FUSED_BITS[self.precision] / 8)
        if source.precision:
            return source.weights_bytes
        return min(source.parameters * BYTES_PER_WEIGHT[self.precision], source.checkpoint_bytes)

    @property
    def memory_to_prepare(self) -> float:
        source = self.source
        if self.entry is None or (source.converted and not self.fused):
            return 0
        if source.converted:  # OpenVINO runs it on the calibration text
            return RUNTIME_MEMORY + LOADED_OVERHEAD * source.weights_bytes
        if self.fused:
            return RUNTIME_MEMORY + LAYERWISE_ROWS * 4 * int(source.resolved_config["intermediate_size"])
        return CONVERSION_OVERHEAD * source.checkpoint_bytes

    def memory_to_run(self, spec: PairSpec) -> float:
        """With its KV pool full, as in a busy server."""
        source, tokens = self.source, pool_tokens(self.source.context_within(spec.max_context))
        weights = self.size  # the fused pass maps them, and makes no copy
        if not self.fused:
            unpacked = UNPACKED_BYTES * source.parameters * (spec.on_cpu and not spec.on_x86)
            weights = max(LOADED_OVERHEAD * weights, weights + unpacked)
            tokens += BRANCHES * BRANCH_BLOCKS * BLOCK
        cache = tokens * source.cache_values_per_token * (4 if self.precision == "fp32" else 2)
        return weights + cache + 4 * LOGIT_ROWS * int(source.config.get("vocab_size", 0))


def check_memory(spec: PairSpec, plans: list[Plan]) -> None:
    """`plans` are the target's and the draft's."""
    to_run = RUNTIME_MEMORY + sum(plan.memory_to_run(spec) for plan in plans)
    to_prepare = RUNTIME_MEMORY + max(plan.memory_to_prepare for plan in plans)
    if (lacking := max(to_run, to_prepare) - (available := machine.available_memory())) <= 0:
        return
    need = f"{size_text(to_run)} of memory to run"
    if to_prepare > to_run:
        need = f"{size_text(to_prepare)} of memory to prepare, once, and {size_text(to_run)} to run"
    int4 = Notice(Setting("precision", "int4"), ", ") if plans[0].precision != "int4" else ""
    shorter = Notice("a lower ", Setting("max_context"), ", ") if to_run > available else ""
    raise UserError(
        f"These models need about {need}: {size_text(lacking)} more than is free. Close other programs, or try ",
        *(int4, shorter, "smaller models or ", Setting("pair", "quick"), ". "),
        *(Setting("check_memory", False), " tries anyway."),
    )


def disk_needs(plans: list[Plan]) -> dict[Path, float]:
    pending = [plan for plan in plans if plan.entry]
    # The converter first writes a full 16-bit copy, and deletes it afterwards.
    scratch = max([0, *(2 * plan.source.parameters for plan in pending if not (plan.fused or plan.source.converted))])
    downloads = sum(sum(plan.source.downloads.values()) for plan in pending)
    return {store_root(): scratch + sum(plan.size for plan in pending), Path(constants.HF_HUB_CACHE): downloads}


def check_disk(needs: dict[Path, float]) -> None:
    existing = {path: next(p for p in (path, *path.resolve().parents) if os.path.exists(p)) for path in needs}  # noqa: PTH110
    for path, place in existing.items():
        if needs[path] and not os.access(place, os.W_OK):  # a read-only disk may also report no free space
            raise UserError(
                f"Can't write to {path}: {place} is read-only. "
                "Make it writable, or point DRAFTRACE_CACHE and HF_HOME at a folder that is."
            )
        needed = sum(size for other, size in needs.items() if existing[other].stat().st_dev == place.stat().st_dev)
        if needs[path] and needed > (free := shutil.disk_usage(place).free):
            raise UserError(
                f"These models need about {size_text(needed)} of disk at {path}, and {size_text(free)} is free. "
                "Free some space, or point DRAFTRACE_CACHE and HF_HOME at a larger disk."
            )
