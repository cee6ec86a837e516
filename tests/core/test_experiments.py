from dataclasses import replace
from importlib.util import find_spec

import pytest

from core import Settings, UserError, load_pair
from core.backends.base import pool_tokens
from core.backends.uncached import Uncached
from core.bench import batch, drafts, paper, stack, sweep
from core.bench.comparison import Comparison
from core.bench.lab import answer_lengths, run_experiment
from core.bench.stack import BOTH, ONE, PLAIN
from core.bench.study import Study, entrant, peer_lane
from core.conversation import Message
from core.engine.request import Request
from core.errors import worded
from core.models.costs import Costs
from core.prompts import Prompt
from core.racing.noise import Gain
from demo.flags import as_flag
from tests.core.engine.test_batch import foreign_pair
from tests.toy import decode, made_up_record, wordy_pair

PROMPTS = [Prompt("One two three"), Prompt("Four five")]
needs_genai = pytest.mark.skipif(not find_spec("openvino_genai"), reason="the peers extra is not installed")


def study(pair, tokens=12, **options):
    return Study(pair, PROMPTS, Settings(max_new_tokens=tokens), **options)


def races(*speedups):
    """A race for each speed-up."""
    records = [made_up_record(3.2, 3.2 / speedup) for speedup in speedups]
    return Comparison([(record.autoregressive, record.speculative) for record in records])


def steady(ratio):
    return Gain(ratio, ratio, ratio)


@pytest.fixture
def answers(monkeypatch):
    """Every answer that a decoder is made for."""
    made, original = [], Request.__init__

    def watched(self, pair, answer, *others, **options):
        made.append(answer)
        original(self, pair, answer, *others, **options)

    monkeypatch.setattr(Request, "__init__", watched)
    return made


@pytest.mark.parametrize("name", ["sweep", "drafts", "paper", "batch"])
def test_every_turn_of_a_conversation_reaches_every_decoder(name, answers):
    history = tuple(Message(role=role, content=role) for role in ("user", "assistant", "user"))
    prompt = Prompt("user", messages=history, follow_ups=("And then?",))
    run_experiment(name, Study(wordy_pair(), [prompt], Settings(max_new_tokens=3, system="Be brief")))
    first = ("Be brief", "user", "assistant", "user")
    second = (*first, bytes(answers[0].output_ids).decode(), "And then?")
    assert {tuple(message.content for message in answer.prompt.messages) for answer in answers} == {first, second}


def test_sweep_measures_every_choice_beside_the_prediction():
    result = run_experiment("sweep", study(wordy_pair()))
    greedy = [row for row in result.rows if row["temperature"] == 0]
    assert len(greedy) == 18 and {row["temperature"] for row in result.rows} == {0, 0.7, 1}
    assert [row["k"] for row in greedy if row["predicted"]] == [1, 2, 3, 5, 8]
    assert greedy[4]["tokens_per_pass"] > greedy[0]["tokens_per_pass"] > 1
    assert "Confirm the advice" in result.notes[-1]


@pytest.mark.parametrize(
    ("fixed", "auto", "advice"),
    [
        ([1.52], [1.5], "use: --k auto"),
        ([1.8], [1.5], "use: --k 3"),
        ([1.3, 1.8, 2.6], [1.5] * 3, "use: --k auto"),
        ([0.9], [1.0], "decode plainly."),
        ([0.8, 1.2, 1.9], [1.0] * 3, "Use more prompts."),
    ],
)
def test_sweep_advises_a_fixed_k_only_for_a_lead_beyond_noise(fixed, auto, advice):
    assert sweep.conclude({"--k 3": races(*fixed), "--k auto": races(*auto)}).endswith(advice)


def test_sweep_predicts_against_a_plain_pass_without_exact_mode():
    pair = wordy_pair()
    slowed = replace(pair, setup=pair.setup.model_copy(update={"exact_overhead": 0.5}))
    tokens, drafting, verifying = 1 + 2 / 3, 0.14 / 0.1 / 4 / 3, 1.05
    assert sweep._predict(study(slowed), races(2), 1) == pytest.approx(tokens / (drafting + 1.5 * verifying))


def test_lanes_with_a_foreign_draft_run_only_as_many_at_once_as_its_pool_holds():
    pair, settings = foreign_pair(max_context=256, pool=pool_tokens(256)), Settings(max_new_tokens=40)
    entrants = {str(k): entrant("speculative", pair, settings.but(k=k)) for k in range(1, 9)}
    done = Study(pair, [Prompt("x")], settings).race(entrants, settings, "")
    assert [len(lane.token_ids) for each in done.values() for lane in each.lanes] == [40] * 8


def test_paper_says_how_long_its_answers_are_and_counts_a_prompt_once():
    result = run_experiment("paper", study(wordy_pair(), tokens=6))
    assert [row["new_tokens"] for row in result.rows] == [40, 100]
    assert "take the place of max_new_tokens" in result.notes[-1]
    assert (answer_lengths("paper", 6), answer_lengths("sweep", 6)) == ("up to 40 or 100 tokens", "up to 6 tokens")
    assert "95%" not in result.conclusion  # four races, but of two prompts


@pytest.mark.parametrize(("given", "used"), [(0, 1), (0.6, 0.6)])
def test_paper_really_samples_and_says_at_what_temperature(given, used, answers):
    result = run_experiment("paper", Study(wordy_pair(), PROMPTS[:1], Settings(temperature=given)))
    assert {answer.settings.temperature for answer in answers} == {used} == {row["temperature"] for row in result.rows}
    sampled = next(answer for answer in answers if (answer.settings.k, answer.settings.rule) == (5, "rejection"))
    assert sampled.output_ids != decode(wordy_pair(), [*b"One two three"], max_new_tokens=40)[0].output_ids
    assert f"at temperature {used} gives" in result.conclusion


@pytest.mark.parametrize(
    ("gain", "words"),
    [
        (steady(0.9), "a loss, and below"),
        (steady(1.01), "no gain beyond noise, and below"),
        (Gain(1.4, 1.3, 1.5), "a gain, and in reach of"),
        (steady(2), "a gain, and above"),
    ],
)
def test_paper_places_the_result(gain, words):
    assert words in paper.conclude(gain, 1)


def test_paper_needs_a_draft_model():
    with pytest.raises(UserError, match="Give one with draft"):
        run_experiment("paper", study(replace(wordy_pair(), draft=None)))


@pytest.mark.parametrize(
    ("models", "lookup", "start", "end"),
    [
        ({"my draft": [1.8], "b": [1.4]}, [1.2], "For 1.80×", "use: --target t --draft 'my draft'"),
        ({"a": [1.8], "b": [1.79]}, [1.2], "The best is within noise of b. For 1.80×", "--draft a"),
        ({"a": [1.22]}, [1.2], "No draft model beats lookup beyond noise. For 1.20×", "--draft none"),
        ({"a": [1.05]}, [1.025], "No draft model beats lookup beyond noise. For 1.05×", "--draft a"),
        ({"a": [0.88]}, [0.7], "None beats plain decoding", "decode plainly."),
        ({"a": [0.7]}, [0.88], "No draft model beats lookup beyond noise. None beats", "decode plainly."),
        ({"a": [0.9, 1.3, 1.9]}, [1.0] * 3, "No draft model beats lookup beyond noise. Can't tell", "more prompts."),
    ],
)
def test_drafts_advises_only_what_beats_plain_decoding_and_prefers_lookup(models, lookup, start, end):
    conclusion = drafts.conclude({name: races(*each) for name, each in (models | {drafts.LOOKUP: lookup}).items()}, "t")
    assert conclusion.startswith(start) and worded(conclusion, as_flag).endswith(end)


def test_drafts_says_why_one_never_guessed():
    result = run_experiment("drafts", study(replace(wordy_pair(), costs=Costs(draft=0.9))))
    assert "never guessed, so its figures are lookup's. One pass of the draft model costs 0.90" in result.notes[-1]
    assert f"--draft {wordy_pair().spec.draft}" not in worded(result.conclusion, as_flag)


def test_without_a_cache_the_text_is_the_same_and_each_pass_reads_it_all():
    pair = wordy_pair()
    cached = decode(pair, [1, 2], max_new_tokens=4)[0].output_ids
    pair.target.passes.clear()
    assert decode(replace(pair, target=Uncached(pair.target)), [1, 2], False, max_new_tokens=4)[0].output_ids == cached
    assert pair.target.passes == [[2], [3], [4], [5]]


@pytest.mark.slow
def test_stack_crosses_precision_cache_and_speculation(tiny):
    result = run_experiment("stack", study(load_pair(target=tiny["target"], draft=tiny["target"])))
    rows = {(row["precision"], row["decoding"]): row for row in result.rows}
    assert len(rows) == 18
    assert rows["fp16", PLAIN]["gain"] == 1
    assert rows["fp16", PLAIN]["agreement_with_fp16"] > 0.9
    assert rows["int4", PLAIN]["agreement_with_fp16"] < rows["fp16", PLAIN]["agreement_with_fp16"]
    assert rows["int8", "plain, no cache"]["kv_cache_mb"] == 0
    assert ("int8", ONE) in rows and "The draft's KV cache" in result.conclusion
    assert rows["int8", BOTH]["tokens_per_second"] > 0 and rows["int8", "speculative, no cache"]["kv_cache_mb"] == 0


@pytest.mark.parametrize(
    ("gain", "worth"), [(steady(2), "is worth"), (steady(1.02), "is not worth"), (Gain(1.2, 0.9, 1.5), "may be worth")]
)
def test_stack_weighs_the_draft_s_cache(gain, worth):
    rows = [
        {"precision": "int8", "decoding": name, "gain": 1 + size, "kv_cache_mb": size}
        for name, size in ((ONE, 4), (BOTH, 6.5))
    ]
    assert f"The draft's KV cache {worth} its 2.5 MB" in stack.weigh_the_cache(rows, "int8", gain)


def test_stack_gives_the_accuracy_of_each_precision_beside_the_fastest():
    rows = [{"precision": name, "agreement_with_fp16": share} for name, share in (("fp16", 1), ("int4", 0.84))]
    assert "INT4 at 84.0% of positions" in stack.weigh_accuracy(rows)


def test_stack_says_when_the_fastest_leads_by_no_more_than_noise():
    said = stack.name_the_fastest({"a": races(1.2), "b": races(2), "c": races(1.99)}, "int8")
    assert "the fastest was b: 2.00×" in said and said.endswith("within noise of 1 of the other 2.")


@pytest.mark.parametrize("peers", [(), pytest.param(("genai",), marks=[needs_genai, pytest.mark.slow])])
def test_batch_measures_every_size(tiny_pair, peers):
    result = run_experiment("batch", study(tiny_pair, tokens=6, peers=peers))
    expected = [(size, name) for size in batch.SIZES for name in ("plain", "speculative", *peers)]
    assert [(row["requests"], row["decoder"]) for row in result.rows] == expected
    assert all(row["tokens_per_second"] > 0 for row in result.rows)
    assert all(bool(row["speedup_interval"]) == (row["decoder"] != "plain") for row in result.rows)
    assert "differed" not in " ".join(result.notes)


def test_batch_times_plain_decoding_without_exact_mode_and_still_compares_the_texts(monkeypatch):
    made, original = [], batch.Traffic.__init__
    monkeypatch.setattr(batch.Traffic, "__init__", lambda self, *a, **k: original(self, *a, **k) or made.append(self))
    monkeypatch.setattr(Study, "same_text", lambda *_: False)
    result = run_experiment("batch", study(wordy_pair(), tokens=2))
    requests = [lane.request for served in made for lane in served.lanes]
    assert {(bool(request.draft), request.answer.settings.exact) for request in requests} == {
        (False, False),
        (True, True),
    }
    assert result.notes[-1] == f"{len(requests) // 2} speculative answers differed from the plain ones."


@pytest.mark.parametrize(
    ("reading", "decoding", "standing"),
    [(1, [5, 5.1, 4.9], "faster"), (1, [2, 5, 12], "unclear"), (500, [5, 5.1, 4.9], "level")],
)
def test_a_batch_is_judged_by_the_whole_wait_and_its_interval(reading, decoding, standing):
    def lane(seconds):
        return peer_lane([reading, reading + seconds])

    uncached = lane(10).model_copy(update={"contender": "no-cache"})  # so that a difference has a cause
    two_a_batch = [(uncached, lane(seconds)) for seconds in decoding for _ in range(2)]
    assert Comparison(two_a_batch, [0, 0, 1, 1, 2, 2]).gain.standing == standing


def test_batch_says_at_which_sizes_speculation_pays():
    rows = [{"requests": size, "decoder": "plain", "tokens_per_second": 10 * size**0.5} for size in batch.SIZES]
    gains = [Gain(1.4, 0.9, 2.1), steady(1.3), steady(1.2), steady(1.02), steady(0.9)]
    conclusion = batch.conclude(rows, dict(zip(batch.SIZES, gains, strict=True)))
    assert conclusion.startswith("Eight requests get 2.8× the plain throughput of one")
    assert conclusion.endswith("may or may not pay at 1; pays at 2, 4; doesn't pay at 8, 16.")
