"""The memory and disk that models will need, checked before anything is downloaded."""

import os
import shutil
from pathlib import Path

from core import machine
from core.backends.base import pool_tokens
from core.backends.blocks import BLOCK
from core.backends.openvino.copy_on_write import BRANCH_BLOCKS, BRANCHES
from core.errors import Setting, UserError
from core.models.spec import PairSpec
from core.models.store.source import Source
from core.progress import size_text

RUNTIME_MEMORY = 0.8e9  # Python, torch and OpenVINO themselves, and a pass's activations
# These two follow measured peaks: 5.7 GB to convert the default pair, 6.4 GB to race it, and 8.7 GB for the large one.
CONVERSION_OVERHEAD = 1.5  # times the original's weights
LOADED_OVERHEAD = 2.25  # the mapped file, the copy that the kernels repack, and activations
UNPACKED_BYTES = 2  # for each parameter: OpenVINO's Arm plugin may unpack the weights to 16-bit floats
LOGIT_ROWS = 16 * 17  # in one step of a full server: sixteen requests, each with the longest chain


def check_memory(spec: PairSpec, models: list[tuple[Source, str]]) -> None:
    """For the target and the draft, each at its precision, in a server whose KV pools are full."""
    running, converting = 0.0, 0.0
    for source, precision in models:
        size = source.size_at(precision)
        unpacked = UNPACKED_BYTES * source.parameters * (spec.on_cpu and not spec.on_x86)
        tokens = pool_tokens(source.context_within(spec.max_context)) + BRANCHES * BRANCH_BLOCKS * BLOCK
        running += max(LOADED_OVERHEAD * size, size + unpacked)
        running += tokens * source.cache_values_per_token * (4 if precision == "fp32" else 2)
        running += 4 * LOGIT_ROWS * source.config.get("vocab_size", 0)
        if not source.converted:
            converting = max(converting, CONVERSION_OVERHEAD * source.size_at("fp32"))
    needed = RUNTIME_MEMORY + max(running, converting)
    if needed > (available := machine.available_memory()):
        raise UserError(
            f"These models need about {size_text(needed)} of memory, and {size_text(available)} is free. ",
            *("Close other programs, lower ", Setting("max_context"), ", or choose smaller models, such as "),
            *(Setting("pair", "quick"), ". ", Setting("check_memory", False), " tries anyway."),
        )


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
