"""What was measured of this machine is kept only while it can be trusted."""

import json
import os
import time

import pytest

from core import load_pair, race
from core.backends.openvino import openvino_core
from core.backends.openvino.paged import PagedModel
from core.models import costs
from core.models.costs import Costs
from core.models.store.measurements import MAX_AGE_SECONDS, forget_measurements, remembered
from core.models.store.prepare import prepare_pair

FIRST, SECOND = Costs(draft=0.1), Costs(draft=0.2)


@pytest.fixture
def stored(empty_cache):
    remembered("costs", lambda: FIRST, Costs)
    (file,) = empty_cache.glob("measurements/*")
    return file


def test_an_answer_is_kept_for_its_own_question(stored):
    assert [remembered(question, lambda: SECOND, Costs) for question in ("costs", "other costs")] == [FIRST, SECOND]


@pytest.mark.parametrize(
    "content",
    [
        "",
        "null",
        "{}",
        "[" * 5000,
        '{"by_width": [1.0]}',
        FIRST.model_dump_json(exclude={"change"}),
        *(json.dumps(FIRST.model_dump() | {"draft": value}) for value in (-1, "0.1", float("nan"))),
    ],
    ids=range(9),
)
def test_a_damaged_answer_is_measured_again_and_replaced(stored, content):
    stored.write_text(content)
    assert [remembered("costs", lambda new=new: new, Costs) for new in (SECOND, FIRST)] == [SECOND, SECOND]


@pytest.mark.parametrize(("age", "expected"), [(0.9, FIRST), (1.1, SECOND), (-1.1, SECOND)])
def test_an_old_answer_is_measured_again(stored, age, expected):
    os.utime(stored, (time.time() - age * MAX_AGE_SECONDS,) * 2)
    assert remembered("costs", lambda: SECOND, Costs) == expected


def test_costs_timed_on_a_busy_machine_or_another_openvino_serve_one_start(tiny, tiny_pair, monkeypatch, tmp_path):
    target = str(prepare_pair(tiny_pair.spec, lambda _: None).target.folder)
    monkeypatch.setenv("DRAFTRACE_CACHE", str(tmp_path))
    timings = [Costs(noise=2 * costs.NOISY), FIRST, SECOND]
    waiting = iter(timings)
    monkeypatch.setattr(costs, "measure", lambda *_: next(waiting))
    assert [load_pair(target=target).costs for _ in range(3)] == [timings[0], FIRST, FIRST]
    monkeypatch.setattr(openvino_core, "VERSION", "2099.1")
    assert load_pair(target=target).costs == SECOND


def test_where_a_width_can_tip_a_tie_costs_are_measured_once_for_good(tiny_pair, monkeypatch, tmp_path):
    target = str(prepare_pair(tiny_pair.spec, lambda _: None).target.folder)
    monkeypatch.setenv("DRAFTRACE_CACHE", str(tmp_path))
    timings = [Costs(noise=2 * costs.NOISY), SECOND]
    monkeypatch.setattr(costs, "measure", lambda *_: timings.pop(0))
    first = load_pair(target=target, kernels="stateful")
    forget_measurements()
    for file in tmp_path.rglob("*.json"):
        os.utime(file, (0, 0))
    assert not first.setup.bit_identical
    assert load_pair(target=target, kernels="stateful").costs == first.costs != SECOND


def test_a_long_context_is_timed_on_a_cache_that_was_really_filled(tiny_pair, monkeypatch):
    written, contexts, forward = {}, [], PagedModel.forward

    def noting(model, feeds):
        ((sequence, start),) = [(feed.sequence, feed.sequence.length) for feed in feeds]
        assert start <= written.get(sequence, 0)
        written[sequence] = start + len(feeds[0].tokens)
        contexts.append(start)
        return forward(model, feeds)

    monkeypatch.setattr(PagedModel, "forward", noting)
    costs.measure(tiny_pair.target, tiny_pair.draft)
    assert max(contexts) > 400 and len(written) == 4


@pytest.mark.parametrize(("two_rows", "expected"), [(0.95, 2), (0.99, 1), (1.05, 1)])
def test_plain_passes_get_a_spare_row_where_that_is_clearly_faster(
    tiny_pair, monkeypatch, tmp_path, two_rows, expected
):
    target = str(prepare_pair(tiny_pair.spec, lambda _: None).target.folder)
    tokens = race(tiny_pair, "Count to ten.", max_new_tokens=8).autoregressive.token_ids
    monkeypatch.setenv("DRAFTRACE_CACHE", str(tmp_path))
    monkeypatch.setattr(costs, "measure", lambda *_: Costs())
    monkeypatch.setattr(costs, "_steady", lambda sequence, context, width, exact: {1: 1, 2: two_rows}[width])
    pair = load_pair(target=target)
    widths, infer = [], PagedModel._infer_layout

    def noting_width(model, *arguments):
        logits = infer(model, *arguments)
        widths.append(model.request.get_tensor("input_ids").size)
        return logits

    monkeypatch.setattr(PagedModel, "_infer_layout", noting_width)
    record = race(pair, "Count to ten.", max_new_tokens=8)
    assert min(widths) == max(expected, 2 * pair.target.exact_needs_two_rows)
    assert record.autoregressive.token_ids == record.speculative.token_ids == tokens
