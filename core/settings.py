"""The choices that shape one race."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from core.errors import UserError

MAX_K = 16


class Settings(BaseModel):
    """Decoding settings. Each description completes the sentence "NAME must be …"."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_new_tokens: int = Field(default=128, ge=1, le=1_000_000, description="a whole number from 1 to 1,000,000")
    temperature: float = Field(default=0.0, ge=0, le=5, description="from 0 (greedy) to 5")
    top_p: float = Field(default=1.0, gt=0, le=1, description="above 0 and at most 1 (off)")
    top_k: int = Field(default=0, ge=0, description="a whole number, 0 (off) or more")
    repetition_penalty: float = Field(default=1.0, ge=0.1, le=5, description="from 0.1 to 5 (1 is off)")
    seed: int = Field(default=0, ge=0, lt=2**32, description="a whole number from 0 to 4,294,967,295")
    k: Annotated[int, Field(ge=1, le=MAX_K)] | Literal["auto"] = Field(
        default="auto", description=f"auto or a whole number from 1 to {MAX_K}"
    )
    drafter: Literal["auto", "model", "lookup"] = Field(default="auto", description="auto, model or lookup")
    rule: Literal["coupled", "rejection"] = Field(default="coupled", description="coupled or rejection")
    raw: bool = Field(default=False, description="true or false")
    exact: bool = Field(default=True, description="true or false")

    @classmethod
    def parse(cls, /, **values: Any) -> Self:
        """Build settings from a person's input, raising UserError for the first bad value."""
        try:
            return cls(**values)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            if name not in cls.model_fields:
                raise UserError(f"{name[:40]!r} is not a setting. Use {', '.join(cls.model_fields)}.") from None
            given = "empty" if values[name] is None else repr(values[name])[:40]
            rule = cls.model_fields[name].description
            raise UserError(f"{name.replace('_', '-')} must be {rule}, not {given}.") from None

    def but(self, **changes: Any) -> Self:
        return self.parse(**self.model_dump() | changes)

    @property
    def same_text(self) -> bool:
        """Whether both decoders choose the same token whenever they see the same logits."""
        return self.temperature == 0 or self.rule == "coupled"


PAPER = {"drafter": "model", "k": 5, "rule": "rejection"}
