"""A benchmark's trials, summed up by group and with intervals."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np

from core.bench.comparison import Comparison
from core.models.setup import ModelInfo
from core.prompts import Prompt
from core.racing import accuracy, metrics, noise
from core.racing.contenders import CONTENDERS, Duel
from core.racing.steps import Lane

USUAL_DUEL = Duel()


@dataclass(frozen=True)
class Trial:
    """One turn of one prompt."""

    prompt: Prompt
    identical: bool
    baseline: Lane
    challenger: Lane
    peak_memory: int
    turn: int = 1
    peers: dict[str, dict[str, Lane]] = field(default_factory=dict)  # by peer and configuration
    is_repeat: bool = False  # raced again, only to be compared with a further peer
    sent: tuple[float, float] | None = None  # among other requests: each side's clock when it was sent
    scored: accuracy.Accuracy | None = None  # where the lanes differ in weights or kernels


def summarize(trials: list[Trial], duel: Duel = USUAL_DUEL, target: ModelInfo | None = None) -> dict[str, Any]:
    """`target` is the loaded one, on which a lane runs unless it names another."""
    done, groups = [trial for trial in trials if not trial.is_repeat], dict.fromkeys(t.prompt.group for t in trials)
    overall = _figures(trials) | {"throughput": _throughput(done)}
    names = _lane_names(duel, [lane.target or target for race in _comparison(done).races[:1] for lane in race])
    speed = _judge_speed(_comparison(done), duel == USUAL_DUEL, *names)
    return {
        **duel._asdict(),
        "lanes": names,
        "overall": overall,
        "groups": {name: _figures([trial for trial in trials if trial.prompt.group == name]) for name in groups},
        "trials": list(map(_brief, done)),
        "conclusion": speed + (_judge_accuracy(overall) if "divergence" in overall else ""),
    }


def _comparison(done: list[Trial]) -> Comparison:
    conversations = list(accumulate(int(trial.turn == 1) for trial in done))
    return Comparison([(trial.baseline, trial.challenger) for trial in done], conversations)


def _lane_names(duel: Duel, targets: list[ModelInfo | None]) -> list[str]:
    """By what differs: the weights, the kernels and the way of decoding."""
    contenders, models = [CONTENDERS[name] for name in duel], list(filter(None, targets))
    if len(models) < 2 or models[0] == models[1]:
        return [each.label for each in contenders]
    ways = ["speculative" if each.drafts else "plain" if each.cached else "uncached" for each in contenders]
    return [
        model.precision.upper()
        + f" on {model.kernels} kernels" * (models[0].kernels != models[1].kernels)
        + f" with {way} decoding" * (ways[0] != ways[1])
        for model, way in zip(models, ways, strict=True)
    ]


def _judge_speed(result: Comparison, usual: bool, baseline: str, challenger: str) -> str:
    claim = f"{challenger} is faster than {baseline}"
    unknown = "Can't tell" if usual else f"Can't tell whether {claim}"
    if not result.races or not (gain := result.gain).over_prompts:
        return f"{unknown}: it takes at least {noise.FEWEST_PROMPTS} prompts, not counting follow-ups."
    figures = f"answers come {gain} as fast, prefill included"
    if result.decode_speedup:
        figures += f", and decoding alone is {result.decode_speedup:.2f}× as fast"
    if not gain.has_cause:
        figures += ". No kept guess accounts for any difference"
    if result.is_faster:
        return f"{'Speculation pays' if usual else claim}: {figures}."
    if gain.may_be_faster:
        return f"{unknown}: {figures}. Use more prompts."
    return ("Speculation doesn't pay" if usual else f"{challenger} is no faster than {baseline}") + f": {figures}."


def _judge_accuracy(figures: dict[str, Any]) -> str:
    return (
        " They differ in accuracy too. Along the baseline's text, the challenger has the same top token at "
        f"{figures['same_top_token']:.1%} of positions, with a mean KL divergence of {figures['divergence']:.2g}, and "
        f"{figures['identical']} of {figures['prompts']} texts are the same."
    )


def _figures(everything: list[Trial]) -> dict[str, Any]:
    result = _comparison(done := [trial for trial in everything if not trial.is_repeat])
    plain, speculative = [trial.baseline for trial in done], result.lanes
    figures = {
        "prompts": len(done),
        "identical": sum(trial.identical for trial in done),
        "speedup": metrics.speedup(result.races),
        "speedup_interval": result.interval(),
        "decode_speedup": result.decode_speedup,
        "decode_speedup_interval": result.interval(metrics.decode_speedup),
        "autoregressive": _lane_figures(plain),
        "speculative": _lane_figures(speculative),
        "acceptance_rate": metrics.acceptance_rate(speculative),
        "alpha": metrics.alpha(speculative),
        "tokens_per_pass": metrics.tokens_per_pass(speculative),
        "draft_cost": metrics.draft_cost(plain, speculative),
        "verify_cost": metrics.verify_cost(plain, speculative),
        "peak_memory_bytes": max((trial.peak_memory for trial in done), default=None),
    }
    if scores := [trial.scored for trial in done if trial.scored]:
        figures["divergence"], figures["same_top_token"], _ = accuracy.mean(scores)
    names = dict.fromkeys(name for trial in everything for name in trial.peers)
    peers = {name: _against_peer([trial for trial in everything if name in trial.peers], name) for name in names}
    return figures | ({"peers": peers} if peers else {})


def _throughput(done: list[Trial]) -> dict[str, float | None]:
    """Each side's tokens over all its time, prefill included."""
    figures = {}
    for side, name in enumerate(("autoregressive", "speculative")):
        lanes = [(trial.baseline, trial.challenger)[side] for trial in done]
        ends = [trial.sent[side] + lane.steps[-1].clock for trial, lane in zip(done, lanes, strict=True) if trial.sent]
        seconds = max(ends) if ends else sum(lane.steps[-1].clock for lane in lanes)
        figures[name] = metrics.ratio(sum(len(lane.token_ids) for lane in lanes), seconds)
    return figures


def _brief(trial: Trial) -> dict[str, Any]:
    """Enough of one prompt's race to sum up any subset."""
    lanes = {"autoregressive": trial.baseline, "speculative": trial.challenger}
    clocks = {name: metrics.token_clocks(lane) for name, lane in lanes.items()}
    ends = {
        name: {"tokens": len(each), "first": each[0], "last": each[-1], "reused": lanes[name].reused}
        for name, each in clocks.items()
    }
    asked = {"group": trial.prompt.group, "turn": trial.turn, "prompt": trial.prompt.text}
    return asked | {"text": trial.challenger.text, "identical": trial.identical, **ends}


def _lane_figures(lanes: list[Lane]) -> dict[str, float | None]:
    gaps = [gap for lane in lanes for gap in metrics.gaps(lane)]
    return {
        "tokens_per_second": metrics.decode_rate(lanes),
        "first_token_seconds": _first_token(lanes),
        "median_gap_seconds": float(np.median(gaps)) if gaps else None,
        "p95_gap_seconds": float(np.percentile(gaps, 95)) if gaps else None,
    }


def _against_peer(done: list[Trial], name: str) -> dict[str, Any]:
    """The peer's best single configuration over all these prompts, not its best for each."""
    lanes = {each: [trial.peers[name][each] for trial in done] for each in sorted(done[0].peers[name])}
    rates = {each: metrics.decode_rate(lanes[each]) for each in lanes}
    plain = max((rate or 0 for each, rate in rates.items() if each.startswith("plain")), default=0)
    best = max((each for each in rates if not each.startswith("plain")), key=lambda each: rates[each] or 0)
    ours = _comparison(done)
    # A peer's draft may prefill before the first token, where no decode rate sees it. And a peer has no prefix cache.
    cold = [[race for race in zip(each, ours.lanes, strict=True) if not race[1].reused] for each in lanes.values()]
    return {
        "plain_ratio": metrics.ratio(metrics.decode_rate(trial.baseline for trial in done), plain),
        "speculative_ratio": metrics.ratio(metrics.decode_rate(ours.lanes), max(plain, rates[best] or 0)),
        "best_speculative": best,
        "own_gain": metrics.ratio(rates[best], plain),
        "tokens_per_second": rates,
        "first_token_seconds": {each: _first_token(lanes[each]) for each in lanes},
        "with_prompt_ratio": min(filter(None, map(metrics.speedup, cold)), default=None),
    }


def _first_token(lanes: list[Lane]) -> float | None:
    waits = [wait for lane in lanes if (wait := metrics.first_token_seconds(lane))]  # a peer may report no token
    return metrics.ratio(sum(waits), len(waits))
