"""The fair race: the lanes alternate on the whole CPU, so that noise hits both alike."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from datetime import UTC, datetime
from typing import Any, Protocol, Self, TypeVar

from core.conversation import PromptLike, as_messages
from core.models.pair import Pair
from core.progress import Report, silent
from core.racing.contenders import BASELINE, CHALLENGER, contender
from core.racing.lane import Entrant, open_lanes, prefill_follow_up
from core.racing.record import Record
from core.racing.steps import Step
from core.settings import Settings

# OpenVINO pays a few milliseconds whenever a pass's width changes. Alone, plain decoding never
# would, so swapping lanes at every step would slow the baseline and flatter speculation.
LEAD_SECONDS = 0.4

Stepped = TypeVar("Stepped", covariant=True)


class Runner(Protocol[Stepped]):
    @property
    def clock(self) -> float: ...

    @property
    def finished(self) -> bool: ...

    def step(self) -> Stepped: ...


def take_turns(lanes: Mapping[str, Runner[Stepped]], lead: float = LEAD_SECONDS) -> Iterator[tuple[str, Stepped]]:
    """The lane whose clock is behind steps next, until it is `lead` seconds ahead."""
    while running := {name: lane for name, lane in lanes.items() if not lane.finished}:
        name = min(running, key=lambda name: running[name].clock)
        lane = running.pop(name)
        until = min((other.clock for other in running.values()), default=float("inf")) + lead
        while not lane.finished and lane.clock <= until:
            yield name, lane.step()


class Race:
    """A race to step through. Use it in a `with` block, which frees its KV caches.

    Iterating yields (lane name, step). Leave the loop to stop the race; `record()` works at any time.
    The baseline's lane is called `autoregressive` and the challenger's `speculative`, whoever they are.

    Both lanes reuse the KV cache of the same `owner`'s earlier prompts. With None, nothing is reused or kept.
    The last message is always prefilled, so that a repeated race does the same work.
    """

    def __init__(
        self,
        pair: Pair,
        prompt: PromptLike,
        settings: Settings | None = None,
        *,
        baseline: str = BASELINE,
        challenger: str = CHALLENGER,
        owner: str | None = "",
        report: Report = silent,
    ) -> None:
        self.pair, self.settings = pair, (settings or Settings()).for_pair(pair)
        said = pair.encode_prompt(prompt, self.settings).messages  # with the settings' system message
        self.messages = as_messages(prompt, may_be_blank=True)
        self.prompt = next((each for each in reversed(said) if each.role != "system"), said[-1]).content
        self._note = pair.tokenizer.conversation_note(said, self.settings.raw, self.settings.think)
        entrants = {
            "autoregressive": Entrant(pair, self.settings, contender(baseline)),
            "speculative": Entrant(pair, self.settings, contender(challenger)),
        }
        earlier = pair.tokens_before_last_message(said, self.settings)
        opened = ExitStack()
        self._lanes = opened.enter_context(open_lanes(prompt, entrants, owner, earlier, True, report))
        self._close = weakref.finalize(self, opened.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def __iter__(self) -> Iterator[tuple[str, Step]]:
        yield from ((lane, step) for lane, step in take_turns(self._lanes) if step)

    def has_finished(self, lane: str) -> bool:
        return self._lanes[lane].finished

    def prefill_follow_up(self, should_stop: Callable[[], bool] = lambda: False) -> None:
        """After the race, off the clock, prepare for a follow-up."""
        prefill_follow_up(self._lanes.values(), should_stop)

    def record(self) -> Record:
        setup = self.pair.setup
        return Record(
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            prompt=self.prompt,
            messages=self.messages,
            prompt_tokens=self._lanes["speculative"].request.answer.prompt_length,
            settings=self.settings,
            setup=setup.model_copy(update={"notes": [*setup.notes, self._note]}) if self._note else setup,
            autoregressive=self._lanes["autoregressive"].result(),
            speculative=self._lanes["speculative"].result(),
        )


def race(
    pair: Pair,
    prompt: PromptLike,
    *,
    baseline: str = BASELINE,
    challenger: str = CHALLENGER,
    owner: str | None = "",
    seed: int | None = None,
    **settings: Any,
) -> Record:
    """Run one race to its end. The other keywords are the fields of `Settings`. Without a `seed`, it is 0."""
    chosen = Settings.parse(seed=0 if seed is None else seed, **settings)
    with Race(pair, prompt, chosen, baseline=baseline, challenger=challenger, owner=owner) as run:
        for _ in run:
            pass
    if not isinstance(prompt, str):  # a conversation is likely to go on
        run.prefill_follow_up()
    return run.record()
