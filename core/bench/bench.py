"""The benchmark: two contenders, interleaved, on many prompts."""

import random
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

from core import machine
from core.bench.peers import PeerProcess
from core.bench.study import Study, entrant, peer_lane, run_lanes
from core.bench.summary import USUAL_DUEL, Trial, summarize
from core.bench.traffic import Traffic, serve
from core.engine.engine import forget
from core.errors import Notice, UserError
from core.models.loading import variant
from core.progress import Progress
from core.prompts import Prompt
from core.racing import accuracy
from core.racing.contenders import CONTENDERS, Duel, why_texts_may_differ

OWNER = "bench"  # in the prefix cache


def run(study: Study, duel: Duel) -> dict[str, Any]:
    """The benchmark's result, ready for JSON. Ctrl-C ends it with the trials that have finished."""
    done: list[Trial] = []
    try:
        with closing(trials(study, duel)) as running:
            for trial in running:
                lanes = trial.baseline, trial.challenger
                scored = accuracy.of_lanes(study.pair, trial.prompt.messages, study.settings, lanes)
                done.append(replace(trial, scored=scored))
    except KeyboardInterrupt:
        begun = sum(trial.turn == 1 for trial in done)
        planned = len(study.conditions.prompts) * max(1, len(study.peers))
        study.notes.append(f"Interrupted after {begun} of {planned} prompts.")
    except UserError as error:
        if not done:
            raise
        study.notes.append(Notice("Ended early. ", error.message))
    if not all(trial.identical for trial in done):
        reason = why_texts_may_differ(CONTENDERS[duel[0]], CONTENDERS[duel[1]], study.settings, study.pair.setup)
        study.notes.append(f"Some texts differ. {reason or 'That should not happen here. Please report it.'}")
    rest = {"concurrency": study.concurrency, "warm": study.warm, "notes": [*dict.fromkeys(study.notes)]}
    return summarize(done, duel, study.pair.setup.target) | study.conditions.as_json() | rest


def trials(study: Study, duel: Duel = USUAL_DUEL) -> Generator[Trial, None, None]:
    """Each peer gets a pass over the prompts, interleaved with our lanes, so that only one is ever in memory."""
    for name in duel:
        variant(study.pair, CONTENDERS[name].variant, study.report)
    if study.concurrency > 1:
        yield from _in_traffic(study, duel)
        return
    for number, peer_name in enumerate(study.peers or [""]):
        with ExitStack() as stack:
            peer = stack.enter_context(closing(PeerProcess(peer_name, study))) if peer_name else None
            stack.callback(forget, study.pair, OWNER)
            for place in range(len(study.prompts)):
                for trial in _conversation(study, duel, peer, place):
                    yield replace(trial, is_repeat=number > 0)


def _conversation(study: Study, duel: Duel, peer: PeerProcess | None, place: int) -> Iterator[Trial]:
    """Each follow-up reuses the KV cache of the turns before it, in both lanes alike."""
    if not study.warm:
        forget(study.pair, OWNER)
    prompt: Prompt | None = study.prompts[place]
    owner, turn = OWNER if study.warm or study.prompts[place].follow_ups else None, 1
    while prompt:
        doing = f"Prompt {place + 1} of {len(study.prompts)}" + f", turn {turn}" * (turn > 1)
        trial = _trial(study, duel, peer, prompt, owner, Progress(doing, place / len(study.prompts)))
        yield replace(trial, turn=turn)
        answer = trial.challenger if trial.identical else trial.baseline
        prompt, turn = study.follow_up(prompt, answer.text), turn + 1


def _in_traffic(study: Study, duel: Duel) -> Iterator[Trial]:
    """Each contender serves all the prompts, several at once. A request's clock runs from when it was sent."""
    study.unfold_follow_ups()
    sides, planned = dict[str, Traffic](), len(study.prompts)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        for side, name in duel._asdict().items():
            stack.callback(forget, study.pair, side)  # each is its own owner, so neither reuses the other's prefill
            traffic = Traffic(study, name, study.prompts, study.concurrency, side if study.warm else None)
            sides[side] = stack.enter_context(closing(traffic))
        for _ in serve(study, sides, study.prompts, study.concurrency):
            sent = min(len(traffic.lanes) for traffic in sides.values())
            study.report(Progress(f"{sent} of {planned} prompts sent", sent / planned))
    for place, prompt in enumerate(study.prompts):
        lanes = [traffic.lanes[place] for traffic in sides.values() if place < len(traffic.lanes)]
        if len(lanes) < 2 or not all(lane.request.answer.finish_reason for lane in lanes):
            raise KeyboardInterrupt  # which was held back until the finished trials were out
        race = lanes[0].result(whole=True), lanes[1].result(whole=True)
        turn, joined = (
            study.conversations[: place + 1].count(study.conversations[place]),
            (lanes[0].joined, lanes[1].joined),
        )
        yield Trial(prompt, study.same_text(prompt, race), *race, machine.peak_memory(), turn, sent=joined)


def _trial(
    study: Study, duel: Duel, peer: PeerProcess | None, prompt: Prompt, owner: str | None, doing: Progress
) -> Trial:
    study.report(doing)
    settings = study.settings.but(prediction=prompt.prediction or study.settings.prediction)
    entrants = {side: entrant(name, study.pair, settings) for side, name in duel._asdict().items()}
    tokens = study.encode(prompt)
    most = min(study.settings.max_new_tokens, study.pair.target.max_context - len(tokens))
    # A peer can't be paused in mid-answer. So the order is shuffled, and drift favours nobody.
    order = ["", *(peer.configurations if peer else [])]
    random.Random(doing.message).shuffle(order)
    if study.settings.stop:  # which peers aren't given: they go after us, and generate as many tokens
        order.sort(key=bool)
    timed = {}
    for configuration in order:
        if peer and configuration:
            study.report(replace(doing, message=f"{doing.message}: {peer.name}, {configuration}"))
            timed[configuration] = peer_lane(peer.run(configuration, tokens, most))
        else:
            lanes = run_lanes(prompt.messages, entrants, study.check, owner, bool(prompt.follow_ups))
            baseline, challenger = lanes.values()
            most = len(baseline.token_ids) if study.settings.stop else most
    identical, peers = study.same_text(prompt, (baseline, challenger)), {peer.name: timed} if peer else {}
    return Trial(prompt, identical, baseline, challenger, machine.peak_memory(), peers=peers)
