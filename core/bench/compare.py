"""Two saved results of the benchmark: how their conditions differ, and where their speed-ups come from.

decode speed-up  =  tokens a round  ÷  the cost of a round, in the baseline's tokens
                    (models, prompts)   (the machine)
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, ValidationError

from core.errors import UserError
from core.files import read_json
from core.models.setup import Count, Frozen, ModelInfo, Setup
from core.racing.metrics import ratio
from core.settings import Settings

MAX_BYTES = 256_000_000
ADVICE = "Give a file that holds what `bench` printed as JSON."

Figure = Annotated[float, Field(ge=0, le=1e12)]


class SavedAnswer(Frozen):
    tokens: Count
    first: Figure
    last: Figure


class SavedTrial(Frozen):
    group: str
    turn: Count = 1
    prompt: str
    speculative: SavedAnswer


class Speeds(Frozen):
    tokens_per_second: Figure | None
    first_token_seconds: Figure | None


class Figures(Frozen):
    speedup: Figure | None
    speedup_interval: tuple[Figure, Figure] | None
    decode_speedup: Figure | None
    decode_speedup_interval: tuple[Figure, Figure] | None
    acceptance_rate: Figure | None
    tokens_per_pass: Figure | None
    autoregressive: Speeds
    speculative: Speeds


class Rounds(NamedTuple):
    """The challenger's passes, but for each answer's first, which is the prefill."""

    tokens: float | None
    seconds: float | None
    cost: float | None


class Saved(Frozen):
    """What a comparison needs of a result. The first release wrote none of the keys that have a default."""

    baseline: str
    challenger: str
    overall: Figures
    groups: dict[str, Figures]
    trials: list[SavedTrial]
    setup: Setup
    settings: dict[str, Any]
    notes: list[str]
    concurrency: Count = 1
    warm: bool = False
    versions: dict[str, str] = {}
    prompts_digest: str | None = None

    @classmethod
    def read(cls, file: Path) -> Self:
        data = read_json(file, MAX_BYTES, ADVICE)
        if not isinstance(data, dict) or "overall" not in data:
            raise UserError(f"{file} is JSON, but no result of `bench`. {ADVICE}")
        try:
            saved = cls.model_validate(data)
        except ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"]))[:80]
            raise UserError(f"{file} is damaged at {place}: {error.errors()[0]['msg']}. {ADVICE}") from None
        if not saved.trials:
            raise UserError(f"{file} has no figures: its run ended before the first prompt. Run `bench` again.")
        return saved

    def rounds(self, group: str | None = None) -> Rounds:
        figures = self.overall if group is None else self.groups[group]
        answers = [trial.speculative for trial in self.trials if group in (None, trial.group)]
        tokens = sum(answer.tokens for answer in answers)
        count = max(0, round((ratio(tokens, figures.tokens_per_pass) or 0) - len(answers), 6))
        each = ratio(tokens - len(answers), count)
        seconds = ratio(sum(answer.last - answer.first for answer in answers), count)
        return Rounds(each, seconds, ratio(each, figures.decode_speedup))


def differences(a: Saved, b: Saved) -> dict[str, list[str]]:
    """For the prompts, models, settings, machine and versions: each way in which A and B differ."""
    found = {"prompts": list(_of_prompts(a, b))}
    for (kind, ours), theirs in zip(_conditions(a).items(), _conditions(b).values(), strict=True):
        changed = [key for key in ours if key in theirs and ours[key] != theirs[key]]
        found[kind] = [f"{key}: {_shown(key, ours[key])} in A, {_shown(key, theirs[key])} in B" for key in changed]
    return found


def conclude(a: Saved, b: Saved) -> str:
    ours, theirs = a.rounds(), b.rounds()
    gain = ratio(b.overall.decode_speedup, a.overall.decode_speedup)
    by_tokens, by_cost = ratio(theirs.tokens, ours.tokens), ratio(ours.cost, theirs.cost)
    if not (gain and by_tokens and by_cost):
        return "Decoding can't be compared: it takes answers of more than one token."
    first, second = a.overall.decode_speedup_interval, b.overall.decode_speedup_interval
    if not (first and second):
        doubt = "There are too few prompts to tell that from noise."
    elif first[0] <= second[1] and second[0] <= first[1]:
        doubt = "Their intervals overlap, so that may be noise."
    else:
        doubt = "Their intervals don't overlap."
    return (
        f"B's decode speed-up is {gain:.2f}× A's: {by_tokens:.2f}× from the tokens that a round gave, "
        f"and {by_cost:.2f}× from what a round cost. {doubt}"
    )


def cautions(a: Saved, b: Saved) -> Iterator[str]:
    for name, saved in (("A", a), ("B", b)):
        yield from (f"{name}: {note}" for note in saved.notes)
        if not saved.versions:
            yield f"{name} is from an earlier release. It lists no versions, and its intervals may be too narrow."
    if any(saved.concurrency > 1 for saved in (a, b)):
        yield "With several requests at once, a round's time includes the others' share of it."
    if a.setup != b.setup and "auto" in (a.settings.get("k"), b.settings.get("k")):
        yield "With K auto, cheaper guesses mean more of them, so the machine also moves the tokens a pass a little."


def _of_prompts(a: Saved, b: Saved) -> Iterator[str]:
    ours, theirs = (sorted((trial.turn, trial.prompt) for trial in each.trials) for each in (a, b))
    if ours != theirs:
        yield f"{len(ours)} in A and {len(theirs)} in B, with {len(set(ours) & set(theirs))} in common"
    elif a.prompts_digest and b.prompts_digest and a.prompts_digest != b.prompts_digest:
        yield "the same last messages, with other turns or predictions"


def _conditions(saved: Saved) -> dict[str, dict[str, Any]]:
    setup = saved.setup
    traffic = saved.model_dump(include={"baseline", "challenger", "concurrency", "warm"})
    settings = Settings(repetition_penalty=1).model_dump(mode="json") | saved.settings | traffic
    return {
        "models": {"target": _model(setup.target), "draft": _model(setup.draft) if setup.draft else None},
        "settings": {name.replace("_", "-"): value for name, value in settings.items()},
        "machine": setup.model_dump(include={"device", "processor", "threads"}) | {"operating system": setup.system},
        "versions": saved.versions | {"openvino": setup.openvino},
    }


def _model(model: ModelInfo) -> str:
    return f"{model.name} ({model.parameters:,} parameters, {model.precision}, {model.kernels} kernels)"


def _shown(name: str, value: object) -> str:
    if value in (None, "", []):
        return "none"
    return f"a text of {len(str(value)):,} characters" if name in ("system", "prediction", "schema") else str(value)
