"""What `bench` or an experiment is given, and what an experiment gives back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from core.backends.base import MAX_WIDTH, pool_tokens
from core.backends.blocks import BLOCK
from core.bench.comparison import Cell as Cell
from core.bench.comparison import Comparison
from core.bench.conditions import Conditions, changed_settings
from core.conversation import Message, PromptLike, as_messages
from core.errors import Notice, UserError
from core.models.pair import Pair
from core.progress import Progress, Report, silent
from core.prompts import Prompt
from core.racing.contenders import BASELINE, CONTENDERS
from core.racing.lane import Entrant, open_lanes, prefill_follow_up
from core.racing.race import take_turns
from core.racing.steps import Lane, Step, Token
from core.settings import Settings

TIME_SLICE_SECONDS = 1.0  # nobody watches, so a slice can be long enough for a swap to cost nothing

Check = Callable[[], None]  # called between steps, and raises to stop the work


@dataclass(frozen=True)
class Chart:
    kind: Literal["lines", "bars"]
    x: str
    y: str
    series: dict[str, list[tuple[Cell, Cell]]]


def series_of(rows: list[dict[str, Cell]], by: str, x: str, y: str) -> dict[str, list[tuple[Cell, Cell]]]:
    """A series of points for each value in the column `by`."""
    return {str(name): [(row[x], row[y]) for row in rows if row[by] == name] for name in (row[by] for row in rows)}


@dataclass(frozen=True)
class Result:
    name: str
    rows: list[dict[str, Cell]]
    conclusion: str
    chart: Chart
    notes: list[str]
    conditions: Conditions


@dataclass
class Study:
    pair: Pair
    prompts: list[Prompt]
    settings: Settings
    report: Report = silent
    check: Check = lambda: None
    peers: tuple[str, ...] = ()
    drafts: tuple[str, ...] = ()  # for `lab drafts`, besides the pair's own
    concurrency: int = 1  # for `bench`: requests at once
    warm: bool = False  # for `bench`: whether the prefix cache is kept between prompts
    notes: list[str] = field(default_factory=list)
    conversations: list[int] = field(init=False)  # which one each prompt is a turn of

    def __post_init__(self) -> None:
        flags = changed_settings(self.pair.spec, self.settings) | {
            "peers": ",".join(self.peers) or None,
            "drafts": self.drafts,
            "concurrency": self.concurrency if self.concurrency > 1 else None,
            "warm": self.warm or None,
        }
        self.settings = self.settings.for_pair(self.pair)
        self.prompts = [prompt for prompt in self.prompts if self._fits(prompt, "the prompt")]
        if not self.prompts:
            raise UserError("None of the prompts can be used. ", self.notes[0])
        self.conversations = list(range(len(self.prompts)))
        longest = max((as_messages(prompt.messages, self.settings.system) for prompt in self.prompts), key=len)
        note = self.pair.tokenizer.conversation_note(longest, self.settings.raw)
        if note and note not in self.notes:
            self.notes.append(note)
        self.conditions = Conditions(self.pair.setup, self.settings, self.prompts, flags)

    def result(self, name: str, rows: list[dict[str, Cell]], conclusion: str, chart: Chart) -> Result:
        return Result(name, rows, conclusion, chart, self.notes, self.conditions)

    def encode(self, prompt: Prompt) -> list[int]:
        return self.pair.encode_prompt(prompt.messages, self.settings).tokens

    def reserved(self, prompt: Prompt, settings: Settings) -> int:
        """The most tokens of the KV pool that a timed request takes."""
        return len(self.encode(prompt)) + settings.max_new_tokens + MAX_WIDTH + BLOCK

    def follow_up(self, prompt: Prompt, answer: str) -> Prompt | None:
        """The conversation's next turn after this answer, if it has one that fits."""
        if not prompt.follow_ups:
            return None
        text, *later = prompt.follow_ups
        messages = (*prompt.messages, Message(role="assistant", content=answer), Message(role="user", content=text))
        turn = replace(prompt, text=text, messages=messages, follow_ups=tuple(later), prediction="")
        return turn if self._fits(turn, "the rest of the conversation") else None

    def unfold_follow_ups(self) -> None:
        """Make each later turn a prompt of its own, with the target's answers before it."""
        unfolded, plain = [], {"": entrant(BASELINE, self.pair, self.settings)}
        self.conversations = []
        for conversation, first in enumerate(self.prompts):
            prompt: Prompt | None = first
            while prompt:
                unfolded.append(replace(prompt, follow_ups=()))
                self.conversations.append(conversation)
                if not prompt.follow_ups:
                    break
                self.report(Progress(f"Answering the prompt on {prompt.place}, for its follow-up"))
                prompt = self.follow_up(prompt, run_lanes(prompt.messages, plain, self.check)[""].text)
        self.prompts = unfolded

    def race(self, entrants: Mapping[str, Entrant], settings: Settings, doing: str) -> dict[str, Comparison]:
        """Run the entrants on every prompt, interleaved with plain decoding, as many at once as the KV pool holds."""
        plain = entrant(BASELINE, self.pair, settings)
        results = {name: Comparison([], self.conversations) for name in entrants}
        for place, prompt in enumerate(self.prompts):
            self.report(Progress(f"{doing}: prompt {place + 1} of {len(self.prompts)}", place / len(self.prompts)))
            context = min(model.max_context for model in (self.pair.target, self.pair.draft) if model)
            at_once = max(2, pool_tokens(context) // self.reserved(prompt, settings) - 1)
            names = list(entrants)
            for start in range(0, len(names), at_once):
                some = {name: entrants[name].predicting(prompt.prediction) for name in names[start : start + at_once]}
                lanes = run_lanes(prompt.messages, {"": plain, **some}, self.check)
                for name in some:
                    results[name].races.append((lanes[""], lanes[name]))
        return results

    def same_text(self, prompt: Prompt, race: tuple[Lane, Lane]) -> bool:
        """A plain lane is timed without exact mode, which may change its text. So a difference is checked with it."""
        texts = [lane.token_ids for lane in race]
        for side, lane in enumerate(race):
            contender = lane.method
            if texts[0] != texts[1] and self.settings.exact and contender.cached and not contender.drafts:
                exact = Entrant(self.pair, self.settings, contender)
                texts[side] = run_lanes(prompt.messages, {"": exact}, self.check)[""].token_ids
        return texts[0] == texts[1]

    def _fits(self, prompt: Prompt, what: str) -> bool:
        """One that doesn't is noted, and loses none of the rest."""
        try:
            return bool(self.encode(prompt))
        except UserError as error:
            self.notes.append(Notice(f"Skipped {what} on {prompt.place}. ", error.message))
            return False


def run_lanes(
    prompt: PromptLike,
    entrants: Mapping[str, Entrant],
    check: Check = lambda: None,
    owner: str | None = None,
    goes_on: bool = False,
) -> dict[str, Lane]:
    """If the conversation `goes_on`, the answers are then prefilled into the prefix cache."""
    with open_lanes(prompt, entrants, owner) as lanes:
        for _ in take_turns(lanes, TIME_SLICE_SECONDS):
            check()
        prefill_follow_up(lanes.values() if goes_on else [])
        return {name: lane.result() for name, lane in lanes.items()}


def entrant(name: str, pair: Pair, settings: Settings) -> Entrant:
    """A contender at its fastest: one that doesn't speculate runs without exact mode, which pads its passes."""
    contender = CONTENDERS[name]
    return Entrant(pair, settings if contender.drafts else settings.but(exact=False), contender)


def peer_lane(clocks: list[float]) -> Lane:
    """Another engine's answer, of which only each token's time is known, in the form that the metrics take."""
    token = Token(id=0, text="", origin="target")
    steps = [Step.model_construct(kind="round", clock=clock, tokens=[token]) for clock in clocks]
    return Lane.model_construct(text="", finish_reason="length", steps=steps)
