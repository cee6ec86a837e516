"""Threads share a pair."""

import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest

from core import Race, Settings, UserError, generate, race, stream
from core.engine.engine import forget
from core.models import loading
from tests.toy import SETUP, assert_no_block_is_held, wordy_pair

PATIENCE = 120  # seconds; only a deadlock takes them
WHOLE = {"max_new_tokens": 64}  # fills a whole context


def together(*calls):
    """Daemon threads, so that a deadlock fails the test and doesn't hang it."""
    results, start = {}, threading.Barrier(len(calls))

    def run(place):
        start.wait()
        results[place] = calls[place]()

    threads = [threading.Thread(target=run, args=[place], daemon=True) for place in range(len(calls))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE)
    return [results[place] for place in range(len(calls))]


def cramped_pair(during_pass=lambda: time.sleep(0)):
    """It has the pool that a real one has, and fails if two threads, or the collector, are ever in it at once."""
    pair, busy = wordy_pair(max_context=64), threading.Lock()

    def alone(method, pause, *arguments):
        assert busy.acquire(blocking=False)
        try:
            pause()
            return method(*arguments)
        finally:
            busy.release()

    for model in (pair.target, pair.draft):
        model.forward = partial(alone, model.forward, during_pass)
        model.release = partial(alone, model.release, lambda: None)
    return pair


def every_way_to_ask(pair, **settings):
    def stepped(prompt):
        with Race(pair, prompt, Settings(**settings), baseline="no-cache", owner=prompt) as running:
            return "".join(token.text for lane, step in running if lane == "speculative" for token in step.tokens)

    def untidily(prompt):
        next(stream(pair, prompt, **settings))
        text = generate(pair, prompt, owner=prompt, **settings).text
        forget(pair, prompt)
        return text

    return [
        lambda prompt: generate(pair, prompt, **settings).text,
        lambda prompt: "".join(stream(pair, prompt, owner=prompt, **settings)),
        lambda prompt: race(pair, [{"role": "user", "content": prompt}], **settings).speculative.text,
        stepped,
        untidily,
    ]


def test_many_more_threads_than_the_pool_holds_each_get_their_own_text():
    pair, prompts = cramped_pair(), [f"{number:02}" for number in range(15)]
    alone = [generate(pair, prompt, owner=None, **WHOLE).text for prompt in prompts]
    ways = every_way_to_ask(pair, **WHOLE) * 3
    assert together(*map(partial, ways, prompts)) == alone and len(set(alone)) == 15
    for owner in ("", *prompts):
        forget(pair, owner)
    assert_no_block_is_held(pair)
    assert gc.isenabled()


def test_on_openvino_threads_each_get_their_own_text(tiny_pair):
    prompts = [letter * 490 for letter in "abcde"]
    alone = [generate(tiny_pair, prompt, owner=None, max_new_tokens=8).text for prompt in prompts]
    assert together(*map(partial, every_way_to_ask(tiny_pair, max_new_tokens=8), prompts)) == alone


def test_paused_streams_block_nobody_and_resume_on_any_thread():
    pair, prompts = cramped_pair(), [f"{number:02}" for number in range(9)]
    alone = [generate(pair, prompt, **WHOLE) for prompt in prompts]
    streams = [stream(pair, prompt, **WHOLE) for prompt in prompts]
    (firsts,) = together(lambda: [next(each) for each in streams])
    assert together(lambda: generate(pair, prompts[0], **WHOLE)) == alone[:1]
    assert not any(each.result for each in streams)
    rests = together(*(partial("".join, each) for each in streams))
    assert [first + rest for first, rest in zip(firsts, rests, strict=True)] == [answer.text for answer in alone]
    assert [each.result for each in streams] == alone


def test_threads_share_passes():
    pair = wordy_pair(seconds=0.002)
    results = together(*(partial(generate, pair, prompt, max_new_tokens=100, drafter="none") for prompt in "abcd"))
    assert len({result.text for result in results}) == 4
    assert max(map(len, pair.target.passes)) > 1 and sum(map(len, pair.target.passes)) == 400


def test_a_stream_that_nobody_reads_does_no_work_by_itself():
    pair = wordy_pair()
    pieces = stream(pair, "x")
    assert not pair.target.passes
    assert next(pieces) and len(pair.target.passes) == 1


def test_a_race_that_gave_up_its_room_shows_only_what_its_caller_has_seen():
    pair = cramped_pair()
    with Race(pair, "x", Settings(**WHOLE)) as paused:
        next(iter(paused))
        before = paused.record()
        whole = race(pair, "x", **WHOLE)
        assert paused.record().autoregressive == before.autoregressive and paused.record().stopped
        assert not paused.record().speculative.steps and not paused.has_finished("speculative")
        list(paused)
        assert paused.has_finished("speculative") and paused.record().speculative.text == whole.speculative.text


def test_a_failure_goes_to_its_own_caller_whoever_ran_into_it():
    pair = cramped_pair()
    sound = pair.target.logits_after
    pair.target.logits_after = lambda text: 1 / 0 if text[0] == ord("!") and len(text) > 30 else sound(text)
    streams = [stream(pair, prompt, **WHOLE) for prompt in "!abc"]
    assert all(map(next, streams))
    list(streams[1])
    with pytest.raises(ZeroDivisionError):
        list(streams[0])
    for each in streams[2:]:
        list(each)
    assert [each.result for each in streams] == [None, *(generate(pair, prompt, **WHOLE) for prompt in "abc")]


def test_a_stream_or_race_that_is_dropped_in_mid_pass_is_freed_after_it(monkeypatch):
    monkeypatch.setattr("core.engine.engine.BURST_SECONDS", 0)
    doomed = []

    def drop():
        if len(doomed) == 3:
            together(doomed[0].close)  # from another thread, which must not wait for this pass
            doomed.clear()

    pair = cramped_pair(drop)
    held = [stream(pair, "x", max_new_tokens=30, drafter="none") for _ in range(2)]
    assert all(map(next, held))
    held.append(Race(pair, "x", Settings(max_new_tokens=9), owner=None))
    next(iter(held[-1]))
    doomed += held
    held.clear()
    assert len(pair.target.caches) == 3
    assert generate(pair, "x", owner=None, max_new_tokens=2).text
    assert not pair.target.caches and not pair.draft.caches


def test_other_weights_load_once_however_many_ask(monkeypatch):
    loads, target = [], SETUP.target.model_copy(update={"precision": "fp16"})

    def load(*_, **__):
        loads.append(time.sleep(0.05))
        return replace(wordy_pair(), draft=None, setup=SETUP.model_copy(update={"target": target}))

    monkeypatch.setattr(loading, "load_spec", load)
    pair = wordy_pair()
    assert all(together(*[lambda: race(pair, "x", baseline="fp16", max_new_tokens=4).identical] * 4))
    assert len(loads) == 1


def test_waiting_for_another_thread_is_on_no_lanes_clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("core.engine.batch.time.perf_counter", lambda: now[0])

    def tick():
        now[0] += 1
        time.sleep(0.001)

    pair = cramped_pair(tick)
    with ThreadPoolExecutor(1) as other, Race(pair, "x", Settings(max_new_tokens=20)) as running:
        others = [other.submit(generate, pair, "y", max_new_tokens=3).result() for _ in running]
        assert running.record().autoregressive.steps[-1].clock == 20
    assert len(others) > 20 and now[0] > 20 + len(others)


def test_a_stream_goes_on_while_a_race_loads_its_contender(monkeypatch):
    target, answered = SETUP.target.model_copy(update={"precision": "fp16"}), []

    def load(*_, **__):
        answered.extend(together(lambda: generate(pair, "x", max_new_tokens=2).finish_reason))
        return replace(wordy_pair(), draft=None, setup=SETUP.model_copy(update={"target": target}))

    monkeypatch.setattr(loading, "load_spec", load)
    pair = wordy_pair()
    assert race(pair, "x", baseline="fp16", max_new_tokens=4).identical and answered == ["length"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has no fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_answers_or_says_why_it_cannot():
    def forked():
        if not (child := os.fork()):
            code = 1
            try:
                signal.alarm(PATIENCE)
                code = 0 if generate(pair, "x", max_new_tokens=4) == expected else 1
            except UserError as error:
                code = 2 if "spawn" in str(error) else 1
            finally:
                os._exit(code)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    pair, codes = wordy_pair(), []
    expected, forward = generate(pair, "x", max_new_tokens=4), pair.target.forward
    assert forked() == 0
    pair.target.forward = lambda feeds: codes.extend(together(forked)) or forward(feeds)
    generate(pair, "y", max_new_tokens=1)
    assert codes == [2]
