"""The record of a race: all that was measured, and the source of every figure, pane and plot."""

import json
from typing import Any, Self

from pydantic import Field, ValidationError, computed_field, model_validator

from core.backends.base import PREFILL_CHUNK
from core.conversation import Message
from core.errors import UserError
from core.models.setup import Count, Frozen, Setup
from core.racing import metrics
from core.racing.contenders import CHALLENGER
from core.racing.steps import Lane, Probability
from core.settings import Settings

FORMAT = 2  # what is written; earlier ones are read too
TEMPLATE_TOKENS = 8192  # more than any chat template adds to a prompt


class Record(Frozen):
    format: int = FORMAT
    created: str
    prompt: str  # the last message
    messages: tuple[Message, ...] = ()  # the whole conversation, as it was given
    prompt_tokens: Count
    settings: Settings
    setup: Setup
    autoregressive: Lane
    speculative: Lane
    # Only if the lanes' targets were scored against each other, as `accuracy.of_lanes` does.
    divergence: float | None = Field(default=None, exclude_if=lambda value: value is None)
    same_top_token: Probability | None = Field(default=None, exclude_if=lambda value: value is None)

    @model_validator(mode="before")
    @classmethod
    def _fill_in_what_format_1_left_out(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = {"messages": [{"role": "user", "content": data.get("prompt")}]} | data
        if isinstance(lane := data.get("speculative"), dict):
            data["speculative"] = {"contender": CHALLENGER} | lane
        return data

    @model_validator(mode="after")
    def _texts_follow_the_tokens(self) -> Self:
        """Lanes are called identical by their ids, so that must hold of their texts too."""
        first, second = self.lanes
        for ours, theirs in zip(first.tokens, second.tokens, strict=False):
            if ours.id != theirs.id:
                return self
            if ours.text != theirs.text:
                raise ValueError("the lanes give the same token different texts")
        if first.token_ids == second.token_ids and first.text != second.text:
            raise ValueError("the lanes have the same tokens and different texts")
        return self

    @computed_field  # type: ignore[prop-decorator]
    @property
    def identical(self) -> bool:
        return metrics.first_difference(*self.lanes) is None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def speedup(self) -> float | None:
        return metrics.speedup([self.lanes])

    @computed_field  # type: ignore[prop-decorator]
    @property
    def decode_speedup(self) -> float | None:
        return metrics.decode_speedup([self.lanes])

    @property
    def lanes(self) -> tuple[Lane, Lane]:
        """The baseline and the challenger."""
        return self.autoregressive, self.speculative

    @property
    def is_mirror(self) -> bool:
        """Whether both lanes decoded in the same way, on the same models."""
        first, second = ((x.method.drafts, x.method.cached, x.method.overrides, x.target, x.draft) for x in self.lanes)
        return first == second

    @property
    def stopped(self) -> bool:
        return "stopped" in (self.autoregressive.finish_reason, self.speculative.finish_reason)

    def until(self, clock: float) -> Self:
        """The race as if it had been stopped when the lanes' clocks read this."""
        lanes = {"autoregressive": self.autoregressive.until(clock), "speculative": self.speculative.until(clock)}
        return self.model_copy(update=lanes)

    def to_json(self) -> str:
        return self.model_dump_json()

    @classmethod
    def from_json(cls, content: str | bytes, most_tokens: int = 1_000_000) -> Self:
        """Read a saved race, of up to `most_tokens` in a lane. Its figures are computed again from its steps."""
        advice = "Choose a file saved with Download JSON or `race --json`."
        try:
            data = json.loads(content)
        except (ValueError, RecursionError):
            raise UserError(f"This isn't a race record: it is not JSON, or is cut short. {advice}") from None
        version = data.get("format") if isinstance(data, dict) else None
        if type(version) is not int or version < 1:
            raise UserError(f"This isn't a race record: it has no format number. {advice}")
        if version > FORMAT:
            raise UserError(
                f"This record has format {version}, and this Draftrace reads up to {FORMAT}. Update Draftrace."
            )
        if _has_too_many_steps(data, most_tokens):
            raise UserError("This record is damaged: it has more steps than its race could make. Save the race again.")
        try:
            return cls.model_validate_json(json.dumps(data))
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"]))[:80] or "its text"
            raise UserError(f"This record is damaged at {place}: {problem['msg']}. Save the race again.") from None


def _has_too_many_steps(data: dict[str, Any], most_tokens: int) -> bool:
    """Counted before the steps are built, which takes a hundred times their size in memory."""
    try:
        cap = min(int(data["settings"].get("max_new_tokens", Settings().max_new_tokens)), most_tokens)
        prompt_bytes = len(json.dumps([data["prompt"], data.get("messages"), data["settings"].get("system")]))
        prompt_steps = (prompt_bytes + TEMPLATE_TOKENS) // PREFILL_CHUNK
        for lane in (data["autoregressive"], data["speculative"]):
            decoding = sum(bool(step.get("tokens")) for step in lane["steps"])
            # Each model prefills the prompt, and the draft may catch up before any round.
            if decoding > cap or len(lane["steps"]) - decoding > 2 * prompt_steps + decoding:
                return True
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        pass  # validation names what is wrong
    return False
