"""What the tour says of its races, and how they are recorded."""

import json
from itertools import pairwise
from unittest import mock

import pytest

from core import Record
from core.prompts import read_prompts
from core.racing import accuracy
from demo import assets
from demo.ui.how import pass_costs
from demo.view import plots, tour
from demo.view.events import end_event
from scripts import recordings
from tests.toy import SETUP, made_up_record

CACHE = tour.LESSONS[0]


@pytest.mark.parametrize("lesson", tour.LESSONS, ids=lambda lesson: lesson.name)
def test_a_recording_is_a_whole_race_of_the_default_pair_on_the_tours_prompt(lesson):
    record = tour.recording(lesson)
    assert (tour.lesson_of(record), record.prompt, record.stopped) == (lesson, tour.recording(CACHE).prompt, False)
    assert record.setup.target.name == "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    assert end_event(record)["verdict"]["headline"].startswith(lesson.subject)


def test_each_step_starts_from_the_last_ones_challenger():
    lanes = [[lane.contender for lane in tour.recording(lesson).lanes] for lesson in tour.LESSONS]
    assert all(last[1] == step[0] for last, step in pairwise(lanes)) and lanes[-1] == ["speculative", "fused"]


def test_quantization_is_scored_when_it_is_recorded_and_its_step_gives_the_cost():
    lesson, scored = tour.LESSONS[1], accuracy.Accuracy(0.01, 29 / 31, 31)
    assert tour.recording(lesson).divergence > 0
    with (
        mock.patch.object(recordings, "race", return_value=made_up_record()),
        mock.patch.object(accuracy, "of_lanes", return_value=scored),
    ):
        saved = Record.from_json(recordings.record(None, lesson.name, "").to_json())
    with mock.patch.object(tour, "recording", return_value=saved):
        assert lesson.idea.endswith("the same first choice as the original for 29 of 31 tokens.")


def test_the_losing_race_loses_and_lends_its_reason_to_no_other_settings():
    record = tour.recording(tour.LOSS)
    tokens, cost = tour.mean_round(record)
    assert tokens < cost and "loses" in end_event(record)["verdict"]["headline"]
    assert tour.lesson_of(record.model_copy(update={"settings": record.settings.but(k=2)})) is None


@pytest.mark.parametrize(("seconds", "said"), [(2, "wins"), (4, "makes no clear difference"), (8, "loses")])
def test_a_step_that_does_not_climb_is_named(seconds, said):
    record = made_up_record(4, seconds)
    assert tour.headline(CACHE, record).startswith(f"The KV cache {said}: {4 / seconds:.2f}×")
    races = [record, *[made_up_record(4, 2)] * (len(tour.LESSONS) - 1)]
    assert tour.conclusion(races).startswith("From 7.9 to 16.7 tokens a second")
    assert ("The KV cache gained nothing" in tour.conclusion(races)) == (seconds == 4)
    assert ("The KV cache lost its race" in tour.conclusion(races)) == (said == "loses")
    without, with_it = tour.chart(races).data
    assert (without.x[0], with_it.x[0]) == pytest.approx((30 / 3.8, 30 / (seconds - 0.2)))
    assert (with_it.marker.color[0] == plots.REJECTED) == (said == "loses")
    assert "pace changed" in tour.conclusion(races)  # the rest win, and all end at the same pace
    assert "From" not in tour.conclusion([*races[:-1], tour.recording(tour.LESSONS[-1])])


def test_the_prompt_is_the_benchmarks_median_and_the_page_says_so(tmp_path):
    prompts = [prompt.text for prompt in read_prompts(assets.ASSETS / "prompts.jsonl")]
    plain = {"tokens": 11, "first": 1, "last": 11}
    trials = [
        {"prompt": prompt, "autoregressive": plain, "speculative": plain | {"last": 1 + 10 / gain}}
        for gain, prompt in enumerate(prompts, 1)
    ]
    bench = {"baseline": "plain", "challenger": "speculative", "trials": trials}
    assert recordings.middle_prompt(recordings.gains_of(bench)) == min(prompts[5:7], key=len)
    with pytest.raises(SystemExit, match="all the built-in prompts"):
        recordings.gains_of(bench | {"trials": trials[:3]})
    (tmp_path / "gains.json").write_text(json.dumps({"a": 1, tour.recording(CACHE).prompt: 1.5, "b": 1.6, "c": 9}))
    with mock.patch.object(tour, "BENCHMARK", tmp_path / "gains.json"):
        assert "decoded it 1.50× as fast there, and the median was 1.55×" in tour.small_print([])


@pytest.mark.parametrize(
    ("target", "setup", "live"),
    [
        ({"precision": "int8"}, {"can_fuse": True}, "cache quantization paper ours fused"),
        ({"precision": "int8"}, {}, "cache quantization paper ours"),
        ({"precision": "int8", "kernels": "fused"}, {"can_fuse": True}, "cache"),
        ({"precision": "int8"}, {"came_converted": True}, "paper ours"),
        ({"precision": "fp16"}, {"draft": None}, ""),
    ],
)
def test_a_step_is_raced_only_where_its_lanes_differ_in_its_idea_alone(target, setup, live):
    setup = SETUP.model_copy(update={"target": SETUP.target.model_copy(update=target)} | setup)
    assert [lesson.name for lesson in tour.LESSONS if tour.suits(lesson, setup)] == live.split()


def test_a_race_on_other_kernels_is_no_step_of_the_tour_and_the_sum_names_each_steps_weights():
    record = tour.recording(tour.LESSONS[2])
    fused = record.setup.model_copy(update={"target": record.setup.target.model_copy(update={"kernels": "fused"})})
    assert tour.lesson_of(record.model_copy(update={"setup": fused})) is None
    said = tour.small_print([tour.recording(CACHE)])
    assert "FP16" in said and "INT8" not in said


def test_a_losing_race_that_wins_is_not_recorded():
    with (
        mock.patch.object(recordings, "race", return_value=made_up_record(4, 2)),
        pytest.raises(SystemExit, match="lose"),
    ):
        recordings.record(None, "loss", "")


def test_the_time_of_a_pass_is_this_machines_once_it_is_measured():
    costs = [1 + row / 4 for row in range(17)]
    service = mock.Mock(**{"status.setup": SETUP.model_copy(update={"pass_costs": costs})})
    shown, said = pass_costs(service)
    assert shown == costs and "17 take 5.0. Timed on this machine" in said
