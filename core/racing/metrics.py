"""Every figure, defined once. Across prompts, sums are divided. An undefined figure is None."""

from collections.abc import Iterable
from itertools import pairwise

from core.racing.steps import Lane

Races = Iterable[tuple[Lane, Lane]]  # plain, speculative


def ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None


def token_clocks(lane: Lane) -> list[float]:
    """The lane's clock when each token appeared."""
    return [step.clock for step in lane.steps for _ in step.tokens]


def first_token_seconds(lane: Lane) -> float | None:
    return next(iter(token_clocks(lane)), None)


def gaps(lane: Lane) -> list[float]:
    """Inter-token latency: the seconds from each step that brought tokens to the next."""
    return [later - earlier for earlier, later in pairwise(step.clock for step in lane.steps if step.tokens)]


def rate(answers: Iterable[list[float]]) -> float | None:
    """Tokens after the first, over the time after the first, given each answer's tokens' clocks."""
    clocks = [answer for answer in answers if answer]
    return ratio(sum(len(answer) - 1 for answer in clocks), sum(answer[-1] - answer[0] for answer in clocks))


def decode_rate(lanes: Iterable[Lane]) -> float | None:
    return rate(token_clocks(lane) for lane in lanes)


def waits(race: tuple[Lane, Lane]) -> tuple[float, float] | None:
    """Each lane's clock, prefill included, at the shorter lane's last token."""
    return max(zip(token_clocks(race[0]), token_clocks(race[1]), strict=False), default=None)


def speedup(races: Races) -> float | None:
    """The plain lanes' waits over the speculative lanes'."""
    ends = [end for race in races if (end := waits(race))]
    return ratio(sum(plain for plain, _ in ends), sum(speculative for _, speculative in ends))


def decode_speedup(races: Races) -> float | None:
    clocks = [[token_clocks(lane)[: _compared(*race)] for lane in race] for race in races]
    return ratio(rate(speculative for _, speculative in clocks), rate(plain for plain, _ in clocks))


def first_difference(plain: Lane, speculative: Lane) -> int | None:
    """The index of the first token at which the lanes differ."""
    ours, theirs = (lane.token_ids[: _compared(plain, speculative)] for lane in (plain, speculative))
    differing = (index for index, (one, other) in enumerate(zip(ours, theirs, strict=False)) if one != other)
    return next(differing, None if len(ours) == len(theirs) else min(len(ours), len(theirs)))


def acceptance_rate(lanes: list[Lane]) -> float | None:
    return ratio(sum(lane.accepted for lane in lanes), sum(lane.drafted for lane in lanes))


def alpha(lanes: list[Lane]) -> float | None:
    """The chance that the target's token is among the guesses at a position, given that those before it were kept."""
    kept = sum(lane.accepted for lane in lanes)
    return ratio(kept, kept + sum(step.rejected for lane in lanes for step in lane.steps))


def tokens_per_pass(lanes: list[Lane]) -> float | None:
    return ratio(sum(len(lane.token_ids) for lane in lanes), sum(lane.target_passes for lane in lanes))


def acceptance_by_position(lane: Lane) -> list[tuple[int, int]]:
    """For the first position of a round, the second, and so on: the rounds that kept a guess, and that made any."""
    rounds = [(step.kept, max(step.depths)) for step in lane.steps if step.guesses]
    return [
        (sum(kept > place for kept, _ in rounds), sum(depth > place for _, depth in rounds))
        for place in range(max((depth for _, depth in rounds), default=0))
    ]


def time_spent(lane: Lane) -> dict[str, float]:
    """The lane's clock, divided up. The draft's prefill counts as drafting."""
    spent = {
        "prefill": sum(step.target_seconds for step in lane.steps if step.kind == "prefill"),
        "drafting": sum(step.draft_seconds for step in lane.steps),
        "verifying": sum(step.target_seconds for step in lane.rounds),
    }
    return spent | {"the rest": max(0.0, (lane.steps[-1].clock if lane.steps else 0) - sum(spent.values()))}


def cache_bytes(lane: Lane, target_per_token: int, draft_per_token: int) -> int:
    """The most that the lane's KV caches held, guesses included."""
    target = max((step.target_cache + len(step.guesses) - step.kept for step in lane.steps), default=0)
    draft = max((step.draft_cache_peak for step in lane.steps), default=0)
    return target * target_per_token + draft * draft_per_token


def pass_seconds(lanes: list[Lane]) -> float | None:
    """The target's mean time for a round."""
    rounds = [step.target_seconds for lane in lanes for step in lane.rounds]
    return ratio(sum(rounds), len(rounds))


def verify_cost(plain: list[Lane], speculative: list[Lane]) -> float | None:
    """What a verifying pass cost, in plain passes."""
    return ratio(pass_seconds(speculative), pass_seconds(plain))


def draft_cost(plain: list[Lane], speculative: list[Lane]) -> float | None:
    """What a guess cost, in plain passes, leaving out the draft's prefill."""
    seconds = sum(step.draft_seconds for lane in speculative for step in lane.rounds)
    return ratio(ratio(seconds, sum(lane.drafted for lane in speculative)), pass_seconds(plain))


def expected_speedup(alpha: float, draft_cost: float, k: int, verify_cost: float = 1.0) -> float:
    """A round's expected tokens over its cost, if each guess is kept with the same chance."""
    return sum(alpha**kept for kept in range(k + 1)) / (k * draft_cost + verify_cost)


def _compared(plain: Lane, speculative: Lane) -> int | None:
    """A stopped race is compared on the tokens that both lanes reached."""
    stopped = "stopped" in (plain.finish_reason, speculative.finish_reason)
    return min(len(plain.token_ids), len(speculative.token_ids)) if stopped else None
