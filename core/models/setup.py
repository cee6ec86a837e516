"""What a record says of the models and the machine."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, WrapValidator

from core.errors import Notice

Count = Annotated[int, Field(ge=0, lt=2**48)]
# pydantic would make a plain string of a Notice, and front ends could no longer word its settings.
Note = Annotated[str, WrapValidator(lambda text, check: text if isinstance(text, Notice) else check(text))]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class ModelInfo(Frozen):
    name: str
    parameters: Count
    precision: str
    kernels: str
    weights_bytes: Count
    max_context: Count
    context_limit: Count | None = None  # the model's own, past which `max_context` can't be raised
    cache_bytes_per_token: Count


class Setup(Frozen):
    """The models and the machine."""

    target: ModelInfo
    draft: ModelInfo | None
    device: str
    processor: str
    system: str
    threads: Count
    openvino: str
    bit_identical: bool  # the check at load found logits independent of a pass's width
    exact_overhead: float = Field(default=0, ge=0)  # the share by which exact mode slows a plain pass
    pass_costs: list[float] = []  # if measured: the target's time for one row, two rows and so on, in plain passes
    path_reason: Note = ""  # why the target runs on the kernels that it does; it follows "because"
    draft_path_reason: Note = ""
    can_fuse: bool = False  # whether the target could run on the fused pass
    came_converted: bool = False  # the target then has no weights of another precision
    notes: list[Note] = []
