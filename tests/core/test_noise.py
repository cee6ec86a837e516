"""Intervals, and what counts as faster."""

import math

import numpy as np
import pytest
from pytest import approx

from core.racing import metrics, noise
from core.racing.steps import Lane, Step, Token
from tests.toy import made_up_record

SIMULATIONS = 1000  # the share that is covered then strays by about 0.007
TOKEN = Token(id=7, text="x", origin="target")


def lane(reading, decoding):
    """Two tokens stand for a whole answer, since a speed-up needs only the first clock and the last."""
    steps = [
        Step.model_construct(kind="round", clock=clock, tokens=[TOKEN], guesses=[])
        for clock in (reading, reading + decoding)
    ]
    return Lane.model_construct(finish_reason="length", steps=steps)


def seconds(chance, lengths, prompts):
    """For each prompt: its reading, and both lanes' decoding. Speculation gains about 1.6×, and more on some."""
    tokens = {
        "equal": lambda: np.full(prompts, 64.0),
        "uniform": lambda: chance.uniform(8, 256, prompts),
        "skewed": lambda: chance.lognormal(4, 1, prompts),
    }[lengths]()
    return chance.uniform(0.5, 2, prompts), tokens / 10, tokens / 10 / chance.lognormal(0.5, 0.2, prompts)


@pytest.mark.parametrize("prompts", [3, 5, 10])
@pytest.mark.parametrize(
    ("figure", "lengths"),
    [(metrics.decode_speedup, "equal"), (metrics.decode_speedup, "skewed"), (metrics.speedup, "uniform")],
)
def test_the_interval_covers_the_true_figure_95_times_in_100(figure, lengths, prompts):
    chance = np.random.default_rng(0)
    reading, plain, speculative = (each.sum() for each in seconds(chance, lengths, 1_000_000))
    truth, covered = figure([(lane(reading, plain), lane(reading, speculative))]), 0
    for _ in range(SIMULATIONS):
        races = [(lane(a, b), lane(a, c)) for a, b, c in np.transpose(seconds(chance, lengths, prompts)).tolist()]
        low, high = noise.interval(races, figure)
        covered += low <= truth <= high
    assert 0.93 <= covered / SIMULATIONS <= 0.985


@pytest.mark.parametrize("figure", [metrics.speedup, metrics.decode_speedup])
def test_an_interval_is_centred_on_its_own_figure_however_unequal_the_answers(figure):
    races = [(lane(1, plain), lane(1, speculative)) for plain, speculative in ((40, 10), (1, 1), (2, 2), (1, 1.2))]
    low, high = noise.interval(races, figure)
    assert math.sqrt(low * high) == approx(figure(races))


def test_the_turns_of_a_conversation_count_as_one_prompt():
    races = [(lane(1, 9), lane(1, decoding)) for decoding in (3, 4, 6)]
    repeated = [race for race in races for _ in range(4)]
    alone = noise.interval(races, metrics.speedup)
    assert noise.interval(repeated, metrics.speedup, [0] * 4 + [1] * 4 + [2] * 4) == approx(alone)
    assert noise.interval(races, metrics.speedup, [0, 0, 1]) is None


def test_a_wider_pass_is_not_taken_for_noise():
    record, steps, clock = made_up_record(), [], 0.2
    for place, step in enumerate(record.speculative.steps[1:]):
        guesses = step.guesses[: 2 + place % 2]
        taken = 0.05 * len(guesses)
        clock += taken
        steps.append(step.model_copy(update={"guesses": guesses, "target_seconds": taken, "clock": clock}))
    uneven = record.speculative.model_copy(update={"steps": [record.speculative.steps[0], *steps]})
    gain = noise.compare([(record.autoregressive, uneven)])
    assert (gain.low, gain.high) == approx((gain.ratio, gain.ratio))
