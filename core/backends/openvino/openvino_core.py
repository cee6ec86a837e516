"""The process's one OpenVINO `Core`, and the properties that models are compiled with."""

from functools import cache
from typing import Any

import openvino as ov
import openvino.opset13 as ops

from core.errors import UserError

VERSION: str = ov.get_version()


@cache
def openvino_core() -> ov.Core:
    """Each Core's CPU plugin swaps the thread's signal stack for its own, and swaps back when it is freed.

    Several that are freed out of order leave a stack that no longer exists, and then Ctrl-C crashes the process.
    """
    return ov.Core()


def runtime_properties(
    precision: str, threads: int | None, pin_precision: bool = True, device: str = "CPU"
) -> dict[str, Any]:
    """Full precision is pinned on any device, since a plugin's own choice may be 16 bits."""
    is_pinned = pin_precision or precision == "fp32"
    properties: dict[str, Any] = {
        "INFERENCE_PRECISION_HINT": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 64 if precision.startswith("int") else 0,
        # The default 8-bit cache shares scales across a block, so rejected tokens would disturb kept ones.
        "KV_CACHE_PRECISION": "f32" if precision == "fp32" else "f16",
    }
    properties = properties if is_pinned else {}
    if device == "CPU":
        # Left alone, OpenVINO pins threads, so two programs may share a core. It also takes a graph with a convolution
        # for an image model, and gives it a hybrid CPU's slow cores too, which every step would then wait for.
        properties |= {"ENABLE_CPU_PINNING": False, "SCHEDULING_CORE_TYPE": "ANY_CORE" if threads else "PCORE_ONLY"}
    return properties | ({"INFERENCE_NUM_THREADS": threads} if threads and device == "CPU" else {})


@cache
def default_threads() -> int:
    """As many as OpenVINO takes when left alone: on a hybrid CPU, the fast cores."""
    x = ops.parameter([1], ov.Type.f32)
    compiled = openvino_core().compile_model(
        ov.Model([ops.relu(x)], [x]), "CPU", runtime_properties("int8", None, False)
    )
    return int(compiled.get_property("INFERENCE_NUM_THREADS"))


def processor_name(device: str) -> str:
    core = openvino_core()
    if not any(device in (listed, listed.split(".")[0]) for listed in core.available_devices):
        raise UserError(f"OpenVINO finds no device called {device}. Choose from: {', '.join(core.available_devices)}.")
    return str(core.get_property(device, "FULL_DEVICE_NAME")).strip()
