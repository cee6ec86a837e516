import multiprocessing
from dataclasses import replace
from multiprocessing.context import SpawnProcess
from types import SimpleNamespace

import pytest

from core import Settings, UserError, race
from core.bench import bench
from core.bench.peers import PeerProcess, Terms, load_peer
from core.bench.study import Study, peer_lane
from core.bench.summary import Trial, summarize
from core.progress import silent
from core.prompts import Prompt
from core.racing import metrics
from core.racing.accuracy import Accuracy
from core.racing.contenders import Duel
from tests.core.test_experiments import needs_genai, study
from tests.tiny_models import write_model
from tests.toy import SETUP, assert_no_block_is_held, long_memory, made_up_record, wordy_pair


def trial(speculative_seconds, is_repeat=False, **peers):
    record = made_up_record(3.2, speculative_seconds)
    peers = {name: {how: peer_lane(clocks) for how, clocks in runs.items()} for name, runs in peers.items()}
    return Trial(Prompt("x"), True, record.autoregressive, record.speculative, 0, 1, peers, is_repeat)


@pytest.mark.parametrize(
    ("seconds", "conclusion"),
    [
        ([1.5, 1.7, 1.9], "Speculation pays"),
        ([1.2, 1.7, 2.8], "Can't tell"),
        ([4.5, 5, 5.5], "Speculation doesn't pay"),
        ([3.15] * 3, "Speculation doesn't pay"),
        ([1, 3, 9], "Can't tell"),
        ([1], "Can't tell"),
        ([], "Can't tell"),
    ],
)
def test_the_conclusion_follows_the_interval(seconds, conclusion):
    assert summarize([trial(each) for each in seconds])["conclusion"].startswith(conclusion)


def test_speculation_does_not_pay_where_reading_the_prompt_is_most_of_the_wait():
    def late(lane):
        return lane.model_copy(update={"steps": [s.model_copy(update={"clock": s.clock + 100}) for s in lane.steps]})

    quick = trial(1.2)
    summary = summarize([replace(quick, baseline=late(quick.baseline), challenger=late(quick.challenger))] * 3)
    assert summary["conclusion"].startswith("Speculation doesn't pay: answers come 1.02× (95% interval 1.02–1.02)")
    assert summary["overall"]["decode_speedup"] == pytest.approx(3)


def test_follow_ups_are_no_further_prompts_for_the_interval():
    summary = summarize([replace(trial(1.2), turn=turn) for turn in (1, 2, 3, 1, 2)])
    assert summary["conclusion"].startswith("Can't tell") and summary["overall"]["speedup_interval"] is None


def test_a_gap_is_a_pause_between_rounds():
    overall = summarize([trial(2.2)])["overall"]
    assert [overall[lane]["median_gap_seconds"] for lane in ("autoregressive", "speculative")] == pytest.approx(
        [0.1, 0.2]
    )


def test_speculation_does_not_pay_without_a_kept_guess():
    idle = made_up_record(2).autoregressive.model_copy(update={"contender": "speculative"})
    conclusion = summarize([replace(trial(2), challenger=idle)] * 3)["conclusion"]
    assert conclusion.startswith("Speculation doesn't pay") and "No kept guess" in conclusion


def test_a_peer_is_judged_by_its_best_single_configuration_against_the_lanes_that_ran_beside_it():
    first, second = {"plain": [0, 0.2], "a": [0, 0.1], "b": [0, 0.05]}, {"plain": [0, 0.2], "a": [0, 0.1], "b": [0, 1]}
    done = [trial(1.2, genai=first), trial(1.2, genai=second), trial(3.2, True, transformers=second)]
    overall = summarize(done)["overall"]
    peer = overall["peers"]["genai"]
    assert peer["best_speculative"] == "a"
    assert (peer["plain_ratio"], peer["speculative_ratio"], peer["own_gain"]) == pytest.approx((2, 3, 2))
    assert overall["peers"]["transformers"]["speculative_ratio"] == pytest.approx(1)
    assert (overall["prompts"], overall["decode_speedup"]) == (2, pytest.approx(3))


def test_a_peer_that_drafts_before_its_first_token_is_also_compared_with_the_prompt():
    ours = trial(1.2)
    clocks = metrics.token_clocks(ours.challenger)
    late = [clock + 1.2 for clock in clocks]
    configurations = {"plain": [3 * clock for clock in clocks], "draft": late, "short": late[:1], "mute": []}
    peer = summarize([trial(1.2, genai=configurations)])["overall"]["peers"]["genai"]
    assert (peer["speculative_ratio"], peer["with_prompt_ratio"]) == pytest.approx((1, 2))
    assert peer["first_token_seconds"] == pytest.approx({"plain": 0.6, "draft": 1.4, "short": 1.4, "mute": None})


def test_the_baseline_is_timed_without_exact_mode(monkeypatch):
    pair, opened = wordy_pair(), []
    original = pair.target.open
    monkeypatch.setattr(pair.target, "open", lambda *given: opened.append(given[1]) or original(*given))
    done = next(bench.trials(study(pair)))
    assert (opened, done.identical) == ([False, True], True)  # the baseline, the challenger


def test_texts_that_differ_are_compared_in_exact_mode():
    measured = study(wordy_pair())
    done = next(bench.trials(measured))
    other = made_up_record()  # as if a near tie had tipped
    assert measured.same_text(done.prompt, (other.autoregressive, done.challenger))
    assert not measured.same_text(done.prompt, (done.baseline, other.speculative))


@pytest.mark.parametrize(
    ("duel", "other", "names"),
    [
        (("fp16", "plain"), {"precision": "fp16"}, ["FP16", "FP32"]),
        (("fp16", "lookup"), {"precision": "fp16"}, ["FP16 with plain decoding", "FP32 with speculative decoding"]),
        (("paper", "speculative"), {"kernels": "fused"}, ["FP32 on fused kernels", "FP32 on standard kernels"]),
    ],
)
def test_a_verdict_on_two_targets_names_what_differs_and_gives_the_accuracy_with_the_speed(duel, other, names):
    quick = replace(trial(1.2), identical=False, scored=Accuracy(0.083, 0.854, 32))
    lane = quick.baseline.model_copy(update={"target": SETUP.target.model_copy(update=other)})
    summary = summarize([replace(quick, baseline=lane)] * 3, Duel(*duel), SETUP.target)
    assert summary["lanes"] == names and summary["conclusion"].startswith(f"{names[1]} is faster than {names[0]}: ")
    assert "85.4% of positions, with a mean KL divergence of 0.083, and 0 of 3 texts" in summary["conclusion"]
    assert [summary["overall"][key] for key in ("divergence", "same_top_token")] == pytest.approx([0.083, 0.854])


def test_lanes_on_one_target_are_not_scored():
    summary = bench.run(study(wordy_pair(), tokens=2), Duel())
    assert "divergence" not in summary["overall"] and "accuracy" not in summary["conclusion"]


def test_only_a_follow_up_is_warm_and_it_writes_what_a_fresh_race_writes():
    pair, settings = wordy_pair(), {"max_new_tokens": 9, "system": "Be brief", "stop": "zz"}
    prompts = [Prompt("A first question, which fills more than a block", follow_ups=("Why?", "x" * 5000))] * 2 + [
        Prompt("A first question, which fills more than a block")
    ]
    talks = Study(pair, prompts, Settings(**settings))
    done = list(bench.trials(talks))
    assert [(each.turn, each.baseline.reused > 0) for each in done] == [(1, False), (2, True)] * 2 + [(1, False)]
    assert all(each.baseline.reused == each.challenger.reused and each.identical for each in done)
    assert [message.content for message in done[1].prompt.messages] == [prompts[0].text, done[0].baseline.text, "Why?"]
    assert done[1].challenger.text == race(pair, done[1].prompt.messages, owner=None, **settings).autoregressive.text
    assert "Skipped the rest of the conversation" in talks.notes[-1]
    assert not pair.target.caches and not pair.draft.caches


def test_only_one_peer_is_loaded_at_a_time_and_each_answers_every_prompt(monkeypatch):
    events = []

    def peer(name, _):
        def run(_, prompt, most):
            events.append(bytes(prompt))
            return [1.0] * most

        events.append(f"start {name}")
        return SimpleNamespace(name=name, configurations=["plain"], run=run, close=lambda: events.append(f"end {name}"))

    monkeypatch.setattr(bench, "PeerProcess", peer)
    done = list(bench.trials(study(wordy_pair(), tokens=2, peers=("a", "b"))))
    prompts = [b"One two three", b"Four five"]
    assert events == ["start a", *prompts, "end a", "start b", *prompts, "end b"]
    assert [each.is_repeat for each in done] == [False, False, True, True]


@needs_genai
@pytest.mark.slow
def test_a_peer_answers_in_a_process_of_its_own(tiny_pair):
    alive = set()

    def watch(_):
        alive.add(tuple(child.pid for child in multiprocessing.active_children() if child not in others))

    others, prompts = multiprocessing.active_children(), [Prompt("Count from one to fifty.")]
    (done,) = bench.trials(Study(tiny_pair, prompts, Settings(max_new_tokens=6), watch, peers=("genai",)))
    timed = done.peers["genai"]
    assert {"plain", "draft, K 3", "draft, confidence 0.4", "lookup, K 5"} <= set(timed)
    assert all(len(lane.token_ids) == 6 and metrics.decode_rate([lane]) for lane in timed.values())
    assert sorted(map(len, alive)) == [0, 1] and set(multiprocessing.active_children()) <= set(others)


def test_a_peer_that_dies_is_reported(monkeypatch):
    start = SpawnProcess.start
    monkeypatch.setattr(SpawnProcess, "start", lambda process: (start(process), process.kill()))
    with pytest.raises(UserError, match="died, perhaps for lack of memory"):
        PeerProcess("transformers", study(wordy_pair()))


@pytest.mark.slow
@pytest.mark.parametrize("foreign", [False, True])
def test_transformers_answers_plainly_and_assisted_also_by_a_draft_with_another_tokenizer(tiny_pair, foreign, tmp_path):
    terms = Terms.of(study(tiny_pair))
    if foreign:
        terms = replace(terms, spec=replace(terms.spec, draft=str(write_model(tmp_path))))
    peer, prompt = load_peer("transformers", terms, silent), tiny_pair.encode("Count from one to fifty.")
    assert {name: len(peer.run(name, prompt, 4)) for name in peer.configurations} == {"plain": 4, "assisted": 4}
    assert ("universal assisted generation" in terms.notes[-1]) == foreign


def test_transformers_keeps_to_the_memory_that_there_is():
    import torch

    from core.bench.peers.pytorch import choose_dtype

    assert choose_dtype(1.8e9, budget=11e9, available=20e9) == torch.float32
    assert choose_dtype(3.2e9, budget=10e9, available=20e9) == torch.bfloat16
    with pytest.raises(UserError, match="Leave it out of peers"):
        choose_dtype(3.2e9, budget=10e9, available=5e9)


@pytest.mark.parametrize("concurrency", [1, 3])
def test_warm_keeps_a_system_message_between_prompts_for_both_sides_alike(concurrency):
    prompts, settings = [Prompt(f"Question {n}") for n in range(5)], Settings(max_new_tokens=6, system="Be brief. " * 9)
    for warm in (False, True):
        pair = long_memory()
        done = list(bench.trials(Study(pair, prompts, settings, concurrency=concurrency, warm=warm)))
        assert [(each.baseline.reused, each.challenger.reused) for each in done] == [(0, 0), *[(96 * warm,) * 2] * 4]
        assert all(each.identical for each in done)
        assert_no_block_is_held(pair)


@pytest.mark.parametrize("pool", [None, 4 * 96])
def test_concurrent_requests_share_passes_and_each_is_timed_from_when_it_was_sent(monkeypatch, pool):
    pair, now = wordy_pair(pool=pool), [0.0]
    monkeypatch.setattr("core.engine.batch.time.perf_counter", lambda: now[0])
    forward = pair.target.forward
    pair.target.forward = lambda feeds: now.append(now.pop() + 1) or forward(feeds)
    prompts = [Prompt(letter) for letter in "abcdefgh"]
    done = list(bench.trials(Study(pair, prompts, Settings(max_new_tokens=20, k=2), concurrency=4)))
    assert [each.prompt.text for each in done] == list("abcdefgh") and all(each.identical for each in done)
    assert max(map(len, pair.target.passes)) == 4
    # A pass takes a second. The first four are read one a pass, and the rest as each place comes free.
    assert [each.baseline.steps[-1].clock for each in done] == [20, 21, 22, 23, 20, 20, 20, 20]
    overall = summarize(done)["overall"]
    assert overall["throughput"]["autoregressive"] == pytest.approx(160 / 43) and overall["speedup"] > 1.3
