"""What every experiment does with a prompt: run several decoders on it, interleaved."""

from collections.abc import Callable, Mapping

from core.conversation import PromptLike
from core.models.pair import Pair
from core.racing.contenders import CONTENDERS
from core.racing.lane import Entrant, open_lanes, read_ahead
from core.racing.race import take_turns
from core.racing.steps import Lane, Step, Token
from core.settings import Settings

TIME_SLICE_SECONDS = 1.0  # nobody watches, so a slice can be long enough for a swap to cost nothing

Check = Callable[[], None]  # called between steps, and raises to stop the work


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
        read_ahead(lanes.values() if goes_on else [])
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
