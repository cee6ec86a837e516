"""Requests that share passes and blocks get the text that they get alone."""

import random
from contextlib import ExitStack, closing
from dataclasses import replace
from unittest import mock

import pytest

from core import Race, Settings, generate, load_pair, stream
from core.backends.base import MAX_WIDTH
from core.backends.blocks import BLOCK, BlockPool
from core.decoding.answer import Answer
from core.engine.batch import Batch
from core.engine.engine import engine_of, forget
from core.engine.request import Request
from core.models.tokenizer import Tokenizer
from tests import tiny_tokenizers
from tests.toy import ToyModel, answer_to, assert_no_block_is_held, long_memory, random_logits, wordy_pair


def foreign_pair(**options):
    """Its draft has a tokenizer of its own, so it reserves more than the target."""
    tokenizer = Tokenizer(tiny_tokenizers.byte_level(20, template=None))
    size = len(tokenizer.token_bytes)
    pair = wordy_pair(**options)
    return replace(pair, draft=ToyModel(random_logits(2, size), size, **options), draft_tokenizer=tokenizer)


def submit(pair, batch, prompt, owner=None, **settings):
    chosen = Settings(**{"max_new_tokens": 10, "drafter": "none"} | settings)
    batch.waiting.append(Request(pair, answer_to(pair, prompt, chosen, owner), chosen.drafter))
    return batch.waiting[-1]


def run(pair, batch, steps=10**6):
    while len(batch) and steps:
        engine_of(pair).step(batch)
        steps -= 1


def written(*requests):
    return [len(request.answer.output_ids) for request in requests]


def churn(pair, seed, actions):
    """Streams and races arrive, pause, are dropped and are forgotten at random. Each must write what it does alone."""
    assert pair.setup.bit_identical
    chance, live, done, longest = random.Random(seed), [], [], pair.target.max_context - 60
    starts = ["".join(chance.choices("abcdefgh ", k=longest)) for _ in range(2)]
    with ExitStack() as paused:
        for _ in range(actions):
            owner, luck = chance.choice(["ada", "ada", "bob", None]), chance.random()
            prompt = "x" + chance.choice(starts)[: chance.randrange(longest)] + chance.choice(["", "?", "!"])
            if luck < 0.25:
                settings = {
                    "max_new_tokens": chance.randint(1, 24),
                    "temperature": chance.choice([0, 1]),
                    "rule": chance.choice(["coupled", "coupled", "rejection"]),
                    "drafter": chance.choice(["auto", "model", "none"]),
                    "k": chance.choice(["auto", "auto", 3]),
                    "seed": chance.randrange(99),
                    "logprobs": 0,
                }
                live.append((stream(pair, prompt, owner=owner, **settings), prompt, settings))
            elif luck < 0.27:
                next(iter(paused.enter_context(Race(pair, prompt, Settings(max_new_tokens=4), owner=owner))))
            elif luck < 0.29:
                forget(pair, "bob")
            elif luck < 0.34 and live:
                live.pop(chance.randrange(len(live)))[0].close()
            elif live and next((asked := chance.choice(live))[0], None) is None:
                live.remove(asked)
                done.append(asked)
        for asked in live:
            list(asked[0])
    results = [(pieces.result, prompt, settings) for pieces, prompt, settings in done + live]
    for result, prompt, settings in results:
        alone = generate(pair, prompt, owner=None, **settings)
        assert result.token_ids == alone.token_ids
        assert result.logprobs == alone.logprobs  # so the very logits are the same
    for owner in ("ada", "bob"):
        forget(pair, owner)
    assert_no_block_is_held(pair)
    assert any(result.usage.cached_tokens for result, _, _ in results)


@pytest.mark.parametrize("seed", range(8))
def test_any_traffic_gives_each_its_own_text_and_leaks_no_block(seed):
    pair = long_memory(max_context=320)
    pair.target.prefill_unit = [1, 128][seed % 2]
    churn(pair, seed, 250)
    assert max(map(len, pair.target.passes)) > 2


@pytest.mark.parametrize("seed", range(2))
def test_so_it_does_on_openvino(tiny_pair, seed):
    forget(tiny_pair, "")
    churn(tiny_pair, seed, 120)


def test_so_it_does_on_the_fused_pass(qwen):
    churn(load_pair(**qwen, kernels="fused"), 0, 200)


def test_requests_share_the_passes_of_both_models():
    pair, batch = wordy_pair(), Batch()
    for prompt in "abcd":
        submit(pair, batch, prompt, k=2, drafter="model", max_new_tokens=50)
    run(pair, batch, 5)
    assert pair.target.passes == [[1], [3, 1], [3, 3, 1], [3, 3, 3, 1], [3, 3, 3, 3]]
    assert list(map(len, pair.draft.passes[-2:])) == [4, 4]


def test_a_long_prompt_is_read_between_rounds_and_holds_up_no_short_one():
    pair, batch = wordy_pair(), Batch()
    writing = submit(pair, batch, "a", max_new_tokens=100)
    run(pair, batch, 1)
    long, short = submit(pair, batch, "b" * 2000), submit(pair, batch, "c" * 50)
    run(pair, batch, 3)
    assert written(writing, long) == [4, 0] and written(short)[0] >= 2
    assert max(map(sum, pair.target.passes)) <= 128 + 2


def test_a_stream_of_short_prompts_starves_no_long_one():
    pair, batch = wordy_pair(), Batch()
    long = submit(pair, batch, "b" * 1000)
    for _ in range(16):
        submit(pair, batch, "c", max_new_tokens=1)
        run(pair, batch, 1)
    assert written(long)[0]


def test_requests_wait_for_a_full_pool_and_a_cancelled_one_frees_its_share():
    pair, batch = wordy_pair(pool=2 * BLOCK), Batch()
    first, second, third, fourth = (submit(pair, batch, prompt) for prompt in "abcd")
    run(pair, batch, 3)
    assert written(first, second, third) == [3, 2, 0]
    engine_of(pair).cancel(first, fourth)
    run(pair, batch, 1)
    assert written(first, second, third) == [3, 3, 1]
    run(pair, batch)
    assert [each.answer.finish_reason for each in (first, second, third, fourth)] == [None, "length", "length", None]
    assert_no_block_is_held(pair)


def test_sixteen_chats_without_a_cap_run_at_once():
    pair, batch = wordy_pair(max_context=512), Batch()
    requests = [submit(pair, batch, "x" * 40, drafter="auto", max_new_tokens=10**6) for _ in range(16)]
    run(pair, batch, 20)
    assert batch.running == requests and all(written(*requests))


def outgrow(pair, prompts, **settings):
    """Answers that together need more than the pool holds. Each must get the very logits that it gets alone."""
    batch, settings = Batch(), {"drafter": "auto", "max_new_tokens": 10**6, "logprobs": 0} | settings
    requests = [submit(pair, batch, prompt, "me", **settings) for prompt in prompts]
    preempted = set()
    while len(batch):
        run(pair, batch, 1)
        preempted |= {request for request in batch.waiting if request.passes}
    assert preempted and requests[0] not in preempted
    for request in requests:
        assert not request.error and (request not in preempted or request.answer.cached_tokens == 0)
    for request in [requests[0], *sorted(preempted, key=requests.index)[-2:]]:
        alone = generate(pair, prompts[requests.index(request)], owner=None, **{"seed": 0} | settings)
        assert (request.answer.output_ids, request.answer.logprobs) == (alone.token_ids, alone.logprobs)
    forget(pair, "me")
    assert_no_block_is_held(pair)


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 1}, {"k": 4, "stop": "tttt"}, {"temperature": 1, "rule": "rejection", "drafter": "none"}],
)
@pytest.mark.parametrize("make", [long_memory, foreign_pair])
def test_the_newest_is_preempted_when_blocks_run_out_and_resumes_with_the_same_text(make, settings):
    outgrow(make(max_context=128, pool=256), [letter * 25 for letter in "abcd"], **settings)


@pytest.mark.parametrize("kernels", ["standard", "fused"])
def test_so_it_does_on_real_kernels(qwen, kernels):
    pair = replace(load_pair(**qwen, kernels=kernels, max_context=128), stop_tokens=frozenset())
    outgrow(pair, [f"{number} " * 10 for number in range(6)], temperature=1)


def test_timed_requests_and_rejection_sampling_are_never_preempted():
    pair, settings = long_memory(max_context=128), {"temperature": 1, "rule": "rejection", "seed": 3}
    chats = [stream(pair, letter, max_new_tokens=200) for letter in "abc"]
    assert all(map(next, chats))
    sampled = stream(pair, "x", **settings)
    with Race(pair, "x", Settings(max_new_tokens=20)) as running:
        next(iter(running))
        text = next(sampled)
        assert all([*map(list, chats)])
        assert [step.kind for _, step in running].count("prefill") == 1  # the other lane's
    assert text + "".join(sampled) == generate(pair, "x", **settings).text


def test_a_short_request_overtakes_one_that_has_no_room_and_later_gives_way_to_it():
    pair, batch = wordy_pair(pool=4 * BLOCK), Batch()
    first, long = submit(pair, batch, "a" * 40), submit(pair, batch, "b" * 100)
    short, endless = submit(pair, batch, "c", max_new_tokens=1), submit(pair, batch, "d", max_new_tokens=100)
    run(pair, batch, 5)
    assert short.is_closed and batch.running == [first, endless]
    run(pair, batch, 10)
    assert first.is_closed and batch.running == [long]
    run(pair, batch)
    assert written(long, endless) == [10, 100]


@pytest.mark.parametrize("failure", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("model", ["target", "draft"])
def test_a_failed_prefill_caches_no_block_that_it_did_not_write(model, failure):
    pair, prompt, settings = long_memory(), "Be brief. " * 20, {"max_new_tokens": 20, "k": 4, "drafter": "model"}
    fresh = generate(pair, prompt, owner=None, **settings)

    def fail(feeds):
        feeds[0].sequence.extend(feeds[0])
        raise failure

    with mock.patch.object(getattr(pair, model), "forward", fail), pytest.raises(failure):
        generate(pair, prompt, **settings)
    assert not getattr(pair, model).pool.cached
    again = generate(pair, prompt, **settings)
    assert again == fresh and again.usage.passes == fresh.usage.passes


def test_requests_wait_for_the_pool_of_a_foreign_draft_which_reserves_more_than_the_target():
    pair, batch = foreign_pair(pool=2 * (2 * BLOCK + MAX_WIDTH)), Batch()
    pair.target.pool = BlockPool(4 * (BLOCK + MAX_WIDTH), 0)
    requests = [submit(pair, batch, prompt, k=2, drafter="auto", max_new_tokens=14) for prompt in "abcd"]
    for request in requests:
        request.is_preemptible = False
    run(pair, batch, 1)
    assert len(batch.running) == 2
    run(pair, batch)
    alone = [generate(pair, prompt, max_new_tokens=14, drafter="none").token_ids for prompt in "abcd"]
    assert [each.answer.output_ids for each in requests] == alone
    assert_no_block_is_held(pair)


def test_a_pool_that_nothing_can_empty_is_an_error_and_the_next_request_works():
    pair = wordy_pair(pool=BLOCK)
    with closing(pair.target.open(20, reserved=20)), pytest.raises(RuntimeError, match="KV cache is full"):
        generate(pair, "a", max_new_tokens=10)
    assert generate(pair, "a", max_new_tokens=10).finish_reason == "length"


def test_prompts_that_arrive_together_read_their_shared_start_once():
    pair, batch, start = long_memory(), Batch(), "Be brief. " * 30
    requests = [submit(pair, batch, start + end, "me") for end in ("one", "two", "six")]
    stranger = submit(pair, batch, start + "one", "you")
    run(pair, batch)
    assert [each.answer.cached_tokens for each in (*requests, stranger)] == [0, 288, 288, 0]
    assert stranger.answer.output_ids == requests[0].answer.output_ids


def test_ctrl_c_in_a_shared_pass_ends_only_the_callers_own_request():
    pair = long_memory()
    expected, other = generate(pair, "a", max_new_tokens=30, k=3), stream(pair, "a", max_new_tokens=30, k=3)
    text, forward = next(other), pair.target.forward

    def interrupted(feeds):
        forward(feeds)
        pair.target.forward = forward
        raise KeyboardInterrupt

    pair.target.forward = interrupted
    with pytest.raises(KeyboardInterrupt):
        generate(pair, "b")
    assert text + "".join(other) == expected.text and not pair.target.pool.tables


def test_ctrl_c_while_one_request_takes_its_logits_leaves_the_others_text_whole(monkeypatch):
    pair, settings = long_memory(), {"max_new_tokens": 30, "k": 3}
    expected, streams = generate(pair, "b", **settings), [stream(pair, prompt, **settings) for prompt in "ab"]
    _, text = map(next, streams)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Answer, "choose", mock.Mock(side_effect=KeyboardInterrupt))
        list(streams[0])
    assert text + "".join(streams[1]) == expected.text


def test_the_pool_evicts_the_end_of_the_least_recently_used_text():
    pool, keys = (
        BlockPool(8 * BLOCK, idle_tokens=3 * BLOCK),
        {name: [("", name + end) for end in "12"] for name in "ab"},
    )
    for name in "aba":
        pool.reserve(name, 2 * BLOCK)
        pool.reuse(name, keys[name])
        pool.cache(name, keys[name])
        pool.release(name)
    assert [len(pool.match(keys[name])) for name in "ab"] == [2, 1]
