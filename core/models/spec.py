"""Which models to race, and how to run them."""

import platform
from dataclasses import dataclass
from typing import NamedTuple

from core.errors import Setting, UserError

PRECISIONS = ("int8", "int4", "fp16", "fp32")
KERNELS = ("auto", "standard", "integer", "stateful", "fused")
DRAFT_KERNELS = ("auto", "standard", "fused")
FUSED_BITS = {"int8": 8, "int4": 4}
MIN_CONTEXT = 64
AUTO_DRAFT = "auto"


class Preset(NamedTuple):
    target: str
    draft: str
    expect: str


PRESETS = {
    "default": Preset(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "a clear win on code, math and editing; little or none on long prompts and translation",
    ),
    "quick": Preset(
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "a tie, since the draft is over a third of the target's size; the download is small",
    ),
    "large": Preset(
        "HuggingFaceTB/SmolLM3-3B",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "a stronger target, drafted across two tokenizers; a 6.4 GB download, and 10 GB of memory to convert it",
    ),
    "gpt2": Preset(
        "openai-community/gpt2",
        "distilbert/distilgpt2",
        "a win, since GPT-2 tends to repeat itself; these are base models, which continue your text",
    ),
}


class ModelSpec(NamedTuple):
    """The target's or the draft's share of a `PairSpec`."""

    name: str
    precision: str
    kernels: str
    is_target: bool

    def prefers_fused(self, precision: str) -> bool:
        """By default an INT8 target stays on OpenVINO, as in the paper."""
        return self.kernels == "fused" or (self.kernels == "auto" and (precision == "int4" or not self.is_target))


@dataclass(frozen=True)
class PairSpec:
    target: str = PRESETS["default"].target
    draft: str | None = PRESETS["default"].draft  # or AUTO_DRAFT, which `prepare_pair` replaces
    precision: str = "int8"
    draft_precision: str | None = None  # unless given: INT8 on the fused pass, and the target's on OpenVINO
    device: str = "CPU"
    threads: int | None = None
    max_context: int = 4096
    kernels: str = "auto"
    trust_remote_code: bool = False
    check_memory: bool = True
    draft_kernels: str = "auto"

    def __post_init__(self) -> None:
        choices = {"precision": PRECISIONS, "kernels": KERNELS, "draft_kernels": DRAFT_KERNELS}
        for name, allowed in (choices | ({"draft_precision": PRECISIONS} if self.draft_precision else {})).items():
            if (given := getattr(self, name)) not in allowed:
                raise UserError(Setting(name), f" must be one of {', '.join(allowed)}, not {given!r}.")
        for name, least in (("threads", 1), ("max_context", MIN_CONTEXT)):
            if (given := getattr(self, name)) is not None and given < least:
                raise UserError(Setting(name), f" must be {least} or more, not {given}.")
        if self.device.upper().startswith("NPU"):
            cause = "An NPU runs only fixed shapes, and a race needs passes of any width."
            raise UserError(f"{cause} Use ", Setting("device", "CPU"), " or GPU.")

    @property
    def models(self) -> list[ModelSpec]:
        target = ModelSpec(self.target, self.precision, self.kernels, True)
        precision = self.draft_precision or self.precision
        return [target] if self.draft is None else [target, ModelSpec(self.draft, precision, self.draft_kernels, False)]

    @property
    def on_cpu(self) -> bool:
        return self.device.upper() == "CPU"

    @property
    def on_x86(self) -> bool:
        """Only there were OpenVINO's settings tuned. Elsewhere its plugin chooses the precision."""
        return self.on_cpu and platform.machine().lower() in ("x86_64", "amd64")


def choose_models(pair: str | None, target: str | None, draft: str | None) -> tuple[str, str | None]:
    """A preset's models, or those named. A target named alone has no draft, and lookup drafts for it."""
    if pair is not None and pair not in PRESETS:
        raise UserError(f"No pair is called {pair!r}. Choose {', '.join(PRESETS)}, or give ", Setting("target"), ".")
    preset = PRESETS[pair or "default"]
    if draft is None and (target is None or pair is not None):
        draft = preset.draft
    words = {"none": None, AUTO_DRAFT: AUTO_DRAFT}
    return preset.target if target is None else target, draft and words.get(draft.lower(), draft)
