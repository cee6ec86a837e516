"""Record the races that ship in `assets/`, on the default pair and a quiet machine.

python app.py bench --json > bench.json
python -m scripts.recordings --bench bench.json     choose the prompt anew, and record them all
python -m scripts.recordings ours loss              record some again, on the same prompt

Each is the first race that is run: none is picked from several. DRAFTRACE_PAIR names another pair.
"""

import argparse
import json
import os
import statistics
import sys
from pathlib import Path
from typing import Any

from core import Record, load_pair, race
from core.models.pair import Pair
from core.prompts import read_prompts
from core.racing import accuracy, noise
from demo.assets import ASSETS
from demo.view import tour

SAMPLE = "sample"  # plays while the models load
# Each step's baseline is the last one's winner. A slow baseline gets few tokens, to keep a race under a minute.
RACES: dict[str, dict[str, Any]] = {
    SAMPLE: {"max_new_tokens": 96},
    "cache": {"baseline": "fp16-no-cache", "challenger": "fp16", "max_new_tokens": 10},
    "quantization": {"baseline": "fp16", "challenger": "plain", "max_new_tokens": 64},
    "paper": {"baseline": "plain", "challenger": "paper", "max_new_tokens": 96},
    "ours": {"baseline": "paper", "challenger": "speculative", "max_new_tokens": 96},
    "fused": {"baseline": "speculative", "challenger": "fused", "max_new_tokens": 96},
    # Sixteen guesses cost more than the few that are kept can repay, even where rows are free.
    "loss": {"drafter": "model", "k": 16, "shape": "chain", "temperature": 1.2, "max_new_tokens": 40},
}
HARD_TO_GUESS = "Write a surreal poem about a lighthouse that dreams."


def gains_of(bench: dict[str, Any]) -> dict[str, float]:
    """The decode speed-up on each prompt of a `bench --json` result."""
    built_in = sorted(prompt.text for prompt in read_prompts(ASSETS / "prompts.jsonl"))
    lanes = bench["baseline"], bench["challenger"]
    if sorted(trial["prompt"] for trial in bench["trials"]) != built_in or lanes != ("plain", "speculative"):
        sys.exit("Give the result of `python app.py bench --json`: all the built-in prompts, with the usual lanes.")

    def rate(lane: dict[str, float]) -> float:
        return (lane["tokens"] - 1) / (lane["last"] - lane["first"])

    return {each["prompt"]: rate(each["speculative"]) / rate(each["autoregressive"]) for each in bench["trials"]}


def middle_prompt(gains: dict[str, float]) -> str:
    """The one with the median gain. Of two in the middle, the shorter, which is read sooner."""
    middle = statistics.median_low(gains.values()), statistics.median_high(gains.values())
    return min((prompt for prompt, gain in gains.items() if gain in middle), key=len)


def record(pair: Pair, name: str, prompt: str) -> Record:
    prompt = HARD_TO_GUESS if name == tour.LOSS.name else prompt
    race(pair, "Hello.", owner=None, **RACES[name] | {"max_new_tokens": 3})  # a model's first passes run cold
    made = race(pair, prompt, owner=None, **RACES[name])
    if name == "quantization" and (scored := accuracy.of_lanes(pair, prompt, made.settings, made.lanes)):
        made = made.model_copy(update={"divergence": scored.divergence, "same_top_token": scored.same_top_token})
    if name == tour.LOSS.name:
        gain, (tokens, cost) = noise.of_race(made), tour.mean_round(made)
        if not (gain and gain.standing == "slower" and tokens < cost):
            sys.exit(f"The losing race didn't lose: {gain}. It was not saved. Make it harder in RACES.")
    return made


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help=", ".join(RACES))
    parser.add_argument("--bench", type=Path, help="a result of `bench --json`, whose median prompt is raced")
    given, benchmark = parser.parse_args(), ASSETS / tour.BENCHMARK
    if not set(given.names) <= set(RACES):
        parser.error(f"choose from {', '.join(RACES)}")
    if given.names if given.bench else not benchmark.exists():
        parser.error("the prompt is chosen for all the races at once: give --bench, and no names")
    gains = gains_of(json.loads(given.bench.read_bytes())) if given.bench else json.loads(benchmark.read_bytes())
    prompt, pair = middle_prompt(gains), load_pair(os.environ.get("DRAFTRACE_PAIR"))
    print(f"{prompt!r} gained {gains[prompt]:.2f}×, and the median is {statistics.median(gains.values()):.2f}×")
    benchmark.write_text(json.dumps(gains, indent=1) + "\n", encoding="utf-8")
    for name in given.names or RACES:
        made, lesson = record(pair, name, prompt), {each.name: each for each in (*tour.LESSONS, tour.LOSS)}.get(name)
        (ASSETS / (lesson.file if lesson else "sample-race.json")).write_text(made.to_json() + "\n", encoding="utf-8")
        said = tour.headline(lesson, made) if lesson else f"The sample: {made.speedup:.2f}×."
        print(said, "The texts are the same." if made.identical else "The texts part.", flush=True)


if __name__ == "__main__":
    main()
