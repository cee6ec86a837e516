"""Who won, whether the texts are the same, why, and what to change. Every sentence rests on something in the record."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from core.drafters.draft_model import DraftModel
from core.racing import metrics, noise
from core.racing.contenders import why_texts_may_differ
from core.racing.record import Record
from core.racing.steps import Lane
from demo.view.wording import capital, count, drafter, listed, names, number, percent, quoted, times

Outcome = Literal["won", "lost", "tied", "none"]  # for the challenger
OUTCOMES: dict[noise.Standing, Outcome] = {"faster": "won", "slower": "lost", "level": "tied", "unclear": "tied"}
# These choose among true remarks, and decide no result.
SHORT_ANSWER = 8  # tokens
COSTLY_GUESS, COSTLY_VERIFY = 0.3, 1.5  # in plain passes
POOR_ALPHA = 0.5
HOT = 0.5  # a temperature


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    headline: str  # a sentence, without its full stop
    sameness: str
    identical: bool | None  # None before both lanes have a token
    explanation: str
    caveat: str = ""  # what a reader must know to weigh the headline, so it is shown right beside it


def verdict(record: Record) -> Verdict:
    baseline, challenger = names(record)
    gain = noise.of_race(record)
    if gain is None:
        why = "The lanes can't be compared until each has generated a token."
        return Verdict("none", "Stopped too early for a verdict", "No tokens to compare yet", None, why)
    outcome, speed, doubt = OUTCOMES[gain.standing], f"{times(gain.ratio)} as fast as {baseline}", ""
    if outcome == "tied":
        result = "Stopped with no winner" if record.stopped else "A tie"
        if abs(gain.ratio - 1) > noise.MARGIN:
            reason, doubt = _why_no_winner(record, gain)
            result = f"{result if record.stopped else 'No winner'}, as {reason}"
        headline = f"{result}: {challenger} ran {speed}"
    elif record.stopped:
        headline = f"Stopped with {challenger} {'ahead' if outcome == 'won' else 'behind'}: {speed}"
    else:
        headline = f"{capital(challenger)} {'wins' if outcome == 'won' else 'loses'}: {speed}"
    said = [doubt, *_causes(record), "" if outcome == "won" else _advice(record)]
    explanation = " ".join(map(capital, filter(None, said)))
    return Verdict(outcome, headline, _sameness(record), record.identical, explanation, " ".join(_caveats(record)))


def _why_no_winner(record: Record, gain: noise.Gain) -> tuple[str, str]:
    """In a few words for the headline, and in full."""
    if not gain.has_cause:
        why = "Both lanes decode in the same way" if record.is_mirror else "No accepted guess accounts for it"
        return "the difference is noise", f"{why}, so the difference is noise."
    if math.isinf(gain.high):
        return "the race was too short to judge", "There were too few passes to tell that from noise."
    is_short = min(lane.target_passes for lane in record.lanes) < SHORT_ANSWER
    return (
        "the race was too short to judge" if is_short else "the timings were too noisy",
        f"That is within noise: the true figure may be anywhere from {gain.low:.2f}× to {gain.high:.2f}×.",
    )


def _caveats(record: Record) -> list[str]:
    said, lengths, waits = [], {len(lane.tokens) for lane in record.lanes}, metrics.waits(record.lanes)
    if waits and len(lengths) > 1:  # the panes' clocks ran on to different tokens
        both = " against ".join(number(wait, 1 if wait >= 1 else 2, "s") for wait in waits)
        said.append(f"That is for the {count(min(lengths), 'token')} that both lanes reached: {both}.")
    # Exact mode pads only a pass over one token, so it costs nothing to a lane that drafts or has no cache.
    padded = [name for name, lane in zip(names(record), record.lanes, strict=True) if _is_plain(lane)]
    is_unequal = padded and any(lane.method.drafts or not lane.method.cached for lane in record.lanes)
    if is_unequal and record.settings.exact and record.setup.exact_overhead > noise.MARGIN:
        said.append(
            f"Exact mode, which keeps the texts the same, slows {padded[0]} by about "
            f"{percent(record.setup.exact_overhead)} on this machine. Turn it off to race without that cost."
        )
    return said


def _sameness(record: Record) -> str:
    first, second = record.lanes
    may_differ = why_texts_may_differ(first.method, second.method, record.settings, record.setup)
    place = metrics.first_difference(first, second)
    if place is None:
        shared = min(len(first.tokens), len(second.tokens))
        same = f"Text identical, {shared:,} of {count(shared, 'token')}" + " that both reached" * record.stopped
        return f"{same}, though it need not be. {may_differ}" if may_differ else f"{same}, as expected."
    texts = ("".join(token.text for token in lane.tokens[place : place + 1]) for lane in record.lanes)
    ours, theirs = (quoted(text) if text else "the end" for text in texts)
    unexpected = "That should not happen here. Please report it, with this race's JSON."
    reason = f"That can happen. {may_differ}" if may_differ else unexpected
    return f"Texts differ from token {place + 1:,}: {ours} against {theirs}. {reason}"


def _causes(record: Record) -> list[str]:
    lanes = dict(zip(names(record), record.lanes, strict=True))
    said = _weights(record, lanes)
    if len(uncached := [name for name, lane in lanes.items() if not lane.method.cached]) == 1:
        said.append(
            f"{uncached[0]} recomputed the prompt's {count(record.prompt_tokens, 'token')} and its answer so far for "
            "every token. With the KV cache, each is computed only once."
        )
    if record.settings.schema is not None:
        said.append("Both lanes could only generate tokens that keep the answer within its JSON Schema.")
    if reused := min(lane.reused for lane in record.lanes):
        prompt = count(record.prompt_tokens, "token")
        said.append(f"Both lanes took {reused:,} of the prompt's {prompt} from the prefix cache.")
    drafting = {name: " ".join(_drafting(record, lane)) for name, lane in lanes.items() if lane.method.drafts}
    said += [f"{name}: {text}" if len(drafting) > 1 else text for name, text in drafting.items()]
    said += [_costs(*record.lanes), _costs(*reversed(record.lanes))]
    if record.decode_speedup:
        waits = listed([f"{number(metrics.first_token_seconds(lane))} s for {name}" for name, lane in lanes.items()])
        said.append(f"Decoding alone ran {times(record.decode_speedup)} as fast, after a prefill of {waits}.")
    return said


def _weights(record: Record, lanes: dict[str, Lane]) -> list[str]:
    models = {name: lane.target or record.setup.target for name, lane in lanes.items()}
    if len({model.precision for model in models.values()}) == 1:
        ran = {"paper": "both models on OpenVINO", "fused": "the target on the fused pass"}
        moved = {name: lane.contender for name, lane in lanes.items() if lane.target or lane.draft}
        return [f"{name} ran {ran[contender]}." for name, contender in moved.items() if contender in ran]
    first, second = (
        f"{number(model.weights_bytes, 2, 'GB', 1e-9)} of {model.precision.upper()} weights for {name}"
        for name, model in models.items()
    )
    return [f"Each forward pass reads {first}, and {second}."]


def _drafting(record: Record, lane: Lane) -> list[str]:
    settings, said = lane.method.settings(record.settings), []
    if settings.rule == "rejection" and settings.temperature:
        said.append(f"Rejection sampling ran at temperature {settings.temperature:g}.")
    elif settings.rule == "rejection":
        said.append("At temperature 0 nothing is sampled: a guess is accepted if it is the target's first choice.")
    if made := _guessed(lane):
        kept = Counter(token.origin for token in lane.tokens)
        tally = listed([f"{kept[by]:,} of {total:,} from {drafter(by).label}" for by, total in made.most_common()])
        verified = lane.accepted + sum(step.rejected for step in lane.steps)
        said += [
            f"The target accepted {count(lane.accepted, 'guess')}: {tally}.",
            f"Each of its forward passes gave {number(metrics.tokens_per_pass([lane]))} tokens.",
            f"It verified {count(verified, 'position')} in the text, and at {lane.accepted:,} of them some guess was "
            f"right (alpha {percent(metrics.alpha([lane]))}).",
        ]
    else:
        said.append("Nothing was drafted.")
    if _draft_was_unused(record, lane):
        said += ["The draft model never guessed.", *filter(None, [None if record.stopped else lane.draft_asleep])]
    return said


def _costs(other: Lane, lane: Lane) -> str:
    draft_cost, verify_cost = metrics.draft_cost([other], [lane]), metrics.verify_cost([other], [lane])
    if not _is_plain(other) or not lane.drafted or draft_cost is None or verify_cost is None:
        return ""
    guess = f", and drafting one guess {draft_cost:.2f}" * _draft_ran(lane)
    return f"Verifying a round cost {verify_cost:.2f} of a plain pass{guess}."


def _advice(record: Record) -> str:
    """What might let a challenger that drafts do better."""
    other, lane = record.lanes
    if not lane.method.drafts or record.is_mirror:
        return ""
    settings, spent = lane.method.settings(record.settings), metrics.time_spent(lane)
    if spent["prefill"] > 0.5 * sum(spent.values()) or len(lane.tokens) < SHORT_ANSWER:
        fix = "Let the race run on." if record.stopped else "Ask for a longer one, or shorten the prompt."
        return f"The answer was too short to gain on. {fix}"
    if settings.k != "auto":
        fix = "Choose speculative decoding with K on auto" if "k" in lane.method.overrides else "Set K to auto"
        return f"{fix}, which stops drafting when it doesn't pay."
    if _draft_was_unused(record, lane):
        return "Set K to 4 to see it guess anyway. A larger target, or a longer answer, gives it more to save."
    alpha = metrics.alpha([lane]) or 0
    if not _draft_ran(lane) and alpha < POOR_ALPHA:
        if _guessed(lane)["prediction"]:
            return "The answer has little in common with the prediction. Give a closer one."
        fix = "let the draft model guess" if record.setup.draft else "load a draft model"
        return f"Lookup needs text that repeats. Try editing a passage, or {fix}."
    if _is_plain(other) and (metrics.draft_cost([other], [lane]) or 0) > COSTLY_GUESS:
        return "The draft model is too slow for this target. Use the lookup drafter, or a smaller draft."
    if _is_plain(other) and (metrics.verify_cost([other], [lane]) or 0) > COSTLY_VERIFY:
        return "Verifying several tokens in one pass is costly on this machine, which leaves little to gain."
    if alpha >= POOR_ALPHA:
        return ""
    if settings.temperature > HOT:
        return "Sampled text is harder to guess. Lower the temperature."
    return "This text is hard to guess. Try code, math or editing, or a draft distilled on such prompts."


def _guessed(lane: Lane) -> Counter[str]:
    return Counter(guess.source for step in lane.steps for guess in step.guesses)


def _is_plain(lane: Lane) -> bool:
    """Whether its passes are the unit in which costs are given."""
    return lane.method.cached and not lane.method.drafts and lane.target is None


def _draft_ran(lane: Lane) -> bool:
    return any(step.draft_seconds for step in lane.rounds)


def _draft_was_unused(record: Record, lane: Lane) -> bool:
    was_asked = lane.method.settings(record.settings).drafter in ("auto", DraftModel.name)
    return record.setup.draft is not None and was_asked and not _draft_ran(lane)
