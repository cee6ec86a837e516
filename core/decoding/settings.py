"""The choices that shape one answer. `core.settings` adds who drafts it."""

import re
import secrets
import warnings
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from core.backends.base import MAX_K
from core.decoding.logprobs import MAX_TOP_LOGPROBS
from core.decoding.schema import MAX_SCHEMA, as_schema
from core.errors import Setting, UserError
from core.models.pair import Pair

MAX_STOPS, LONGEST_STOP = 16, 200
LONGEST_PREDICTION = 200_000  # characters: some 50,000 tokens, which take about 0.1 s to index
SEEDS = 2**32
MAX_BIASES = 1024
ESCAPES = {"\\n": "\n", "\\\\": "\\"}  # in a typed stop text, which takes one line

Seed = Annotated[int, BeforeValidator(lambda seed: secrets.randbelow(SEEDS) if seed in (-1, "-1") else seed)]
Shape = Annotated[Literal["auto", "chain"], BeforeValidator(lambda shape: "auto" if shape == "tree" else shape)]
OptionalText = Annotated[
    Annotated[str, Field(min_length=1)] | None, BeforeValidator(lambda text: None if text == "" else text)
]
Predicted = Annotated[
    str, Field(max_length=LONGEST_PREDICTION), BeforeValidator(lambda text: "" if text is None else text)
]
Stops = Annotated[
    tuple[Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)], ...],
    Field(max_length=MAX_STOPS),
    BeforeValidator(lambda stop: () if stop is None else (stop,) if isinstance(stop, str) else stop),
]
TopLogprobs = Annotated[int | None, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Biases = Annotated[
    dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]],
    Field(max_length=MAX_BIASES),
    BeforeValidator(lambda biases: {} if biases is None else biases),
]

warnings.filterwarnings("ignore", 'Field name "schema" in "DecodingSettings"')  # it hides a method that is deprecated


class DecodingSettings(BaseModel):
    """Decoding settings. Each description completes the sentence "NAME must be …"."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_new_tokens: int = Field(default=128, ge=1, le=1_000_000, description="a whole number from 1 to 1,000,000")
    temperature: float = Field(default=0.0, ge=0, le=5, description="from 0 (greedy) to 5")
    top_p: float = Field(default=1.0, gt=0, le=1, description="above 0 and at most 1 (off)")
    top_k: int = Field(default=0, ge=0, description="a whole number, 0 (off) or more")
    min_p: float = Field(default=0.0, ge=0, le=1, description="from 0 (off) to 1")
    # None is the model's own. A record holds the number that was used.
    repetition_penalty: float | None = Field(default=None, ge=0.1, le=5, description="from 0.1 to 5 (1 is off)")
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2, description="from -2 to 2 (0 is off)")
    presence_penalty: float = Field(default=0.0, ge=-2, le=2, description="from -2 to 2 (0 is off)")
    logit_bias: Biases = Field(default={}, description=f"a map of up to {MAX_BIASES:,} token ids to -100 up to 100")
    seed: Seed = Field(default=0, ge=0, lt=SEEDS, description="a whole number from 0 to 4,294,967,295, or -1 for any")
    k: Annotated[int, Field(ge=1, le=MAX_K)] | Literal["auto"] = Field(
        default="auto", description=f"auto or a whole number from 1 to {MAX_K}"
    )
    rule: Literal["coupled", "rejection"] = Field(default="coupled", description="coupled or rejection")
    raw: bool = Field(default=False, description="true or false")
    exact: bool = Field(default=True, description="true or false")
    shape: Shape = Field(default="auto", description="auto or chain")
    system: OptionalText = Field(default=None, description="text")
    stop: Stops = Field(default=(), description=f"up to {MAX_STOPS} texts, each of 1 to {LONGEST_STOP} characters")
    think: bool = Field(default=False, description="true or false")
    ignore_eos: bool = Field(default=False, description="true or false")
    logprobs: TopLogprobs = Field(default=None, description=f"a whole number from 0 to {MAX_TOP_LOGPROBS}")
    prompt_logprobs: TopLogprobs = Field(default=None, description=f"a whole number from 0 to {MAX_TOP_LOGPROBS}")
    schema: Annotated[dict[str, Any] | None, BeforeValidator(as_schema)] = Field(  # type: ignore[assignment]
        default=None, description=f"a JSON Schema: a JSON object of up to {MAX_SCHEMA:,} characters"
    )
    prediction: Predicted = Field(default="", description=f"text of up to {LONGEST_PREDICTION:,} characters")

    @classmethod
    def parse(cls, /, **values: Any) -> Self:
        """Build settings from a person's input, raising UserError for the first bad value."""
        try:
            return cls(**values)
        except ValidationError as error:
            place = error.errors()[0]["loc"]  # there is none for a name that isn't valid text
            name = str(place[0]) if place else next(name for name in values if name not in cls.model_fields)
            if name not in cls.model_fields:
                raise UserError(f"{name[:40]!r} is not a setting. Use {', '.join(cls.model_fields)}.") from None
            given = "empty" if values[name] is None else repr(values[name])[:40]
            raise UserError(Setting(name), f" must be {cls.model_fields[name].description}, not {given}.") from None

    def but(self, **changes: Any) -> Self:
        return self.parse(**self.model_dump() | changes)

    def for_pair(self, pair: Pair) -> Self:
        """With the target's own value for what was left to it."""
        return self if self.repetition_penalty else self.but(repetition_penalty=pair.repetition_penalty)

    @property
    def same_text(self) -> bool:
        """Whether both decoders choose the same token whenever they see the same logits."""
        return self.temperature == 0 or self.rule == "coupled"


def unescape_stop(typed: str) -> str:
    return re.sub(r"\\[n\\]", lambda escape: ESCAPES[escape[0]], typed)


def escape_stop(stop: str) -> str:
    return stop.replace("\\", "\\\\").replace("\n", "\\n")
