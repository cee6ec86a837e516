"""The choices that shape one race: how to decode, and who drafts."""

from pydantic import Field, field_validator

from core.decoding.settings import DecodingSettings
from core.drafters import DRAFTERS

NO_DRAFTER = "none"
PAPER = {"drafter": "model", "k": 5, "rule": "rejection"}
PAPER_TEMPERATURE = 1.0  # the paper names none, and this one leaves the model's distribution as it is


def drafter_names() -> list[str]:
    return ["auto", *dict.fromkeys(drafter.name for drafter in DRAFTERS), NO_DRAFTER]


class Settings(DecodingSettings):
    drafter: str = Field(default="auto", description=f"one of {', '.join(drafter_names())}")

    @field_validator("drafter")
    @classmethod
    def _is_in_the_table(cls, name: str) -> str:
        if name not in drafter_names():
            raise ValueError("no drafter has this name")
        return name
