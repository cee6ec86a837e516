import gc
import subprocess
import sys

import pytest

from core import Race, Settings, UserError, race
from core.racing.race import take_turns
from tests.toy import ToyModel, random_logits, toy_pair, wordy_pair


class Walker:
    def __init__(self, pace, steps):
        self.clock, self.pace, self.left = 0.0, pace, steps

    @property
    def finished(self):
        return not self.left

    def step(self):
        self.clock, self.left = self.clock + self.pace, self.left - 1


def test_no_lane_gets_far_ahead_of_the_other():
    lanes = {"slow": Walker(0.1, 50), "fast": Walker(0.03, 100)}
    for _ in take_turns(lanes, lead=0.2):
        if not lanes["fast"].finished:
            assert abs(lanes["slow"].clock - lanes["fast"].clock) <= 0.3 + 1e-9
    assert all(lane.finished for lane in lanes.values())


def test_a_clock_counts_only_its_own_lanes_work(monkeypatch):
    pair, now = wordy_pair(), [0.0]
    monkeypatch.setattr("core.engine.batch.time.perf_counter", lambda: now[0])
    for model, seconds in ((pair.target, 1.0), (pair.draft, 0.125)):

        def timed(feeds, forward=model.forward, seconds=seconds):
            now[0] += seconds
            return forward(feeds)

        model.forward = timed
    with Race(pair, "x", Settings(max_new_tokens=20, k=3)) as running:
        for _ in running:
            now[0] += 100  # the caller's time
        record = running.record()
    assert record.autoregressive.steps[-1].clock == 20
    assert record.speculative.steps[-1].clock == record.speculative.target_passes + len(pair.draft.passes) / 8


def test_the_first_token_comes_before_the_drafts_prefill():
    steps = race(wordy_pair(), "x" * 300, k=2, drafter="model", max_new_tokens=5).speculative.steps
    assert [step.kind for step in steps[:7]] == ["prefill"] * 3 + ["draft_prefill"] * 3 + ["round"]
    assert [(step.target_cache, len(step.tokens)) for step in steps[:3]] == [(128, 0), (256, 0), (300, 1)]


def test_rounds_hold_origins_and_both_models_opinions():
    steps = [s for s in race(wordy_pair(), "x", k=3, drafter="model").speculative.steps if s.guesses]
    for step in steps:
        own = "bonus" if step.kept == len(step.guesses) else "correction"
        assert [token.origin for token in step.tokens] == ["model"] * step.kept + [own]
        assert all(token.target.top[0] == (token.text, token.target.probability) for token in step.tokens)
        assert all(guess.draft.top[0] == (guess.text, guess.draft.probability) for guess in step.guesses)
        assert not any(guess.target for guess in step.guesses[step.kept + 1 :])
    assert {step.tokens[-1].origin for step in steps} == {"bonus", "correction"}


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        (" \n", {}, "prompt is empty"),
        ("x" * 64, {}, "takes 64 tokens, and the context holds 64 tokens"),
        ("\udcff", {}, "aren't valid text"),
        ("x", {"temperature": -1}, "temperature must be from 0"),
        ("x", {"temperature": float("nan")}, "temperature must be"),
        ("x", {"top_p": 0}, "top_p must be above 0"),
        ("x", {"k": 17}, "k must be auto or a whole number from 1 to 16, not 17"),
        ("x", {"max_new_tokens": 0}, "max_new_tokens must be"),
        ("x", {"colour": 1}, "'colour' is not a setting"),
        ("x", {"drafter": "model"}, "No draft model is loaded"),
    ],
)
def test_bad_input_is_named_and_the_next_race_works(prompt, settings, message):
    pair = toy_pair(ToyModel(random_logits(1, 100), vocabulary=256, max_context=64), None)
    with pytest.raises(UserError, match=message):
        race(pair, prompt, **settings)
    assert not pair.target.caches
    assert race(pair, "x").identical


def test_core_imports_no_interface():
    code = """
import core, pkgutil, sys
for module in pkgutil.walk_packages(core.__path__, "core."):
    if ".peers." not in module.name and "student" not in module.name:
        __import__(module.name)
print(sorted({"demo", "gradio", "plotly"} & set(sys.modules)))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_pythons_collector_runs_on_no_lanes_clock():
    pair, was_on = wordy_pair(), []
    logits_after = pair.target.logits_after
    pair.target.logits_after = lambda text: (was_on.append(gc.isenabled()), logits_after(text))[1]
    race(pair, "x", max_new_tokens=8)
    assert was_on and not any(was_on) and gc.isenabled()
