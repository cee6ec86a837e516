"""Conversion and quantization. `jobs.run_job` calls this in a child process."""

from pathlib import Path

from core.models.store.checks import missing_weights
from core.models.store.source import copy_small_files


def export(model: str, out: str, precision: str, trust_remote_code: bool) -> None:
    _check_weights(model, trust_remote_code)
    from optimum.exporters.openvino.model_configs import GemmaOpenVINOConfig
    from optimum.intel import OVModelForCausalLM, OVWeightQuantizationConfig

    # optimum-intel stops Gemma 1 to 3 at transformers 5.0. With our pins they convert rightly: see test_families.py.
    GemmaOpenVINOConfig.MAX_TRANSFORMERS_VERSION = None
    quantization = {
        # Symmetric weights need no zero point, which makes wide passes faster on AVX2.
        "int8": OVWeightQuantizationConfig(bits=8, sym=True),
        # On SmolLM2-135M, zero points, AWQ without data and small groups together take KL from 0.30 to 0.17.
        "int4": OVWeightQuantizationConfig(
            bits=4, sym=False, group_size=32, group_size_fallback="adjust", quant_method="awq"
        ),
    }.get(precision)
    converted = OVModelForCausalLM.from_pretrained(
        model,
        export=True,
        compile=False,
        trust_remote_code=trust_remote_code,
        # Left to itself, optimum quantizes every model of over a billion parameters.
        **({"quantization_config": quantization} if quantization else {"load_in_8bit": False}),
    )
    if precision == "fp16":
        converted.half()
    converted.save_pretrained(out)
    copy_small_files(Path(model), Path(out))


def _check_weights(model: str, trust_remote_code: bool) -> None:
    """Load the model once by itself, since the exporter keeps what transformers found to itself. The file is mapped."""
    from transformers import AutoModelForCausalLM

    options = {"output_loading_info": True, "ignore_mismatched_sizes": True, "trust_remote_code": trust_remote_code}
    _, found = AutoModelForCausalLM.from_pretrained(model, dtype="auto", **options)
    if missing := [*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])]:
        raise missing_weights("The model", missing, found["unexpected_keys"])
